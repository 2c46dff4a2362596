"""Prompts in the "prompt" column of a CSV or TSV file, as spreadsheets save them."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

from .records import LONGEST_RECORD, TOO_LONG, PromptRecord

ROWS_SEARCHED = 20  # for the header, not counting empty ones
_NAMES_THE_SEPARATOR = re.compile(r'"?sep=([^"\n])"?\1*$', re.IGNORECASE)  # Excel's first line


@dataclass
class Table:
    name: str
    lines: Callable[[], Iterator[str]]  # each call starts again from the top
    separator: str
    line: int  # the header's
    header: list[str]

    def __iter__(self) -> Iterator[PromptRecord]:
        for line, cells in self.rows_above():
            if _filled(cells) >= max(2, _filled(self.header)):
                raise ValueError(
                    f'{self.name}, line {line}: no "prompt" column, and too many cells for a '
                    f"title above the header on line {self.line}"
                )
        names = self._column_names()
        # Whoever types a space after each separator does so in the header too.
        spaced = len(names) > 1 and all(cell[:1] == " " for cell in self.header[1 : len(names)])
        for line, cells in self._rows_below(strict=True, skipinitialspace=spaced):
            origin = f"{self.name}, line {line}"
            # One cell too many is refused even if empty, as a prompt may have ended in a comma.
            if not len(names) <= len(cells) <= len(self.header) or _filled(cells[len(names) :]):
                raise ValueError(
                    f"{origin}: {len(cells)} cells, but the header has {len(names)} columns; a "
                    f"cell that holds {json.dumps(self.separator)} or a line break needs quotes"
                )
            if cells == self.header and len(names) > 1:
                raise ValueError(f"{origin}: the header appears again")
            fields = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            unnamed = {f"column {n + 1}": cells[n] for n, name in enumerate(names) if not name}
            if not (prompt := fields.pop("prompt")).strip():
                raise ValueError(f'{origin}: the "prompt" cell is empty')
            others = {name: cell for name, cell in unnamed.items() if cell} | fields
            yield PromptRecord(content=prompt, origin=origin, other_fields=others)

    def is_unmistakable(self) -> bool:
        """Whether this is more than text in which the word "prompt" happens to stand alone."""
        _, below = next(self._rows_below(), (0, self.header))
        has_columns = len(self.header) > 1 and len(below) > 1
        return has_columns and "prompt" in map(str.lower, self.header)

    def rows_above(self) -> list[tuple[int, list[str]]]:
        rows = _rows(self.name, self.lines(), self.separator)
        return list(takewhile(lambda row: row[0] < self.line, rows))

    def _column_names(self) -> list[str]:
        names = ["prompt" if _is_prompt(cell) else cell.strip() for cell in self.header]
        while not names[-1]:
            names.pop()
        for name, count in Counter(filter(None, names)).items():
            if count > 1:
                place = f"{self.name}, line {self.line}"
                raise ValueError(f"{place}: {count} columns are called {json.dumps(name):.40}")
        return names

    def _rows_below(self, **dialect: bool) -> Iterator[tuple[int, list[str]]]:
        rows = _rows(self.name, self.lines(), self.separator, self.line, **dialect)
        return islice(rows, 1, None)


def find_table(name: str, lines: Callable[[], Iterator[str]], usual_separator: str) -> Table | None:
    """The table under the first header. Its separator is the one that gives it the most columns."""
    named = _NAMES_THE_SEPARATOR.match(next(lines(), ""))
    tables = []
    for separator in named[1] if named else dict.fromkeys(usual_separator + ",;\t|"):
        with suppress(ValueError):  # it may be no table at all, or one with another separator
            for line, cells in islice(_rows(name, lines(), separator), ROWS_SEARCHED):
                if any(map(_is_prompt, cells)):
                    tables.append(Table(name, lines, separator, line, cells))
                    break
    return min(tables, key=lambda table: (table.line, -len(table.header)), default=None)


def _rows(
    name: str, lines: Iterator[str], separator: str, first_line: int = 1, **dialect: Any
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, after the number of the line on which it starts."""
    start, length = first_line, 0

    def measured() -> Iterator[str]:
        nonlocal length
        for line in islice(lines, first_line - 1, None):
            if (length := length + len(line)) > LONGEST_RECORD + 1:
                raise ValueError(f"{name}, line {start}: a row {TOO_LONG}, or an unclosed quote")
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD + 1))
    reader = csv.reader(measured(), delimiter=separator, **dialect)
    try:
        for cells in reader:
            if _filled(cells) and not (start == 1 and cells[0].lower().startswith("sep=")):
                yield start, cells
            start, length = first_line + reader.line_num, 0
    except csv.Error as error:
        raise ValueError(
            f"{name}, line {start}: a quote is not closed at the end of its cell ({error}); "
            'inside quotes, write " as ""'
        ) from None


def _is_prompt(cell: str) -> bool:
    return cell.strip().lower() in ("prompt", '"prompt"')  # csv keeps quotes that follow a space


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
