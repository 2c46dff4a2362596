"""Read prompts from a file, as people save it: one prompt a line, or JSON Lines."""

import io
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

Messages = list[dict[str, Any]]

_OPENS_JSON = re.compile(r'\s*(\{|\[\s*($|[{"]))')
_HOLDS_A_PROMPT = re.compile(r'\s*\{.*"(prompt|messages)"\s*:')
# Bytes that could not be decoded arrive as lone surrogates; NUL means binary, or unmarked UTF-16.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


@dataclass(frozen=True, kw_only=True)
class PromptRecord:
    """A prompt as the user gave it, before it is tokenised."""

    content: str | Messages
    origin: str  # where to send the user if something is wrong with it, such as "a.txt, line 3"
    other_fields: dict[str, Any] = field(default_factory=dict)


class PromptFile:
    """The prompts of a seekable file. Every pass reads it again, holding one line at a time.

    Making one checks all of its lines, so a bad one is found before any work is done.
    """

    def __init__(self, file: IO[bytes], name: str, file_format: str = "auto") -> None:
        self._name = name
        file.seek(0)
        # json's detector knows the byte-order marks, and UTF-16 and UTF-32 without one.
        encoding = json.detect_encoding(file.read(4))
        self._text = io.TextIOWrapper(file, encoding=encoding, errors="surrogateescape")
        if file_format == "auto" and name.lower().endswith((".jsonl", ".ndjson", ".json")):
            file_format = "jsonl"
        self._guessed_json = file_format == "auto" and self._looks_like_json()
        self._is_json = self._guessed_json or file_format == "jsonl"
        self._count = sum(1 for _ in self)
        if not self._count:
            raise ValueError(f"{name} holds no prompts")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[PromptRecord]:
        for origin, line in self._lines():
            if not self._is_json:
                yield PromptRecord(content=line, origin=origin)
                continue
            try:
                prompt = _parse_record(line, origin)
            except ValueError as error:
                advice = " (if it is text, use --prompts-format text)" if self._guessed_json else ""
                raise ValueError(f"{origin}: {error}{advice}") from None
            yield prompt

    def _lines(self) -> Iterator[tuple[str, str]]:
        """Each line that is not blank, after its origin. LF, CRLF and CR all end a line."""
        self._text.seek(0)
        number = 0
        try:
            for number, line in enumerate(self._text, start=1):
                origin = f"{self._name}, line {number}"
                if _NOT_TEXT.search(line):
                    raise ValueError(f"{origin}: not UTF-8 or UTF-16 text; save the file as UTF-8")
                # Files that were joined end to end have byte-order marks in the middle.
                line = line.removesuffix("\n").lstrip("\ufeff")
                if line.strip():
                    yield origin, line
        except UnicodeDecodeError:
            raise ValueError(
                f"{self._name}, line {number + 1} or later: broken {self._text.encoding} text"
            ) from None

    def _looks_like_json(self) -> bool:
        # Any line counts: under a stray title, records must not be taken for plain prompts.
        return any(
            _HOLDS_A_PROMPT.match(line) or (index == 0 and _OPENS_JSON.match(line))
            for index, (_, line) in enumerate(self._lines())
        )


@contextmanager
def open_prompts(path: str, file_format: str = "auto") -> Iterator[PromptFile]:
    """Open a file of prompts, or stdin for "-". `file_format` is "auto", "text" or "jsonl"."""
    # A copy can be read twice even if the source is a pipe, and cannot change once checked.
    with tempfile.TemporaryFile() as copy:
        if path == "-":
            shutil.copyfileobj(sys.stdin.buffer, copy)
        else:
            with open(path, "rb") as source:
                shutil.copyfileobj(source, copy)
        yield PromptFile(copy, "stdin" if path == "-" else path, file_format)


def _parse_record(line: str, origin: str) -> PromptRecord:
    try:
        record = json.loads(line, object_pairs_hook=_refuse_repeated_keys)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not JSON ({error.msg}: column {error.colno}); each line must be one whole object"
        ) from None
    if not isinstance(record, dict) or ("prompt" in record) == ("messages" in record):
        raise ValueError('each line must be an object with either "prompt" or "messages"')
    try:
        # Python reads both of these, but a tokenizer or the output file could not take them.
        json.dumps(record, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise ValueError("holds NaN, infinity or half of a \\u surrogate pair") from None

    if "messages" in record:
        _check_messages(record["messages"])
        return PromptRecord(content=record.pop("messages"), origin=origin, other_fields=record)
    if not isinstance(record["prompt"], str):
        raise ValueError(f'"prompt" must be a string, not {json.dumps(record["prompt"]):.40}')
    return PromptRecord(content=record.pop("prompt"), origin=origin, other_fields=record)


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"the key {json.dumps(key)} appears twice")
        record[key] = value
    return record


def _check_messages(messages: object) -> None:
    if not isinstance(messages, list) or not messages:
        raise ValueError('"messages" must be a list of one or more messages')
    for number, message in enumerate(messages, start=1):
        if not isinstance(message, dict) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise ValueError(f'message {number} needs a "role" and a "content", both strings')
        # Most templates would print "User" as it stands, a role that the model has never met.
        if not re.fullmatch("[a-z][a-z0-9_-]*", message["role"]):
            raise ValueError(
                f"message {number} has the role {json.dumps(message['role']):.40}; "
                'a role is one lower-case word, such as "user"'
            )
