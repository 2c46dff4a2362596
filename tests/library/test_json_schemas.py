"""What a JSON Schema lets a model write, as judged by exact arithmetic, jsonschema and pydantic."""

import datetime
import enum
import json
import uuid
from decimal import Decimal
from fractions import Fraction
from operator import ge, gt, le, lt
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_constraints import Wants, an_object, pieces_of, seeded, texts, tokenizer_of

from tutorial_code import (
    Constraint,
    generate,
    generate_beams,
    generate_continuous,
    generate_speculative,
    stream,
)


def writable(constraint, candidates):
    """Those of the texts that a row could end with."""
    tokenizer = tokenizer_of("bytes")
    matcher = constraint.bind(tokenizer, len(tokenizer), []).first.matcher.native

    def can_end(text):
        ids, trial = tokenizer.encode(text), matcher.deep_copy()
        return trial.try_consume_tokens(ids) == len(ids) and trial.is_accepting()

    return [text for text in candidates if can_end(text)]


def wanting(text, start=1):
    """A processor that favours the rest of this text, and then the end."""
    tokenizer = tokenizer_of("bytes")
    pieces = pieces_of(tokenizer)

    def favour(ids, logits):
        rest = text[len(tokenizer.decode(ids[0, start:])) :]
        liked = [i for i, piece in enumerate(pieces) if rest.startswith(piece)] if rest else [2]
        return logits.index_add(1, torch.tensor(liked).long(), torch.full((1, len(liked)), 50.0))

    return favour


def reply(constraint, wanted, loop=generate, **options):
    tokenizer = tokenizer_of("bytes")
    options |= {"constraint": constraint, "logits_processors": [wanting(wanted)]}
    *_, last = loop(Wants(tokenizer, {"</s>": 9}), "a", tokenizer=tokenizer, **options)
    return last.completion if loop is stream else last


RULES = {"minimum": ge, "exclusiveMinimum": gt, "maximum": le, "exclusiveMaximum": lt}
RULES["multipleOf"] = lambda value, step: value % step == 0
NUMERALS = [
    sign + whole + fraction
    for sign in ("", "-")
    for whole in ("0", "1", "2", "7", "10", "99", "105")
    for fraction in ("", ".0", ".05", ".25", ".250", ".3", ".5", ".50", ".55", ".999")
    if not sign or Fraction(whole + fraction)
]
bounds = st.sampled_from([0, 0.5, 0.55, 1e-7, 1, 2, 10.25, 99, 1e9, -0.5, -2.5, -10])
steps = st.sampled_from([0.01, 0.025, 0.1, 0.25, 0.5, 1, 7])


@settings(seeded, max_examples=60)
@given(
    st.sampled_from(["number", "integer"]),
    st.dictionaries(st.sampled_from(list(RULES)[:4]), bounds, max_size=2),
    st.just({}) | steps.map(lambda step: {"multipleOf": step}),
)
def test_a_number_can_end_if_and_only_if_it_is_valid(kind, limits, step):
    schema = limits | step
    valid = [
        text
        for text in NUMERALS
        if (kind == "number" or "." not in text)
        and all(RULES[key](Fraction(text), Fraction(str(schema[key]))) for key in schema)
    ]
    try:
        constraint = Constraint.json_schema({"type": kind} | schema)
    except ValueError as error:
        assert "no value is valid" in str(error) and not valid
    else:
        assert writable(constraint, NUMERALS) == valid


