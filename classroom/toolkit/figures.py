"""Put a matplotlib figure into a notebook as a small PNG with alt text."""

import base64
import io
from typing import Any

import matplotlib.pyplot as plt
from IPython.display import display
from matplotlib import ticker
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from .labels import cjk_fonts, text_width

SHOWN_DPI = 100
DRAWN_DPI = 160  # more than is shown, so that text stays sharp on a dense screen


def show(figure: Figure, *, alt: str) -> None:
    """Display and close `figure`. `alt` tells a reader who cannot see it what it shows."""
    data, metadata = picture_output(figure, alt)
    display(data, metadata=metadata, raw=True)


def picture_output(figure: Figure, alt: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The data and the metadata of a notebook output that shows `figure`."""
    if not alt.strip():
        raise ValueError("alt must say what the figure shows")
    data = {"image/png": base64.b64encode(to_png(figure)).decode(), "text/plain": f"Figure: {alt}"}
    return data, {"image/png": {"alt": alt, "width": round(figure.get_figwidth() * SHOWN_DPI)}}


def to_png(figure: Figure) -> bytes:
    """Draw and close `figure`."""
    small = io.BytesIO()
    # A palette makes the file a third of the size, and notebooks are kept in git.
    _draw(figure).quantize(256).save(small, format="png")
    return small.getvalue()


def to_webp(figure: Figure) -> bytes:
    """Like `to_png`, at half the size and in coarser colours, for pictures that come in dozens."""
    small = io.BytesIO()
    sixteen_levels = _draw(figure).point(lambda level: 17 * round(level / 17))
    sixteen_levels.save(small, format="webp", lossless=True)
    return small.getvalue()


def _draw(figure: Figure) -> Image.Image:
    _write_log_ticks_plainly(figure)
    for text in figure.findobj(Text):
        if text_width(text.get_text()) > len(text.get_text()):
            text.set_fontfamily([*text.get_fontfamily(), *cjk_fonts()])
    drawn = io.BytesIO()
    try:
        figure.savefig(drawn, format="png", dpi=DRAWN_DPI, pil_kwargs={"compress_level": 0})
    finally:
        plt.close(figure)
    return Image.open(drawn).convert("RGB")


def _write_log_ticks_plainly(figure: Figure) -> None:
    # A log axis labels its ticks with formulas, which the style switches off.
    for axes in figure.axes:
        for axis in (axes.xaxis, axes.yaxis):
            if isinstance(axis.get_major_formatter(), ticker.LogFormatterMathtext):
                axis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
            if isinstance(axis.get_minor_formatter(), ticker.LogFormatterMathtext):
                axis.set_minor_formatter(ticker.LogFormatter())
