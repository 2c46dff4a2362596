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
_HOLDS_A_PROMPT = re.compile(r'\s*\{.*"(prompt|messages)"\s*:')
# Bytes that could not be decoded arrive as lone surrogates; NUL means binary, or unmarked UTF-16.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class PromptFile:
    """The prompts of a seekable file. Every pass reads it again, holding one prompt at a time.

    Making one checks all of them, so a bad one is found before any work is done.
    """

    def __init__(self, file: IO[bytes], name: str, file_format: str = "auto") -> None:
        self._name = name
        file.seek(0)
        # json's detector knows the byte-order marks, and UTF-16 and UTF-32 without one.
        encoding = json.detect_encoding(file.read(4))
        self._text = io.TextIOWrapper(file, encoding=encoding, errors="surrogateescape")
        self._table: Table | None = None
        self._format = self._guess_format() if file_format == "auto" else file_format
        try:
            if self._format in ("csv", "tsv"):
                self._find_table()
            self._count = sum(1 for _ in self)
        except ValueError as error:
            if file_format != "auto" or self._format == "text" or self._named(*_JSON_NAMES):
                raise
            raise ValueError(f"{error} (if it is text, use --prompts-format text)") from None
        if not self._count:
            raise ValueError(f"{name} holds no prompts")
        if self._table and self._table.rows_above():
            place = f"{name}: the header is on line {self._table.line}"
            warnings.warn(f"{place}, and what stands above it is skipped", stacklevel=1)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[PromptRecord]:
        if self._table:
            yield from self._table
        elif self._format == "json":
            yield from parse_array("".join(self._lines(whole=True)), self._name)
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
                if _NOT_TEXT.search(line):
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
        table = find_table(self._name, self._lines, ",")
        doubt = None
        if self._named("csv", "tsv"):
            if table or any(re.search('^"|[,;\t|]', line) for line in self._lines()):
                return self._name[-3:].lower()
            doubt = "it has no header"
        elif table:
            if table.is_unmistakable() and not (self._named("txt") and table.rows_above()):
                return "csv"
            doubt = f"if line {table.line} is a header, use --prompts-format csv"
        elif any(map(_IN_AN_ARRAY.match, self._lines())):
            doubt = "if it is a JSON array, remove what stands around that"
        if doubt:
            warnings.warn(f"{self._name} is read as one prompt a line; {doubt}", stacklevel=1)
        return "text"

    def _find_table(self) -> None:
        if not sum(1 for line in self._lines() if line.strip()):  # also names any broken line
            return
        self._table = find_table(self._name, self._lines, "\t" if self._format == "tsv" else ",")
        if not self._table:
            raise ValueError(
                f'{self._name}: no "prompt" column in the first {ROWS_SEARCHED} rows, between '
                "commas, semicolons, tabs or bars"
            )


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