SHARE = {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}
NAMED = {"type": "object", "properties": {"a": {"type": "integer"}}}
COUNTED = an_object(dict.fromkeys("abc", True), 0) | {"minProperties": 2, "maxProperties": 2}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (SHARE, ["0.50", "1e-05", "2.5E-3"], ["0", "0.0", "9e-1", "0e-1", "1e-999"]),
        ({"exclusiveMaximum": 0.5}, ["0.4999"], ["0.49999999999999999999"]),  # as a float, 0.5
        ({"minimum": 0, "exclusiveMinimum": True}, ["0.10", "6.02e23"], ["0"]),
        ({"multipleOf": 0.15}, ["3", "3.0", "0.3", "0.30", "-0.45"], ["1", "0.2", "0.16"]),
        ({"format": "date"}, ['"2024-02-29"', '"2000-02-29"', '"0001-01-31"'],
         ['"2023-02-29"', '"1900-02-29"', '"0000-01-01"', '"2024-04-31"']),
        ({"format": "date-time"}, ['"2024-02-29T23:59:59.5+01:00"'],
         ['"2023-02-29T00:00:00Z"', '"2024-01-01T12:00:60Z"']),
        ({"format": "time"}, ['"12:00:59Z"'], ['"12:00:60Z"']),
        (NAMED, ['{"a": 1, "b": "x"}', "{}"], ['{"a": 1, "a": "x"}', r'{"\u0061": "x"}']),
        (COUNTED, ['{"a": 1, "c": 2}'], ['{"a": 1}', '{"a": 1, "b": 1, "c": 1}']),
        ({"patternProperties": {"^x|y$": SHARE}}, ['{"xa": 0.50, "ax": 0}'], ['{"ay": 0}']),
        ({"propertyNames": {"enum": ["a"]}}, ['{"a": 1}'], ['{"b": 1}']),
        ({"prefixItems": [SHARE], "items": False}, ["[]", "[0.50]"], ["[0]", "[0.5, 1]"]),
        ({"items": [True], "additionalItems": SHARE, "minItems": 2},
         ["[0, 0.1]"], ["[0]", "[0, 0]"]),
        ({"$defs": {"s": SHARE}, "$ref": "#/$defs/s", "minimum": 0.2}, ["0.20"], ["0.1", "0.6"]),
        ({"enum": [0, 0.5, "a", [1, {"b": 2}]], "minimum": 0.1}, ["0.50", '[1, {"b": 2}]'], ["0"]),
    ],
    ids=lambda value: str(value)[:30],
)  # fmt: skip
def test_the_mask_allows_these_and_bars_those(schema, valid, invalid):
    assert writable(Constraint.json_schema(schema), valid + invalid) == valid


@pytest.mark.parametrize(
    "loop", [generate, stream, generate_continuous, generate_speculative, generate_beams]
)
def test_a_model_that_wants_an_invalid_value_is_steered_to_a_valid_one(loop):
    schema = an_object({"p": SHARE, "q": SHARE, "day": {"type": "string", "format": "date"}}, 3)
    constraint = Constraint.json_schema(schema)
    for wanted in ('{"p": 0.50, "q": 0.10, "day": "2023-02-29"}', '{"p": 0.50, "q": 0, "day": '):
        row = reply(constraint, wanted, loop, max_new_tokens=90)
        assert row.finish_reason == "stop" and row.text.startswith('{"p": 0.50, "q": 0.')
        jsonschema.validate(json.loads(row.text), schema, format_checker=jsonschema.FormatChecker())


def test_a_model_that_wants_zeros_for_ever_gets_above_zero():
    [text] = texts("bytes", Constraint.json_schema(SHARE), likes={"0": 50}, n=1)
    assert 0 < json.loads(text) < 1e-19


def test_flexible_white_space_may_stand_anywhere_but_is_bounded():
    valid = ['{ "a" : [ 1 , 2 , 3 ] , "b" : { } }', f"[{' ' * 20}]"]
    invalid = [f"[{' ' * 21}]", f"{{{' ' * 21}}}", f"[1{' ' * 21}]"]
    assert writable(Constraint.json_schema({}, whitespace="flexible"), valid + invalid) == valid


def test_a_schema_in_a_grammar_is_held_to_the_same():
    grammar = Constraint.grammar(f'start: "%json {{" %json {json.dumps({"items": SHARE})} "!"')
    tried = ["%json {[0.50,\n0.1]!", "%json {[0]!"]
    assert writable(grammar, tried) == tried[:1]


class Bus(pydantic.BaseModel):
    kind: Literal["bus"] = "bus"
    tows: "Vehicle | None" = None


class Car(pydantic.BaseModel):
    kind: Literal["car", "van"] = "car"


class Size(enum.IntEnum):
    SMALL = 1
    LARGE = 2


Vehicle = Annotated[Bus | Car, pydantic.Field(discriminator="kind")]
Bus.model_rebuild()


def holding(kind):
    config = pydantic.ConfigDict(extra="forbid")
    return pydantic.create_model("Holder", value=(kind, ...), __config__=config)


