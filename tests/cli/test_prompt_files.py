"""Prompt files, as people save them."""

import io
import sys
import tracemalloc

import pytest

from tutorial_code.cli.prompt_files import PromptFile, open_prompts

TEXT = "My dog\nCafé 🦒\n阁角\n"
TEXT_PROMPTS = ["My dog", "Café 🦒", "阁角"]
JSONL = '{"prompt": "a\\nb"}\n{"messages": [{"role": "user", "content": "Café 🦒"}], "id": 7}\n'
JSONL_PROMPTS = ["a\nb", [{"role": "user", "content": "Café 🦒"}]]

WAYS_TO_SAVE = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "powershell": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n\n")).encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "files joined": lambda text: b"".join(
        line.encode("utf-8-sig") for line in text.splitlines(keepends=True)
    ),
}


def read(data, name="stdin", file_format="auto"):
    data = data.encode() if isinstance(data, str) else data
    return list(PromptFile(io.BytesIO(data), name, file_format))


def contents(*arguments):
    return [prompt.content for prompt in read(*arguments)]


@pytest.mark.parametrize("save", WAYS_TO_SAVE.values(), ids=WAYS_TO_SAVE)
def test_a_file_gives_the_same_prompts_however_it_was_saved(save):
    assert contents(save(TEXT)) == TEXT_PROMPTS
    assert contents(save(JSONL)) == JSONL_PROMPTS


def test_a_prompt_is_kept_exactly_since_every_space_changes_its_tokens():
    lines = [
        "  indented",
        "trailing ",
        "a\u2028b\x0cc\x85d",
        "back\\nslash",
        '"quoted"',
        "[INST] x",
    ]
    assert contents("\n".join(lines)) == lines


def test_a_prompt_knows_its_line_and_its_other_fields():
    first, second = read(JSONL.replace("\n{", "\n\n\n{"), "a.jsonl")
    assert (first.origin, first.other_fields) == ("a.jsonl, line 1", {})
    assert (second.origin, second.other_fields) == ("a.jsonl, line 4", {"id": 7})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "cut', "not JSON"),
        (b"plain words", "not JSON"),
        (b'["prompt"]', "an object"),
        (b'{"Prompt": "a"}', '"prompt" or "messages"'),
        (b'{"prompt": "a", "messages": []}', "either"),
        (b'{"prompt": "a", "prompt": "b"}', "twice"),
        (b'{"prompt": null}', "string, not null"),
        (b'{"prompt": "\\ud83e"}', "surrogate"),
        (b'{"prompt": "a", "score": NaN}', "NaN"),
        (b'{"messages": "Hi"}', "list"),
        (b'{"messages": []}', "one or more"),
        (b'{"messages": [{"role": "user"}]}', "message 1 needs"),
        (b'{"messages": [{"role": "user", "content": 7}]}', "message 1 needs"),
        (b'{"messages": [{"role": "User", "content": "Hi"}]}', "lower-case"),
        ('{"prompt": "Café"}'.encode("cp1252"), "save the file as UTF-8"),
        (b"\0\0\0", "save the file as UTF-8"),
    ],
)
def test_a_bad_line_is_named_on_opening(line, cause):
    data = b'{"prompt": "fine"}\r\n\r\n' + line + b'\r\n{"prompt": "fine"}'
    with pytest.raises(ValueError, match=rf"^a\.jsonl, line 3: .*{cause}"):
        PromptFile(io.BytesIO(data), "a.jsonl")


@pytest.mark.parametrize("bytes_lost", [1, 3])
def test_truncated_utf_16_is_refused(bytes_lost):
    with pytest.raises(ValueError, match=r"(?i)line 3.*utf-16"):
        read(TEXT.encode("utf-16")[:-bytes_lost])


@pytest.mark.parametrize("data", ["", "\n \n", "\ufeff"])
def test_a_file_without_prompts_is_refused(data):
    with pytest.raises(ValueError, match="stdin holds no prompts"):
        read(data)


@pytest.mark.parametrize("data", ['My prompts\n{"prompt": "a"}', '["a"] is a list', "{name} is"])
def test_what_may_be_json_is_taken_for_text_only_on_request(data):
    with pytest.raises(ValueError, match=r"line 1: .*--prompts-format text"):
        read(data)
    assert contents(data, "a.jsonl", "text") == data.split("\n")


def test_the_name_or_the_option_can_ask_for_json():
    for name, file_format in [("A.JSONL", "auto"), ("a.txt", "jsonl")]:
        with pytest.raises(ValueError, match="line 1: not JSON"):
            read(TEXT, name, file_format)


def test_stdin_can_be_read_more_than_once(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode("utf-16"))))
    with open_prompts("-") as prompts:
        assert len(prompts) == 3
        for _ in range(2):
            assert [prompt.content for prompt in prompts] == TEXT_PROMPTS


def test_a_large_file_is_never_held_in_memory(tmp_path):
    path = tmp_path / "large.txt"
    path.write_text(("word " * 200 + "\n") * 5000, encoding="utf-8")
    tracemalloc.start()
    try:
        with open_prompts(str(path)) as prompts:
            assert sum(1 for _ in prompts) == 5000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 5
