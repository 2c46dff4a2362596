"""Boxes and arrows, for a picture of how data flows."""

from collections.abc import Iterable, Mapping
from itertools import pairwise

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from .plots import Kind, tint
from .style import COLOURS, WIDTH


def diagram(
    boxes: Mapping[str, tuple[float, float, str, Kind]], arrows: Iterable[str], *, height: float
) -> Figure:
    """Each box is `name: (x, y, text, kind)`, in inches from the top left of the figure.

    An arrow is a path of names, such as "x q scores". A box with no text is a corner in a path.
    """
    figure = plt.figure(figsize=(WIDTH, height), layout="none")
    ax = figure.add_axes((0, 0, 1, 1), xlim=(0, WIDTH), ylim=(height, 0))
    ax.set_axis_off()
    outlines = {}
    for name, (x, y, text, kind) in boxes.items():
        face, edge = (tint(kind), "#777777") if kind else ("none", "none")
        box = {"boxstyle": "round,pad=0.35", "facecolor": face, "edgecolor": edge}
        if text:
            label = ax.text(x, y, text, ha="center", va="center", size=9, bbox=box)
            outlines[name] = label.get_bbox_patch()
    for path in arrows:
        for start, end in pairwise(path.split()):
            style = {
                "arrowstyle": "-|>" if end in outlines else "-",
                "color": COLOURS["reference"],
                "patchA": outlines.get(start),
                "patchB": outlines.get(end),
                "shrinkA": 0,
                "shrinkB": 0,
            }
            # Drawn after the boxes, whose outlines are known only once they have been drawn.
            ax.annotate("", boxes[end][:2], boxes[start][:2], arrowprops=style, zorder=4)
    return figure