@pytest.mark.parametrize(
    "kind",
    [
        *(Vehicle, Size | None, Literal["a", 1, None], tuple[int, bool], list[Car], Decimal),
        *(uuid.UUID, pydantic.UUID4, datetime.date, datetime.time, datetime.datetime),
        *(datetime.timedelta, pydantic.NaiveDatetime, pydantic.HttpUrl),
        *(dict[key, bool] for key in (str, int, Size, Literal["a", "b"])),
        dict[pydantic.constr(pattern="^a+$"), bool],
        pydantic.condecimal(gt=0, max_digits=4, decimal_places=2),
        pydantic.condecimal(max_digits=2),
        pydantic.conint(gt=0, lt=50, multiple_of=7),
        pydantic.confloat(gt=0, lt=1, multiple_of=0.1),
        pydantic.constr(min_length=2, max_length=4, pattern=r"^\p{Lu}+$"),
    ],
    ids=lambda kind: str(kind)[:40],
)
def test_pydantic_loads_every_reply(kind):
    holder = holding(kind)
    likes = {"</s>": 4, '"': 6, "}": 2, "]": 3, ",": 2, ":": 4, '":': 6}
    for text in texts("bytes", Constraint.json_schema(holder), likes=likes, n=4):
        holder.model_validate_json(text)


def test_a_tag_with_a_default_is_never_left_out():
    tried = ['{"value": {"kind": "bus", "tows": {"kind": "van"}}}', '{"value": {}}']
    tried.append('{"value": {"kind": "bus", "tows": {}}}')
    for schema in (holding(Vehicle), holding(Vehicle).model_json_schema()):
        assert writable(Constraint.json_schema(schema), tried) == tried[:1]


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (set[int], "uniqueItems"),
        (pydantic.PastDate, "a date"),
        (pydantic.condate(gt=datetime.date(2020, 1, 1)), "'gt'"),
        (dict[pydantic.PositiveInt, int], "exclusiveMinimum"),
        (pydantic.Json, "contentSchema"),
        (complex, "complex"),
    ],
)
def test_what_pydantic_might_not_load_is_refused_by_name(kind, name):
    with pytest.raises(ValueError, match=name):
        Constraint.json_schema(holding(kind))


def test_a_row_that_fails_the_last_check_never_says_stop():
    def not_one(value):
        assert value != 1
        return value

    holder = holding(Annotated[Literal[1, 2], pydantic.AfterValidator(not_one)])
    constraint = Constraint.json_schema(holder)
    for options in ({}, {"ignore_eos": True}):
        for value, reason in ((1, "invalid"), (2, "stop")):
            row = reply(constraint, text := f'{{"value": {value}}}', **options)
            assert (row.text, row.finish_reason) == (text, reason)
    assert reply(constraint, '{"value": 1}', generate_beams).text == '{"value": 2}'
    row = reply(constraint.after_thinking(5, end="|"), 'hm|{"value": 1}')
    assert row.finish_reason == "invalid"
    two_keys = Constraint.json_schema({"minProperties": 2})
    assert reply(two_keys, '{"a": 1, "a": 2}').finish_reason == "invalid"


@pytest.mark.parametrize(
    "wrapped",
    [
        inner := {"name": "share", "strict": True, "schema": SHARE},
        {"type": "json_schema", "json_schema": inner},
        {"response_format": {"type": "json_schema", **inner}},
        tool := {"name": "split", "description": "Splits.", "parameters": SHARE},
        {"type": "function", "function": tool},
        json.dumps({"name": "split", "input_schema": SHARE}),
    ],
)
def test_a_wrapper_gives_the_schema_inside(wrapped):
    assert writable(Constraint.json_schema(wrapped), ["0.1", "0", "{}"]) == ["0.1"]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"typ": "string"}, "'typ'.*did you mean 'type'"),
        ({"items": {"max_length": 3}}, "did you mean 'maxLength'"),
        ({"name": {"type": "string"}}, "'name' is not a keyword"),
        ({"name": "split", "description": "Splits."}, "'name' is not a keyword"),
        ({"type": "object", "schema": SHARE}, "'schema' is not a keyword"),
        ({"properties": {"a": "string"}}, r"malformed at \$.properties.a"),
        ({"$ref": "#/$defs/missing"}, "not a part of this schema"),
        ({"multipleOf": 123456789}, "multipleOf"),
        ({"anyOf": [False], "type": "object"}, "no value is valid"),
        ({"type": "object", "required": ["a"], "properties": {"a": {"$ref": "#"}}}, "no value"),
        (an_object(dict.fromkeys(map(str, range(300)), True), 0) | {"maxProperties": 200}, "big"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_slip_in_a_schema_is_refused_by_name(schema, message):
    with pytest.raises(ValueError, match=message):
        Constraint.json_schema(schema)


def test_a_schema_with_very_many_optional_properties():
    schema = an_object({f"p{i}": True for i in range(3000)}, 0)
    row = reply(Constraint.json_schema(schema), wanted := '{"p0": true, "p999": false}')
    assert (row.text, row.finish_reason) == (wanted, "stop")
