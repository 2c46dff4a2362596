"""One prompt of the command line: how it is read from JSON, and its row in the output."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

Messages = list[dict[str, Any]]

# In characters. A context of a million tokens holds about half as many.
LONGEST_RECORD = 10_000_000
TOO_LONG = f"longer than the limit of {LONGEST_RECORD:,} characters"
DEEPEST_RECORD = 100
_TOO_DEEP = f"nested more deeply than the limit of {DEEPEST_RECORD} levels"
LOGPROB_FIELDS = ("logprobs", "top_logprobs")  # what --top-logprobs adds to a row
BEAM_FIELDS = ("score",)  # and --num-beams

_ARRAY_STARTS = re.compile(r"\s*\[\s*")
_ARRAY_GOES_ON = re.compile(r"\s*,\s*")
_ARRAY_ENDS = re.compile(r"\s*\]\s*\Z")


@dataclass(frozen=True, kw_only=True)
class PromptRecord:
    """A prompt as the user gave it, before it is tokenised."""

    content: str | Messages
    origin: str  # where to send the user if something is wrong with it, such as "a.txt, line 3"
    other_fields: dict[str, Any] = field(default_factory=dict)

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        return None if isinstance(self.content, str) else self.other_fields.get("tools")

    def row(self, prompt: str, text: object, token_ids: object, reason: object) -> dict[str, Any]:
        """Its row of the output. `prompt` is what the template made of messages, if it has any."""
        given: dict[str, Any] = {"prompt": self.content}
        if not isinstance(self.content, str):
            given = {"prompt": prompt, "messages": self.content}
        result = {"text": text, "token_ids": token_ids, "finish_reason": reason}
        return self.other_fields | given | result


@dataclass(frozen=True)
class OutputRows:
    """The prompt of each row of the output: with --n, each prompt comes that many times."""

    prompts: Iterable[PromptRecord]
    n: int
    added_fields: tuple[str, ...]

    def __iter__(self) -> Iterator[PromptRecord]:
        return (self.of(prompt, sample) for prompt in self.prompts for sample in range(self.n))

    def of(self, prompt: PromptRecord, sample: int) -> PromptRecord:
        fields = {
            name: x for name, x in prompt.other_fields.items() if name not in self.added_fields
        }
        return replace(prompt, other_fields=fields | ({"sample": sample} if self.n > 1 else {}))


def parse_line(line: str, origin: str) -> PromptRecord:
    """The prompt on a line of JSON Lines."""
    try:
        return _record(json.loads(line, object_pairs_hook=_refuse_repeated_keys), origin)
    except json.JSONDecodeError as error:
        cause = f"not JSON ({error.msg}: column {error.colno}); each line must be one whole object"
    except RecursionError:
        cause = _TOO_DEEP
    except ValueError as error:
        cause = str(error)
    raise ValueError(f"{origin}: {cause}")


def parse_array(text: str, name: str) -> Iterator[PromptRecord]:
    """The prompts of a JSON array. Decoding an item at a time tells the place of a bad one."""
    decoder = json.JSONDecoder(object_pairs_hook=_refuse_repeated_keys)
    if not (gap := _ARRAY_STARTS.match(text)):
        raise ValueError(f"{name}: not a JSON array, which starts with [")
    number, line, start, end = 0, 1, 0, gap.end()
    while not _ARRAY_ENDS.match(text, end):
        if number and not (gap := _ARRAY_GOES_ON.match(text, end)):
            place = f"{name}, line {line}, after item {number}"
            raise ValueError(f"{place}: not JSON; expected a comma, or ] and the end of the file")
        line += text.count("\n", start, gap.end())
        number, start = number + 1, gap.end()
        origin = f"{name}, line {line}, item {number}"
        try:
            item, end = decoder.raw_decode(text, start)
            if end - start > LONGEST_RECORD:
                raise ValueError(TOO_LONG)
            record = _record({"prompt": item} if isinstance(item, str) else item, origin)
        except json.JSONDecodeError as error:
            raise ValueError(f"{origin}: not JSON ({error})") from None
        except RecursionError:
            raise ValueError(f"{origin}: {_TOO_DEEP}") from None
        except ValueError as error:
            raise ValueError(f"{origin}: {error}") from None
        yield record


def _record(record: object, origin: str) -> PromptRecord:
    _check_depth(record)
    if not isinstance(record, dict) or ("prompt" in record) == ("messages" in record):
        raise ValueError('a record must be an object with either "prompt" or "messages"')
    try:
        # Python reads both of these, but a tokenizer or the output file could not take them.
        json.dumps(record, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise ValueError("holds NaN, infinity or half of a \\u surrogate pair") from None

    if "messages" in record:
        _check_messages(record["messages"])
        if record.get("tools") and not _is_list_of_objects(record["tools"]):
            raise ValueError('"tools" must be a list of objects, one for each tool')
        return PromptRecord(content=record.pop("messages"), origin=origin, other_fields=record)
    if not isinstance(record["prompt"], str):
        raise ValueError(f'"prompt" must be a string, not {json.dumps(record["prompt"]):.40}')
    return PromptRecord(content=record.pop("prompt"), origin=origin, other_fields=record)


def _check_depth(value: object, levels_left: int = DEEPEST_RECORD) -> None:
    if isinstance(value, dict | list):
        if not levels_left:
            raise ValueError(_TOO_DEEP)
        for inner in value.values() if isinstance(value, dict) else value:
            _check_depth(inner, levels_left - 1)


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"the key {json.dumps(key):.40} appears twice")
        record[key] = value
    return record


def _is_list_of_objects(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, dict) for v in value)


def _check_messages(messages: Any) -> None:
    if not _is_list_of_objects(messages):
        raise ValueError('"messages" must be a list of one or more objects')
    for number, message in enumerate(messages, start=1):
        role, content = message.get("role"), message.get("content")
        only_calls = content is None and _is_list_of_objects(message.get("tool_calls"))
        if not isinstance(role, str) or not (isinstance(content, str) or only_calls):
            raise ValueError(
                f'message {number} needs a "role" and a "content", both strings; '
                'the content may be null beside a list of "tool_calls"'
            )
        # Most templates would print "User" as it stands, a role that the model has never met.
        if not re.fullmatch("[a-z][a-z0-9_-]*", role):
            raise ValueError(
                f"message {number} has the role {json.dumps(role):.40}; "
                'a role is one lower-case word, such as "user"'
            )
