"""Draw a widget's pictures in advance, so that its controls work in the book with no Python."""

import base64
from collections.abc import Callable, Mapping
from typing import Any

from matplotlib.figure import Figure

from .figures import to_webp

# The variable that asks for them. It takes time, so only `run.py notebooks` sets it.
STORE_STATES = "TUTORIAL_CODE_STORE_STATES"


def stored_states(
    draw: Callable[..., Figure],
    controls: Mapping[str, Any],
    presets: Mapping[str, Mapping[str, Any]],
) -> dict[str, Any]:
    """A picture for each value of the first control, under each preset, as book/widget.py reads."""
    main, *others = controls
    if not hasattr(controls[main], "options"):
        raise ValueError(f"the first control, {main}, must be a slider or a choice")
    labels, values = zip(*controls[main].options, strict=True)
    pictures: dict[str, int] = {}  # each different picture, and its number
    states = []
    for name, preset in (presets or {"": {}}).items():
        settings = {key: control.value for key, control in controls.items()} | dict(preset)
        drawn = [to_webp(draw(**settings | {main: value})) for value in values]
        encoded = [base64.b64encode(picture).decode() for picture in drawn]
        states.append(
            {
                "name": name,
                "settings": [[_words(key), _label(controls[key], settings[key])] for key in others],
                "start": values.index(preset[main]) if main in preset else None,
                "pictures": [pictures.setdefault(each, len(pictures)) for each in encoded],
            }
        )
    return {
        "control": _words(main),
        "labels": labels,
        "start": controls[main].index,
        "presets": states,
        "pictures": list(pictures),
    }


def _words(name: str) -> str:
    return name.replace("_", " ")


def _label(control: Any, value: Any) -> str:
    """`value` as its control shows it."""
    options = getattr(control, "options", [])
    return next((label for label, each in options if each == value), str(value))
