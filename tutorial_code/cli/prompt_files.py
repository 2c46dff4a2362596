"""Read prompts from a file, as people save it: text, JSON Lines, a JSON array, CSV or TSV."""

import io
import json
import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

from .records import LONGEST_RECORD, TOO_LONG, PromptRecord, parse_array, parse_line
from .tables import ROWS_SEARCHED, Table, find_table

LONGEST_ARRAY = 50_000_000  # characters; unlike the other formats, an array is held in memory

_JSON_NAMES = ("json", "jsonl", "ndjson")
_OPENS_ARRAY = re.compile(r'\s*\[[^\S\n]*([\n{"]|\Z|\]\s*\Z)')
_IN_AN_ARRAY = re.compile(r'\s*\[\s*($|[{"].*\]$)')
_LIKE_A_HEADER = re.compile(r'"?prompts?"?[^\S\n]*\n', re.IGNORECASE)
_HOLDS_A_PROMPT = re.compile(r'\s*\{.*"(prompt|messages)"\s*:')
# Bytes that could not be decoded arrive as lone surrogates; NUL means binary, or unmarked UTF-16.
NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class PromptFile:
    """The prompts of a seekable file. Every pass reads it again, unless it is a JSON array.

    Making one checks all of them, so a bad one is found before any work is done.
    """

    def __init__(self, file: IO[bytes], name: str, file_format: str = "auto") -> None:
        self._name = name
        file.seek(0)
        # json's detector knows the byte-order marks, and UTF-16 and UTF-32 without one.
        encoding = json.detect_encoding(file.read(4))
        self._text = io.TextIOWrapper(file, encoding=encoding, errors="surrogateescape")
        self._table: Table | None = None
        self._array: list[PromptRecord] | None = None
        self._format = self._guess_format() if file_format == "auto" else file_format
        try:
            if self._format in ("csv", "tsv"):
                self._find_table(is_csv=file_format == "csv")
            elif self._format == "json":
                self._array = parse_array("".join(self._lines(whole=True)), name)
            self._count = sum(1 for _ in self)
        except ValueError as error:
            if file_format != "auto" or self._format == "text" or self._named(*_JSON_NAMES):
                raise
            raise ValueError(f"{error} (if it is text, use --prompts-format text)") from None
        if not self._count:
            raise ValueError(f"{name} holds no prompts")
        if self._table and self._table.rows_above():
            place = f"{name}: the header is on line {self._table.header.line}"
            warnings.warn(f"{place}, and the title above it is not a prompt", stacklevel=1)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[PromptRecord]:
        if self._table:
            yield from self._table
        elif self._array is not None:
            yield from self._array
        else:
            for number, line in enumerate(self._lines(), start=1):
                if line.strip():
                    line, origin = line.removesuffix("\n"), f"{self._name}, line {number}"
                    if self._format == "jsonl":
                        yield parse_line(line, origin)
                    else:
                        yield PromptRecord(content=line, origin=origin)

    def _lines(self, whole: bool = False) -> Iterator[str]:
        """Each line, with LF for its end. The limit is on the `whole` text, or on each line."""
        self._text.seek(0)
        number, room = 1, LONGEST_ARRAY if whole else LONGEST_RECORD
        try:
            while line := self._text.readline(room + 1):
                origin = f"{self._name}, line {number}"
                if NOT_TEXT.search(line):
                    raise ValueError(f"{origin}: not UTF-8 or UTF-16 text; save the file as UTF-8")
                if whole and (room := room - len(line)) < 0:
                    limit = f"the limit of {LONGEST_ARRAY:,} characters"
                    raise ValueError(f"{origin}: the array is longer than {limit}; use JSON Lines")
                if not whole and len(line.removesuffix("\n")) > room:
                    raise ValueError(f"{origin}: {TOO_LONG}")
                # Files that were joined end to end have byte-order marks in the middle.
                yield line.lstrip("\ufeff")
                number += 1
        except UnicodeDecodeError:
            raise ValueError(
                f"{self._name}, line {number} or later: broken {self._text.encoding} text"
            ) from None

    def _named(self, *endings: str) -> bool:
        return self._name.lower().endswith(tuple(f".{ending}" for ending in endings))

    def _guess_format(self) -> str:
        self._text.buffer.seek(0)  # a line could be too long, since an array may have only one
        start = self._text.buffer.read(4096).decode(self._text.encoding, "ignore")
        start = start.replace("\r", "\n").lstrip("\ufeff").lstrip()
        named_json = self._named(*_JSON_NAMES)
        if _OPENS_ARRAY.match(start) or (named_json and start.startswith("[")):
            return "json"
        # Any line counts: under a stray title, records must not be taken for plain prompts.
        if named_json or start.startswith("{") or any(map(_HOLDS_A_PROMPT.match, self._lines())):
            return "jsonl"
        if self._named("csv", "tsv"):
            return self._name[-3:].lower()
        if table := find_table(self._name, self._lines, ","):
            plain, has_columns = table.starts_with_plain_header(), table.has_columns()
            if plain and has_columns:
                return "csv"
            if plain or has_columns:
                raise self._ambiguous(
                    table.header.line, "a table's header; use --prompts-format csv"
                )
        for number, line in enumerate(self._lines(), start=1):
            if line.strip() and _LIKE_A_HEADER.match(start):
                raise self._ambiguous(number, "a header; delete the line")
            if _IN_AN_ARRAY.match(line):
                raise self._ambiguous(number, "a JSON array; delete what stands around the array")
        return "text"

    def _ambiguous(self, line: int, other_reading: str) -> ValueError:
        return ValueError(
            f"{self._name}, line {line}: this may be a prompt or {other_reading}, or use "
            "--prompts-format text if every line is a prompt"
        )

    def _find_table(self, is_csv: bool) -> None:
        if not sum(1 for line in self._lines() if line.strip()):  # also names any broken line
            return
        self._table = find_table(self._name, self._lines, "\t" if self._format == "tsv" else ",")
        if not self._table:
            raise ValueError(
                f'{self._name}: no "prompt" column in the first {ROWS_SEARCHED} rows, between '
                "commas, semicolons, tabs or bars; a table needs a header with that name"
            )
        self._table.is_csv = is_csv


@contextmanager
def open_prompts(path: str, file_format: str = "auto") -> Iterator[PromptFile]:
    """Open a file of prompts, or stdin for "-". `file_format` is as for --prompts-format."""
    if path == "-" and sys.stdin is None:
        raise ValueError("stdin is closed, so there are no prompts to read")
    name = "stdin" if path == "-" else path
    with ExitStack() as stack:
        source = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        # A copy can be read twice even if the source is a pipe, and cannot change once checked.
        copy = stack.enter_context(tempfile.TemporaryFile(buffering=0))
        try:
            with open(copy.fileno(), "wb", closefd=False) as writer:
                shutil.copyfileobj(source, writer)
        except OSError as error:
            cause = error.strerror or error
            raise OSError(f"cannot copy {name} to {tempfile.gettempdir()}: {cause}") from error
        yield PromptFile(io.BufferedReader(copy), name, file_format)
