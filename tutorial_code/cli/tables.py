"""Prompts in the "prompt" column of a CSV or TSV file, as spreadsheets save them."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any, NamedTuple

from .records import LONGEST_RECORD, TOO_LONG, PromptRecord

ROWS_SEARCHED = 20  # for the header, not counting empty ones
_NAMES_THE_SEPARATOR = re.compile(r'"?sep=([^"\n])"?\1*$', re.IGNORECASE)  # Excel's first line


class Row(NamedTuple):
    line: int  # on which it starts
    cells: list[str]
    text: str  # as the file has it, with any quotes


@dataclass
class Table:
    name: str
    lines: Callable[[], Iterator[str]]  # each call starts again from the top
    separator: str
    header: Row
    is_csv: bool = False  # the user has said so, which settles what a quote means

    def __iter__(self) -> Iterator[PromptRecord]:
        header, names = self.header.cells, self._column_names()
        for title in self.rows_above():
            if _filled(title.cells) > 1 or _filled(header) == 1:
                raise ValueError(
                    f'{self.name}, line {title.line}: no "prompt" column, and this may be a row of '
                    f"data or a title above a header on line {self.header.line}; make the header "
                    "the first line"
                )
        # Whoever types a space after each separator does so in the header too.
        spaced = len(names) > 1 and all(cell[:1] == " " for cell in header[1 : len(names)])
        for row in self._rows_below(strict=True, skipinitialspace=spaced):
            origin, cells = f"{self.name}, line {row.line}", row.cells
            # One cell too many is refused even if empty, as a prompt may have ended in a comma.
            if not len(names) <= len(cells) <= len(header) or _filled(cells[len(names) :]):
                raise ValueError(
                    f"{origin}: {len(cells)} cells, but the header has {len(names)} columns; a "
                    f"cell that holds {json.dumps(self.separator)} or a line break needs quotes"
                )
            if cells == header:
                raise ValueError(f"{origin}: the header appears again")
            if self._quotes_may_be_text(row, len(names)):
                raise ValueError(
                    f"{origin}: a quote here may be part of the text, or may enclose a cell; if it "
                    'encloses one, use --prompts-format csv, or else write a cell such as "Hi as '
                    '"""Hi"'
                )
            columns = zip(names, header, cells, strict=False)
            fields = {name: cell for name, heading, cell in columns if cell or heading.strip()}
            if not (prompt := fields.pop("prompt")).strip():
                raise ValueError(f'{origin}: the "prompt" cell is empty')
            unnamed = [name for name, cell in zip(names, header, strict=False) if not cell.strip()]
            first = {name: fields[name] for name in unnamed if name in fields}
            yield PromptRecord(content=prompt, origin=origin, other_fields=first | fields)

    def has_columns(self) -> bool:
        """Whether the header has several cells, and the row below it could go with them."""
        width = len(self.header.cells)
        below = len(next(self._rows_below(), self.header).cells)
        return width > 1 and (below == width or (below > 1 and self._has_plain_header()))

    def starts_with_plain_header(self) -> bool:
        """Whether it starts as a program writes a table, and prose hardly ever does."""
        return not self.rows_above() and self._has_plain_header()

    def rows_above(self) -> list[Row]:
        rows = _rows(self.name, self.lines(), self.separator)
        return list(takewhile(lambda row: row.line < self.header.line, rows))

    def _has_plain_header(self) -> bool:
        return "prompt" in map(str.lower, self.header.cells)  # with no space around it

    def _quotes_may_be_text(self, row: Row, columns: int) -> bool:
        """Between tabs or bars, some programs quote cells as in CSV, and others never do."""
        if self.is_csv or self.separator not in "\t|" or '"' in self.header.text:
            return False
        as_written = {cell.strip() for cell in row.text.split(self.separator)}
        for cell in row.cells:
            may_span_rows = "\n" in cell and cell.count(self.separator) >= columns - 1
            needs_no_quotes = "\n" not in cell and f'"{cell}"' in as_written
            if may_span_rows or needs_no_quotes:
                return True
        return False

    def _column_names(self) -> list[str]:
        names = ["prompt" if _is_prompt(cell) else cell.strip() for cell in self.header.cells]
        while not names[-1]:
            names.pop()
        names = [name or f"column {place}" for place, name in enumerate(names, start=1)]
        for name, count in Counter(names).items():
            if count > 1:
                place = f"{self.name}, line {self.header.line}"
                raise ValueError(f"{place}: {count} columns are called {json.dumps(name):.40}")
        return names

    def _rows_below(self, **dialect: bool) -> Iterator[Row]:
        rows = _rows(self.name, self.lines(), self.separator, self.header.line, **dialect)
        return islice(rows, 1, None)


def find_table(name: str, lines: Callable[[], Iterator[str]], usual_separator: str) -> Table | None:
    """The table under the first header. Its separator is the one that gives it the most columns."""
    named = _NAMES_THE_SEPARATOR.match(next(lines(), ""))
    tables = []
    for separator in named[1] if named else dict.fromkeys(usual_separator + ",;\t|"):
        with suppress(ValueError):  # it may be no table at all, or one with another separator
            for row in islice(_rows(name, lines(), separator), ROWS_SEARCHED):
                if any(map(_is_prompt, row.cells)):
                    tables.append(Table(name, lines, separator, row))
                    break
    return min(tables, key=lambda t: (t.header.line, -len(t.header.cells)), default=None)


def _rows(
    name: str, lines: Iterator[str], separator: str, first_line: int = 1, **dialect: Any
) -> Iterator[Row]:
    """Each row that is not empty."""
    start, length = first_line, 0
    read: list[str] = []

    def measured() -> Iterator[str]:
        nonlocal length
        for line in islice(lines, first_line - 1, None):
            if (length := length + len(line)) > LONGEST_RECORD + 1:
                raise ValueError(f"{name}, line {start}: a row {TOO_LONG}, or an unclosed quote")
            read.append(line)
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD + 1))
    reader = csv.reader(measured(), delimiter=separator, **dialect)
    try:
        for cells in reader:
            if _filled(cells) and not (start == 1 and _NAMES_THE_SEPARATOR.match(read[0])):
                yield Row(start, cells, "".join(read))
            read.clear()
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
