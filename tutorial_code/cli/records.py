"""One prompt of the command line: how it is read from JSON, and its row in the output."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

Messages = list[dict[str, Any]]

# In characters. A context of a million tokens holds about half as many.
LONGEST_RECORD = 10_000_000
TOO_LONG = f"longer than the limit of {LONGEST_RECORD:,} characters"
DEEPEST_RECORD = 100
_TOO_DEEP = f"nested more deeply than the limit of {DEEPEST_RECORD} levels"
RESULT_FIELDS = ("text", "token_ids", "finish_reason")
LOGPROB_FIELDS = ("logprobs", "top_logprobs")  # what --top-logprobs adds to a row
BEAM_FIELDS = ("score",)  # and --num-beams
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")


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
    keeps_clashing_fields: bool = True  # False describes the rows that earlier releases wrote

    def __iter__(self) -> Iterator[PromptRecord]:
        return (self.of(prompt, sample) for prompt in self.prompts for sample in range(self.n))

    def of(self, prompt: PromptRecord, sample: int) -> PromptRecord:
        names = self.new_names(prompt) if self.keeps_clashing_fields else {}
        fields = {names.get(name, name): value for name, value in prompt.other_fields.items()}
        fields = {name: value for name, value in fields.items() if name not in self.added_fields}
        return replace(prompt, other_fields=fields | ({"sample": sample} if self.n > 1 else {}))

    def new_names(self, prompt: PromptRecord) -> dict[str, str]:
        """A free name for each of its fields that has the name of one of the output's."""
        ours = (*RESULT_FIELDS, *self.added_fields, *["sample"] * (self.n > 1))
        names = {name: name for name in ours if name in prompt.other_fields}
        for name in names:
            while names[name] in prompt.other_fields:
                names[name] = "input_" + names[name]
        return names


def parse_line(line: str, origin: str) -> PromptRecord:
    """The prompt on a line of JSON Lines."""
    try:
        return _record(json.loads(line, object_pairs_hook=_object_or_error), origin)
    except json.JSONDecodeError as error:
        cause = f"not JSON ({error.msg}: column {error.colno}); each line must be one whole object"
    except RecursionError:
        cause = _TOO_DEEP
    except ValueError as error:
        cause = str(error)
    raise ValueError(f"{origin}: {cause}")


def parse_array(text: str, name: str) -> list[PromptRecord]:
    """The prompts of a JSON array."""
    try:
        items = json.loads(text, object_pairs_hook=_object_or_error)
    except json.JSONDecodeError as error:
        cause = f"not JSON ({error.msg}: column {error.colno})"
        raise ValueError(f"{name}, line {error.lineno}: {cause}") from None
    except RecursionError:
        raise ValueError(f"{name}: {_TOO_DEEP}") from None
    if not isinstance(items, list):
        raise ValueError(f"{name}: not a JSON array, which starts with [")
    records = []
    for number, item in enumerate(items, start=1):
        origin = f"{name}, item {number}"
        try:
            records.append(_record({"prompt": item} if isinstance(item, str) else item, origin))
        except ValueError as error:
            raise ValueError(f"{origin}: {error}") from None
    return records


def _record(record: object, origin: str) -> PromptRecord:
    _check_nested(record)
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


def _check_nested(value: object, levels_left: int = DEEPEST_RECORD) -> None:
    if isinstance(value, ValueError):
        raise value
    if isinstance(value, dict | list):
        if not levels_left:
            raise ValueError(_TOO_DEEP)
        for inner in value.values() if isinstance(value, dict) else value:
            _check_nested(inner, levels_left - 1)


def _object_or_error(pairs: list[tuple[str, Any]]) -> dict[str, Any] | ValueError:
    """JSON keeps one value of a repeated key. The error is raised later, naming its item."""
    record = {}
    for key, value in pairs:
        if key in record:
            return ValueError(f"the key {json.dumps(key):.40} appears twice")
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
        if not (role and isinstance(role, str) and (isinstance(content, str | list) or only_calls)):
            raise ValueError(
                f'message {number} needs a "role", and a "content" that is a string or a list of '
                'text parts; the content may be null beside a list of "tool_calls"'
            )
        # Most templates would print "User" as it stands, a role that the model has never met.
        if role not in _USUAL_ROLES and (usual := role.strip().lower()) in _USUAL_ROLES:
            raise ValueError(
                f"message {number} has the role {json.dumps(role):.40}; "
                f'write it as one lower-case word, "{usual}"'
            )
