"""Controls that redraw a figure in a notebook."""

import html
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import ipywidgets
from IPython.display import display
from matplotlib.figure import Figure

from .figures import picture_output
from .labels import readable
from .stored_states import STORE_STATES, stored_states

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
# The browser marks a widget whose kernel has gone. No Python is left to say so, but a style can.
WHEN_DEAD = """<style>
.explore .when-dead { display: none; }
.explore.jupyter-widgets-disconnected .when-dead { display: block; line-height: 1.4; }
.explore.jupyter-widgets-disconnected > .control { display: none; }
.explore.jupyter-widgets-disconnected::before,
.explore .jupyter-widgets-disconnected::before { display: none; }
</style>
<p class="when-dead"><b>The kernel has restarted.</b> To get this picture's controls back, select
its cell, choose Run &gt; Run All Above Selected Cell, and then run the cell.</p>"""


def slider(values: Iterable[Any], start: Any = None) -> ipywidgets.SelectionSlider:
    """A slider over `values`, such as `range(9)` or `[0.1, 0.5, 1, 2]`."""
    return ipywidgets.SelectionSlider(**_options(values, start), continuous_update=False)


def choice(values: Iterable[Any], start: Any = None) -> ipywidgets.Dropdown:
    """A menu of `values`. A dict maps each label to the value that it stands for."""
    return ipywidgets.Dropdown(**_options(values, start))


def text_box(start: str) -> ipywidgets.Text:
    """A line of text, which is sent when the reader presses Enter."""
    return ipywidgets.Text(start, continuous_update=False)


def explore(
    draw: Callable[..., Figure],
    *,
    alt: str,
    presets: Mapping[str, Mapping[str, Any]] | None = None,
    **controls: ipywidgets.ValueWidget,
) -> None:
    """Show the figure `draw(name=value, ...)`, and draw it again whenever a control moves.

    `presets` adds a menu whose entries each set several controls; the first applies at once.
    The book offers every value of the first control, under each preset.
    """
    picture, problem = ipywidgets.HTML(), ipywidgets.HTML()
    applying_preset = False

    def redraw() -> tuple[dict[str, Any], dict[str, Any]]:
        figure = draw(**{name: control.value for name, control in controls.items()})
        data, metadata = picture_output(figure, alt)
        picture.value = (
            f'<img src="data:image/png;base64,{data["image/png"]}" alt="{html.escape(alt)}" '
            f'width="{metadata["image/png"]["width"]}" style="max-width:100%">'
        )
        return data, metadata

    def on_move(_change: object = None) -> None:
        if applying_preset:
            return
        try:
            redraw()
            problem.value = ""
        except Exception as error:  # raised from a callback, it would reach only the log console
            message = html.escape(f"{type(error).__name__}: {error}")
            problem.value = f'<pre role="alert">{message}</pre>'

    def forget_preset(change: Any) -> None:
        """A preset's name goes once one of its settings has been changed."""
        settings = shown["preset"].value or {}
        if not applying_preset and any(controls[name] is change.owner for name in settings):
            shown["preset"].value = None

    def on_preset(change: Any) -> None:
        nonlocal applying_preset
        if change.new is None:
            return
        applying_preset = True
        for name, value in change.new.items():
            controls[name].value = value
        applying_preset = False
        on_move()

    shown = dict(controls)
    if presets:
        _check_presets(presets, controls)
        shown = {"preset": choice(presets), **controls}
        for name, value in shown["preset"].value.items():
            controls[name].value = value
        shown["preset"].observe(on_preset, "value")
        for control in controls.values():
            control.observe(forget_preset, "value")
    for control in controls.values():
        control.observe(on_move, "value")
    for name, control in shown.items():
        control.description = name.replace("_", " ")
        control.style.description_width = "9em"
        control.layout = ipywidgets.Layout(width="36em", max_width="95%")
        control.add_class("control")

    data, metadata = redraw()
    if os.environ.get(STORE_STATES):
        metadata["explore"] = stored_states(draw, controls, presets or {})
    panel = ipywidgets.VBox([*shown.values(), problem, picture, ipywidgets.HTML(WHEN_DEAD)])
    panel.add_class("explore")
    # One output holds both the widget and the picture: each viewer shows the best that it can.
    data[WIDGET_VIEW] = {"version_major": 2, "version_minor": 0, "model_id": panel.model_id}
    display(data, metadata=metadata, raw=True)


def _options(values: Iterable[Any], start: Any) -> dict[str, Any]:
    if isinstance(values, Mapping):
        options = [(readable(str(label)), value) for label, value in values.items()]
    else:
        options = [(readable(f"{v:g}" if isinstance(v, float) else str(v)), v) for v in values]
    allowed = [value for _, value in options]
    if start is not None and start not in allowed:
        raise ValueError(f"start={start!r} is not one of {allowed}")
    return {"options": options, "index": 0 if start is None else allowed.index(start)}


def _check_presets(
    presets: Mapping[str, Mapping[str, Any]], controls: Mapping[str, ipywidgets.ValueWidget]
) -> None:
    for preset, settings in presets.items():
        for name, value in settings.items():
            if name not in controls:
                raise ValueError(f"preset {preset!r} sets {name}, which is not a control")
            options = getattr(controls[name], "options", None)
            if options is not None and value not in [allowed for _, allowed in options]:
                raise ValueError(f"preset {preset!r} sets {name}={value!r}, which is not on offer")
