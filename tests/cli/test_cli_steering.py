"""The flags for beams, constraints and the window."""

import json
from pathlib import Path

import pytest
import test_cli_long_jobs
from test_cli import assert_refused, lines, records
from test_cli_long_jobs import OUT, PROMPTS

from tutorial_code import generate, generate_beams, load
from tutorial_code.cli.arguments import flags_that_shape_rows, parse_arguments

babbler, cli, counter = (getattr(test_cli_long_jobs, n) for n in ("babbler", "cli", "counter"))


def test_beams_are_the_librarys(cli, babbler):
    flags = ["--num-beams", 3, "--n", 2, "--length-penalty", 0.5, "--max-new-tokens", 5]
    stdin = lines({"prompt": "a", "score": "mine"}, {"prompt": "bc"})
    result = cli("--prompts-file", "-", "--output", "-", *flags, stdin=stdin, model=babbler)
    options = {"num_beams": 3, "n": 2, "length_penalty": 0.5, "max_new_tokens": 5}
    expected = generate_beams(load(babbler)[0], [[97], [98, 99]], **options)
    rows = records(result.out)
    assert [row["token_ids"] for row in rows] == [beam.token_ids for beam in expected]
    assert [row["score"] for row in rows] == pytest.approx([b.score for b in expected], abs=1e-4)
    assert "alike" not in result.err


def test_more_rows_than_beams_can_find(cli):
    result = cli("--prompt", "a", "--num-beams", 3, "--n", 3, "--choice", "p", "--choice", "q")
    assert_refused(result, "prompt 1: --n is 3, but beams found 2")


def test_a_job_with_beams_resumes(cli):
    Path("in").write_bytes(lines(*({"prompt": text} for text in PROMPTS)))
    flags = ["--prompts-file", "in", "--output", OUT, "--num-beams", 2, "--n", 2]
    flags += ["--max-new-tokens", 3]
    cli(*flags)
    whole = OUT.read_bytes().splitlines(keepends=True)
    OUT.write_bytes(b"".join(whole[:5]) + whole[5][:-9])
    assert cli(*flags, "--resume").code == 0
    for got, line in zip(records(OUT.read_text(encoding="utf-8")), whole, strict=True):
        assert got == json.loads(line) | {"score": pytest.approx(got["score"], abs=1e-4)}


@pytest.mark.parametrize("source", [["--prompt", "a"], ["--prompts-file", "-"], ["--interactive"]])
def test_each_kind_of_constraint(cli, source):
    Path("grammar").write_text('start: "é" "k"', encoding="utf-16")
    Path("schema").write_text('\ufeff{\r\n"const": {"a": [1, 2]}}', encoding="utf-8")
    for flags, expected in [
        (["--choice", "no", "--choice", "no"], "no"),
        (["--regex", "k{3}"], "kkk"),
        (["--grammar", "grammar"], "ék"),
        (["--json-schema", "schema"], '{"a": [1, 2]}'),
        (["--json-schema", "schema", "--json-whitespace", "compact"], '{"a":[1,2]}'),
    ]:
        assert cli(*source, *flags, stdin=b"a\n").out == f"{expected}\n"


def test_resuming_goes_by_a_schemas_text_and_not_by_its_name(cli):
    def flags(name, text):
        Path(name).write_text(text)
        return flags_that_shape_rows(parse_arguments(["--prompt", "a", "--json-schema", name]))

    assert flags("a", '{"const": 1}') == flags("b", '{"const": 1}') != flags("b", '{"const": 2}')


@pytest.mark.parametrize("source", [["--prompt", "a" * 200], ["--prompts-file", "-"]])
def test_a_window_takes_a_prompt_longer_than_the_context(cli, source):
    assert cli(*source, "--window", 8, "--max-new-tokens", 3, stdin=b"a" * 200).out == "bcd\n"


def test_the_window_and_sinks_are_the_librarys(cli, babbler):
    flags = ["--prompt", "abcdefg", "--window", 2, "--max-new-tokens", 9, "--output", "-"]
    rows = [records(cli(*flags, "--sinks", n, model=babbler).out)[0]["token_ids"] for n in (0, 3)]
    options = {"window": 2, "sinks": [0, 3], "max_new_tokens": 9}
    expected = generate(load(babbler)[0], [list(b"abcdefg")] * 2, **options)
    assert rows == [row.token_ids for row in expected] and rows[0] != rows[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-beams 2 --temperature 0", "--num-beams cannot take --temperature"),
        ("--num-beams 2 --window 4", "--num-beams cannot take --window"),
        ("--num-beams 2 --n 3", "--n 3 is more than --num-beams 2"),
        ("--length-penalty 0", "--length-penalty needs --num-beams"),
        ("--sinks 0", "--sinks needs --window"),
        ("--json-whitespace compact", "--json-whitespace needs --json-schema"),
        ("--regex a --choice b", "--regex cannot take --choice"),
        ("--choice b --stop c", "--choice cannot take --stop"),
        ("--json-schema missing", "needs a file, but 'missing'"),
        ("--json-schema cp1252", "'cp1252' is not UTF-8"),
    ],
)
def test_wrong_flags(cli, flags, message):
    Path("cp1252").write_text('{"const": "é"}', encoding="cp1252")
    result = cli("--prompt", "a", *flags.split())
    assert result.code == 2 and message in result.err


def test_a_bad_pattern_is_refused_before_the_model_is_looked_for(cli):
    assert_refused(cli("--prompt", "a", "--regex", "(", model="./nowhere"), "missing )")


@pytest.mark.parametrize("source", [["--prompt", "w"], ["--interactive"]])
def test_text_that_fails_its_constraint_is_not_passed_off_as_a_match(cli, source):
    def complains(pattern):
        return "does not match" in cli(*source, "--regex", pattern, stdin=b"hi\n").err

    assert complains("[vx]z[vx]|~") and not complains("[vx]y[vx]|~")  # "z" is the stop id
