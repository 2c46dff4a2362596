"""What a run needs to carry on from an earlier one, and the checks that it is the same job."""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from .records import BEAM_FIELDS, LOGPROB_FIELDS, PromptRecord
from .terminal import to_json


@dataclass
class Bookmark:
    """What the rows do not say about an unfinished run. It is kept in a file beside them."""

    flags: dict[str, Any]
    prompts: str  # their digest
    # The rows that finished out of turn, each after its place. Prompts may repeat, so the text of
    # a row does not tell its place, on which its seed depends.
    later: list[tuple[int, str]] = field(default_factory=list)
    in_turn: int | None = None  # how many lines of the output come before those; None for all

    @classmethod
    def read(cls, path: Path) -> "Bookmark | None":
        try:
            saved = json.loads(path.read_bytes())
            later = [(int(place), str(line)) for place, line in saved["later"]]
            return cls(dict(saved["flags"]), saved["prompts"], later, saved["in_turn"])
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, KeyError, RecursionError):
            raise ValueError(f"{path} is in the way: it is damaged, or it is not ours") from None

    def check_same_job(self, new: "Bookmark", rows: Path) -> None:
        for flag in self.flags | new.flags:  # one that was not given is absent, or None
            if (before := self.flags.get(flag)) != (value := new.flags.get(flag)):
                was, now = ("not given" if v is None else to_json(v) for v in (before, value))
                raise ValueError(f"cannot resume {rows}: {flag} was {was}, and now it is {now}")
        if new.prompts != self.prompts:
            raise ValueError(f"cannot resume {rows}: its run had other prompts")


def digest_of(prompts: Iterable[PromptRecord]) -> str:
    digest = hashlib.sha256()
    for prompt in prompts:
        digest.update(_row_of(prompt, ""))
    return digest.hexdigest()


def rows_in_turn(path: Path, prompts: Iterable[PromptRecord], bookmark: Bookmark | None) -> int:
    """How many rows the file starts with. Refuses it if any row is not of these prompts."""
    later_lines = {line.encode() for _, line in bookmark.later} if bookmark else set()
    remaining, count = iter(prompts), 0
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            whole = line.endswith(b"\n")  # SIGKILL may have torn the last one
            if bookmark and count == bookmark.in_turn:
                ours = line in later_lines if whole else line.startswith(b"{")
                wanted = "a row that its run wrote"
            else:
                prompt = next(remaining, None)
                ours = prompt is not None and (_is_row if whole else _starts_row)(line, prompt)
                wanted = f"the row of {prompt.origin}" if prompt else "the row of any prompt"
                count += whole
            if not ours:
                raise ValueError(
                    f"cannot resume {path}: its line {number} is not {wanted}; it holds the output "
                    "of other prompts, or rows whose order is not known"
                )
    return count


def rows_of_certain_place(prompts: Iterable[PromptRecord], count: int) -> int:
    """With no bookmark, the last rows may be those of later, equal prompts, written out of turn."""
    keys = [hash(_row_of(prompt, "")) for prompt in prompts]
    to_come = set(keys[count:])
    while count and keys[count - 1] in to_come:
        count -= 1
    return count


def size_of_lines(path: Path, count: int) -> int:
    with path.open("rb") as file:
        return sum(map(len, islice(file, count)))


def _is_row(line: bytes, prompt: PromptRecord) -> bool:
    try:
        row = json.loads(line)
        expected = prompt.row(row["prompt"], row["text"], row["token_ids"], row["finish_reason"])
        added = [name for name in (*LOGPROB_FIELDS, *BEAM_FIELDS) if name not in expected]
        expected |= {name: row[name] for name in added if name in row}
        return line == f"{to_json(expected)}\n".encode()
    except (ValueError, TypeError, KeyError, RecursionError):
        return False


def _starts_row(line: bytes, prompt: PromptRecord) -> bool:
    """Whether the line agrees with the prompt's row, up to the text that the model made."""
    known = os.path.commonprefix([_row_of(prompt, ""), _row_of(prompt, None)])  # noqa: RUF071
    return line[: len(known)] == known[: len(line)]


def _row_of(prompt: PromptRecord, result: Any) -> bytes:
    return to_json(prompt.row(result, result, result, result)).encode()
