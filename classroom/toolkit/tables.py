"""Tables: HTML for the reader, and the same cells as plain text."""

import html
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .labels import readable

_NUMBER = re.compile(r"[-+]?\d[\d,.]*(e[-+]?\d+)? ?\S{0,8}|-?inf|nan|")  # perhaps with a unit


@dataclass(frozen=True, repr=False)
class Table:
    """What `table` returns. As the last value of a cell, it shows itself."""

    header: list[str]
    rows: list[list[str]]

    def __repr__(self) -> str:
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        lines = [self.header, ["-" * width for width in widths], *self.rows]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def _repr_html_(self) -> str:
        sides = [
            "right" if all(_NUMBER.fullmatch(row[c]) for row in self.rows) else "left"
            for c in range(len(self.header))
        ]

        def line(tag: str, cells: list[str]) -> str:
            inside = "".join(
                f'<{tag} style="text-align:{side};white-space:pre-wrap">{html.escape(cell)}</{tag}>'
                for cell, side in zip(cells, sides, strict=True)
            )
            return f"<tr>{inside}</tr>\n"

        body = "".join(line("td", row) for row in self.rows)
        # The classes stop notebook viewers from typesetting $x$ as a formula.
        return (
            '<table class="mathjax_ignore tex2jax_ignore">\n'
            f"<thead>{line('th', self.header)}</thead><tbody>{body}</tbody></table>"
        )


def table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> Table:
    """A table in which every cell stays text. Floats get three significant digits."""
    cells = [[_cell(value) for value in row] for row in rows]
    for number, row in enumerate(cells):
        if len(row) != len(header):
            raise ValueError(f"row {number} has {len(row)} cells, and the header {len(header)}")
    return Table([readable(name) for name in header], cells)


def _cell(value: object) -> str:
    if hasattr(value, "tolist"):  # a tensor or an array
        value = value.tolist()
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return readable(str(value))
