"""The pictures that several chapters share.

Each draws on `ax`, or on a new figure of a fitting size, and returns the figure for `show`.
A `kind` is a name in `COLOURS`, any matplotlib colour, or `None` for an empty box.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, zip_longest
from typing import Any, cast

import matplotlib.pyplot as plt
import torch
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.collections import PatchCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.text import Text

from .labels import readable, text_width, token_labels
from .style import COLOURS, INK, SERIES, WIDTH

Kind = str | None


def next_token_bars(
    tokenizer: Any,
    probabilities: torch.Tensor,
    *,
    top: int = 10,
    chosen: int | None = None,
    kept: torch.Tensor | None = None,
    others: bool = True,
    title: str = "",
    ax: Axes | None = None,
) -> Figure:
    """The `top` likeliest of `probabilities` [V], and a bar for all the `others`.

    The id `chosen` is highlighted. Tokens that are false in the mask `kept` [V] are greyed out.
    """
    if probabilities.ndim != 1:
        raise ValueError(f"probabilities must have shape [V], not {list(probabilities.shape)}")
    ranked, order = probabilities.detach().float().sort(descending=True, stable=True)
    ids, lengths = order[:top].tolist(), ranked[:top].tolist()
    labels = token_labels(tokenizer, ids)
    colours = [SERIES[0] if kept is None else COLOURS["right" if kept[i] else "pad"] for i in ids]
    if chosen is not None and int(chosen) in ids:
        colours[ids.index(int(chosen))] = COLOURS["new"]
    edges = list(colours)
    if others and len(ranked) > top:
        labels.append(f"{len(ranked) - top:,} others")
        lengths.append(float(ranked[top:].sum()))
        colours.append("white")
        edges.append(COLOURS["reference"])

    ax = ax or _new_axes(WIDTH, 0.9 + 0.23 * len(labels))
    bars = ax.barh(range(len(labels)), lengths, color=colours, edgecolor=edges, linewidth=0.7)
    # A long tail would flatten every token's bar, so the bar of the others may run off the edge.
    room = 1.18 * min(max(lengths), 2 * lengths[0])
    notes = [f"{length:.1%}" for length in lengths]
    if 1.18 * lengths[-1] > room:
        ax.text(0, len(notes) - 1, f" {notes[-1]} in all", va="center", fontsize=9)
        notes[-1] = ""
    ax.bar_label(bars, notes, padding=3, fontsize=9)
    ax.set_yticks(range(len(labels)), labels, family="monospace")
    ax.tick_params(axis="y", length=0)
    ax.set(xlim=(0, room), ylim=(len(labels) - 0.4, -0.6))
    ax.set(xlabel="probability", ylabel="next token")
    return _finish(ax, title)


def grid(
    kinds: Sequence[Sequence[Kind]],
    texts: Sequence[Sequence[object]] | torch.Tensor | None = None,
    *,
    xlabel: str,
    ylabel: str = "",
    rows: Sequence[object] | None = None,
    columns: Sequence[object] | None = None,
    legend: Mapping[str, str] | None = None,
    title: str = "",
    ax: Axes | None = None,
) -> Figure:
    """Rows of boxes, coloured by `kinds` and holding `texts`. Rows may differ in length.

    `rows` and `columns` replace the numbers along the axes; `legend` says what each kind means.
    A column widens to fit its text. With equal columns, box (r, c) is centred at x = c, y = r.
    """
    if not any(kinds):
        raise ValueError("kinds must hold at least one box")
    cells = texts.tolist() if isinstance(texts, torch.Tensor) else texts
    if cells is None:
        cells = [[""] * len(row) for row in kinds]
    if (shape := [len(row) for row in cells]) != (wanted := [len(row) for row in kinds]):
        raise ValueError(f"the rows of texts have lengths {shape}, and those of kinds {wanted}")
    words = [[_text(cell) for cell in row] for row in cells]

    letters = [max(3, *map(text_width, each)) + 1 for each in zip_longest(*words, fillvalue="")]
    letter = len(letters) / sum(letters)  # the width of one letter, in x
    lefts = [letter * before - 0.5 for before in accumulate(letters, initial=0)]
    if ax is None:
        width = min(WIDTH, max(4.5 if title or legend else 3, 1.6 + 0.11 * sum(letters)))
        height = min(4.5, 0.33 * len(kinds)) + 0.65 + 0.3 * bool(title) + 0.3 * bool(legend)
        ax = _new_axes(width, height)

    boxes = []
    for r, (row_kinds, row_words) in enumerate(zip(kinds, words, strict=True)):
        for c, (kind, word) in enumerate(zip(row_kinds, row_words, strict=True)):
            boxes.append((kind, Rectangle((lefts[c], r - 0.5), letter * letters[c], 1)))
            if word:
                ax.add_artist(_FittedText((lefts[c] + lefts[c + 1]) / 2, r, word, letter))
    _paint(ax, boxes, gap=1.5 if len(letters) <= 40 else 0.3)

    centres = [lefts[c] + letter * count / 2 for c, count in enumerate(letters)]
    ax.set_xticks(*_ticks(centres, columns))
    ax.set_yticks(*_ticks(range(len(kinds)), rows))
    if any(
        text_width(_text(name)) > room
        for name, room in zip([] if columns is None else columns, letters, strict=False)
    ):
        plt.setp(ax.get_xticklabels(), rotation=45, ha="right", rotation_mode="anchor")
    ax.tick_params(length=0, labelsize=9)
    ax.spines[:].set_visible(False)
    ax.set(xlim=(-0.55, lefts[-1] + 0.05), ylim=(len(kinds) - 0.45, -0.55))
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return _finish(ax, title, legend)


def token_strip(
    labels: Sequence[str],
    kinds: Sequence[Kind] | str = "prompt",
    *,
    below: Sequence[object] | torch.Tensor | None = None,
    legend: Mapping[str, str] | None = None,
    title: str = "",
    line_length: int = 80,
    ax: Axes | None = None,
) -> Figure:
    """Tokens as coloured boxes that wrap like text, each with an optional note `below` it."""
    if isinstance(kinds, str):
        kinds = [kinds] * len(labels)
    notes = below.tolist() if isinstance(below, torch.Tensor) else below
    line_height = 1.15 if notes is None else 1.95
    if notes is None:
        notes = [""] * len(labels)
    if not len(labels) == len(kinds) == len(notes):
        raise ValueError(f"got {len(labels)} labels, {len(kinds)} kinds and {len(notes)} notes")

    placed, x, y = [], 0, 0.0
    for label, note in zip(map(_text, labels), map(_text, notes), strict=True):
        width = max(text_width(label), text_width(note)) + 1
        if x and x + width > line_length:
            x, y = 0, y + line_height
        placed.append((Rectangle((x, y), width, 1), label, note))
        x += width
    height = y + line_height

    ax = ax or _new_axes(WIDTH, 0.15 + 0.28 * height + 0.3 * bool(title) + 0.3 * bool(legend))
    _paint(ax, [(kind, box) for kind, (box, _, _) in zip(kinds, placed, strict=True)], gap=2)
    for box, label, note in placed:
        middle = box.get_x() + box.get_width() / 2
        ax.add_artist(_FittedText(middle, box.get_y() + 0.5, label, 1))
        ax.add_artist(_FittedText(middle, box.get_y() + 1.35, note, 0.85, colour="#555555"))
    longest = max([line_length, *(box.get_width() for box, _, _ in placed)])
    ax.set(xlim=(-0.2, longest + 0.2), ylim=(height, -0.1))
    ax.set_axis_off()
    return _finish(ax, title, legend)


class _FittedText(Text):
    """Text that shrinks until a letter is `letter` wide in x, a size known only when drawing."""

    def __init__(self, x: float, y: float, text: str, letter: float, colour: str = INK) -> None:
        super().__init__(x, y, text, color=colour, family="monospace", ha="center", va="center")
        self.set(parse_math=False, in_layout=False)
        self.letter = letter

    def draw(self, renderer: RendererBase) -> None:
        origin, corner = self.get_transform().transform([(0, 0), (self.letter, 1)])
        width, height = abs(corner - origin) / renderer.points_to_pixels(1.0)
        self.set_fontsize(min(10, width / 0.6, height * 0.8))  # a monospace letter is 0.6 em wide
        super().draw(renderer)


def tint(kind: str) -> tuple[float, ...]:
    """The colour of `kind`, pale enough for dark text on it to be legible."""
    return tuple(0.4 + 0.6 * channel for channel in to_rgb(COLOURS.get(kind, kind)))


def _box_style(kind: Kind) -> dict[str, Any]:
    if kind is None:
        return {"facecolor": "#F5F5F5", "edgecolor": "white"}
    # Hatching and an outline mark trouble without any colour.
    return {
        "facecolor": tint(kind),
        "edgecolor": "#7A2E00" if kind == "wrong" else "white",
        "hatch": "///" if kind == "waste" else None,
    }


def _paint(ax: Axes, boxes: Sequence[tuple[Kind, Rectangle]], gap: float) -> None:
    by_kind = defaultdict(list)
    for kind, box in boxes:
        by_kind[kind].append(box)
    for kind in sorted(by_kind, key=lambda kind: kind == "wrong"):  # outlines go on top
        ax.add_collection(PatchCollection(by_kind[kind], linewidth=gap, **_box_style(kind)))


def _ticks(
    places: Sequence[float], names: Sequence[object] | None
) -> tuple[Sequence[float], list[str]]:
    if names is not None:
        return places, [_text(name) for name in names]
    step = 1 if len(places) <= 24 else 5 * (len(places) // 80 + 1)
    return places[::step], [str(number) for number in range(0, len(places), step)]


def _text(value: object) -> str:
    return "" if value is None else readable(str(value))


def _new_axes(width: float, height: float) -> Axes:
    return plt.subplots(figsize=(width, height))[1]


def _finish(ax: Axes, title: str, legend: Mapping[str, str] | None = None) -> Figure:
    ax.set_title(readable(title), pad=24 if legend else None)
    if legend:
        ax.legend(
            handles=[Patch(label=text, **_box_style(kind)) for kind, text in legend.items()],
            loc="lower left",
            bbox_to_anchor=(0, 1),
            ncols=len(legend),
            borderaxespad=0.1,
            borderpad=0.2,
            handlelength=1.2,
            handletextpad=0.5,
            columnspacing=1.2,
        )
    return cast(Figure, ax.get_figure(root=True))
