"""Where the command line's results go: in the order of the prompts, and safely for a terminal."""

import json
import os
import re
import sys
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

# Every control character but tab and newline. A terminal would obey these instead of showing them.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# What JSON allows unescaped, although a terminal obeys it or a reader takes it for a line's end.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029]")


def show_controls(text: str) -> str:
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def to_json(value: object) -> str:
    """One line of JSON, with non-ASCII text left readable."""
    text = json.dumps(value, ensure_ascii=False)
    return _UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def log(line: str) -> None:
    """Write a line to stderr, above the progress bar if there is one."""
    tqdm.write(show_controls(line), file=sys.stderr)


def say(message: str) -> None:
    """An error or a note, on one line however many its source gave it."""
    log("tutorial-code: " + " ".join(line.strip() for line in message.strip().splitlines()))


def check_output_path(path: Path, overwrite: bool, prompts_file: str | None) -> None:
    """Refuse now what would otherwise fail, or do harm, after the model has loaded."""
    if path.is_dir():
        raise ValueError(f"--output {path} is a folder")
    if path.is_file():
        if prompts_file and os.path.exists(prompts_file) and path.samefile(prompts_file):
            raise ValueError(f"--output {path} is the file of prompts")
        if not overwrite:
            raise ValueError(f"{path} exists already; add --overwrite to replace it")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: permission denied")


class OrderedOutput:
    """Takes the rows' text in any order, and writes it row after row.

    The earliest unfinished row is written as it comes; later rows wait their turn. With no path the
    text goes to stdout. A file is not touched until there is something to put in it.
    """

    def __init__(self, path: Path | None = None, overwrite: bool = False) -> None:
        self.path = path
        self._overwrite = overwrite
        self._file: TextIO | None = None
        self._turn = 0
        self._waiting: dict[int, list[str]] = {}
        self._finished: dict[int, str | None] = {}  # row -> its remark

    def add(self, row: int, text: str) -> None:
        self._waiting.setdefault(row, []).append(text)
        self._write_what_is_due()

    def finish(self, row: int, text: str, remark: str | None = None) -> None:
        """The end of a row's text, and a line to log once that has been written."""
        self._waiting.setdefault(row, []).append(text)
        self._finished[row] = remark
        self._write_what_is_due()

    def save_finished_rows(self) -> str:
        """When a run is cut short, write the rows that were only waiting. Says what is saved."""
        self._write_what_is_due()
        later = sorted(self._finished.keys() & self._waiting.keys())
        for row in later:
            self._write(row)
        if self._file is None:
            return "no row had finished"
        saved = f"{self.path or 'stdout'} has the rows of the first {self._turn} prompts"
        return saved + (f", then {len(later)} later ones that had finished" if later else "")

    def close(self) -> None:
        if self.path and self._file:
            self._file.close()

    def _write_what_is_due(self) -> None:
        self._write(self._turn)
        while self._turn in self._finished:
            remark = self._finished.pop(self._turn)
            self._turn += 1
            if remark:
                log(remark)
            self._write(self._turn)

    def _write(self, row: int) -> None:
        if row in self._waiting:
            file = self._file = self._file or self._open()
            shown = show_controls if file.isatty() else str
            file.write(shown("".join(self._waiting.pop(row))))
            file.flush()

    def _open(self) -> TextIO:
        if self.path is None:
            return sys.stdout
        # "x" also protects a file that has appeared since the check. A device loses nothing.
        if self._overwrite or (self.path.exists() and not self.path.is_file()):
            return self.path.open("w", encoding="utf-8", newline="\n")
        return self.path.open("x", encoding="utf-8", newline="\n")
