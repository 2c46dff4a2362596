"""The one look of every figure. The hues are Okabe and Ito's colour-blind-safe palette."""

import matplotlib
from cycler import cycler

# A colour means the same thing in every chapter.
COLOURS = {
    "prompt": "#56B4E9",  # what the model was given
    "new": "#E69F00",  # what is generated or computed now
    "cached": "#0072B2",  # what is reused
    "pending": "#F0E442",  # held back, drafted or waiting
    "right": "#009E73",  # correct, kept or accepted
    "wrong": "#D55E00",  # faulty or rejected
    "waste": "#CC79A7",  # work whose result nobody needs
    "pad": "#BBBBBB",  # padding, and whatever is masked or dropped
    "reference": "#333333",  # a baseline or a limit
}

# For things that only need telling apart, such as the rows of a batch.
SERIES = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#333333")

WIDTH = 7.2  # inches: fills a notebook's or the book's column
INK = "#1A1A1A"
FONTS = ("DejaVu Sans", "DejaVu Sans Mono")  # both come with matplotlib
# Those two lack Chinese, Japanese and Korean. These come with macOS, Windows and Linux.
CJK_FONTS = (
    *("Hiragino Sans GB", "Apple SD Gothic Neo", "Arial Unicode MS"),
    *("Microsoft YaHei", "Yu Gothic", "Malgun Gothic"),
    *("Noto Sans CJK JP", "WenQuanYi Micro Hei", "Droid Sans Fallback"),
)


def apply_style() -> None:
    """Make the course's style matplotlib's default."""
    matplotlib.rcParams.update(
        {
            "figure.figsize": (WIDTH, 3.2),
            "figure.constrained_layout.use": True,
            "figure.facecolor": "white",
            "figure.titlesize": 12,
            "font.family": FONTS[0],
            "font.monospace": [FONTS[1]],
            "font.size": 10,
            "text.color": INK,
            "text.parse_math": False,  # a token such as $x$ is text, not a formula
            "axes.prop_cycle": cycler(color=SERIES),
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.edgecolor": "#777777",
            "axes.titlesize": 11,
            "axes.titlelocation": "left",
            "axes.axisbelow": True,
            "grid.color": "#E5E5E5",
            "legend.frameon": False,
            "legend.fontsize": 9,
            "lines.linewidth": 2,
            "image.cmap": "cividis",
        }
    )
