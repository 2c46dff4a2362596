"""Tables and JSON arrays of prompts, how a file's format is told, and the limits on size."""

import csv
import io
import json
import tracemalloc

import pytest
from test_prompt_files import WAYS_TO_SAVE, contents, read

from tutorial_code.cli.prompt_files import LONGEST_ARRAY, open_prompts
from tutorial_code.cli.records import DEEPEST_RECORD, LONGEST_RECORD

pytestmark = pytest.mark.filterwarnings("error")  # a note must be expected

PROMPTS = ['Say "hi", then; go\t|', "Roses,\n\nviolets ", " Café 🦒"]
ROWS = [["id", "prompt"], *([f"0{n}", prompt] for n, prompt in enumerate(PROMPTS))]
EXPECTED = [(prompt, {"id": f"0{n}"}) for n, prompt in enumerate(PROMPTS)]


def table(rows=ROWS, separator=",", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def with_fields(*arguments):
    return [(prompt.content, prompt.other_fields) for prompt in read(*arguments)]


# Tables


@pytest.mark.parametrize("name", ["a.csv", "A.TSV", "a.txt", "stdin"])
@pytest.mark.parametrize("separator", ",;\t|")
def test_a_table_gives_the_same_prompts_whatever_its_separator_and_shape(name, separator):
    shapes = [
        table(ROWS, separator),
        table(ROWS, separator, quoting=csv.QUOTE_ALL),
        table([row[::-1] for row in ROWS], separator),
        table([["id", "PROMPT"], *ROWS[1:]], separator),
        table([[*row, "", ""] for row in ROWS], separator),
        table([["", *row] for row in ROWS], separator),
        table([[], ["", ""], *ROWS[:2], ["", " "], [], *ROWS[2:], ["", ""]], separator),
        f"sep={separator}\n" + table(ROWS, separator),
    ]
    for text in shapes:
        assert with_fields(text, name) == EXPECTED, text


@pytest.mark.parametrize("way", sorted(WAYS_TO_SAVE.keys() - {"blank lines"}))
def test_tables_and_arrays_may_be_saved_in_any_way(way):
    assert with_fields(WAYS_TO_SAVE[way](table())) == EXPECTED
    assert contents(WAYS_TO_SAVE[way](json.dumps(PROMPTS, indent=2))) == PROMPTS


@pytest.mark.parametrize("title", ["My prompts\n\n", '"Export, March",\n,\n'])
def test_a_title_above_several_columns_is_skipped_if_the_file_is_known_to_be_a_table(title):
    for name, file_format in [("a.csv", "auto"), ("stdin", "csv")]:
        with pytest.warns(UserWarning, match="the header is on line 3"):
            assert with_fields(title + table(), name, file_format) == EXPECTED
    with pytest.raises(ValueError, match=r"line 3: this may be a prompt or a table's header"):
        read(title + table(), "stdin")


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("quick\nlate\nPrompt\nslow\n", "line 1: .*row of data or a title.* on line 3"),
        ("quick,\nlate,\nPrompt,\nslow,\n", "line 1: .*row of data or a title"),
        ("1,quick,\n2,Prompt,x\n3,slow,y\n", "line 1: .*row of data or a title"),
        ("prompts\na\nb\n", 'no "prompt" column'),
        ("question\na\nb\n", 'no "prompt" column'),
        ("one\ntwo\n", 'no "prompt" column.*--prompts-format text'),
        ("prompt\na\nprompt\nb\n", "line 3: the header appears again"),
        ("kind,text\nprompt,a\nreply,b\n", 'line 1: no "prompt" column'),
        (",prompt,column 1\nx,a,y\n", '2 columns are called "column 1"'),
    ],
)
def test_no_row_is_taken_for_a_title_and_no_header_for_a_prompt(text, cause, name):
    with pytest.raises(ValueError, match=cause):
        read(text, name)


@pytest.mark.parametrize("name", ["a.tsv", "a.csv", "stdin"])
@pytest.mark.parametrize(
    "text",
    [
        'id\tprompt\n2\t"He said\n3\tit is 5"\n',
        'id|prompt\n2|"He said\n3|it is 5"\n',
        'prompt\tid\n"He said\t2\nthen\t3\nit is 5"\t4\n',
        'id\tprompt\tnote\n2\ta\t"big\n3\tb\t5"\n',
        'id\tprompt\n2\t"To be, or not to be"\n',
    ],
)
def test_a_quote_between_tabs_that_may_be_text_is_named(text, name):
    with pytest.raises(ValueError, match=r"line 2: a quote here .*--prompts-format csv"):
        read(text, name)
    assert len(read(text, name, "csv")) == 1


def test_quotes_between_tabs_that_have_one_meaning():
    text = 'id\tprompt\n1\tit is 5"\n2\t"""Hi"\n3\t"two\nlines"\n4\ta "b" c\n'
    assert contents(text, "a.tsv") == ['it is 5"', '"Hi', "two\nlines", 'a "b" c']
    with pytest.raises(ValueError, match="line 2: a quote here"):
        read('prompt\n"He said\nit is 5"\n', "a.tsv")


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        ('Prompt\n"a, b"\nprompt\n', "a.csv", [("a, b", {}), ("prompt", {})]),
        ("prompt\na, b\n", "a.tsv", [("a, b", {})]),
        ("prompt\t\t\na\t\t\n", "a.csv", [("a", {})]),
        (",prompt\n0,a\n", "a.csv", [("a", {"column 1": "0"})]),  # pandas' index
        ('id, prompt\n1, "a, b"\n', "a.csv", [("a, b", {"id": "1"})]),
        ("sep=:\nid:prompt\n1:a,b\n", "a.csv", [("a,b", {"id": "1"})]),
        ('"two\nlines";prompt\n1;a\n', "a.csv", [("a", {"two\nlines": "1"})]),
        ("id,prompt\nsep=1,a\n", "a.csv", [("a", {"id": "sep=1"})]),
    ],
)
def test_other_headers(text, name, expected):
    assert with_fields(text, name) == expected


def test_a_row_knows_the_line_on_which_it_starts():
    assert [p.origin for p in read(table(), "a.csv")] == [f"a.csv, line {n}" for n in (2, 3, 6)]


@pytest.mark.parametrize("name", ["a.csv", "stdin"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('id,prompt\n1,a\n2,"open\n3,c\n', "line 3: a quote is not closed"),
        ('id,prompt\n1,"open\n2,"b"\n', "line 2: a quote is not closed"),
        ('id\tprompt\n1\t"Hi," she said\n', "line 2: a quote is not closed"),
        ("id,prompt\n1,Hello, world\n", "line 2: 3 cells, but the header has 2"),
        ("id,prompt\n1,Roses are red,\n", "line 2: 3 cells"),
        ("id,prompt,\n1,Hello, world\n", "line 2: 3 cells"),
        ("prompt,id\na,1\nbroken\nline,2\n", "line 3: 1 cells"),
        ("prompt,Prompt\na,b\n", 'line 1: 2 columns are called "prompt"'),
        ("id,prompt,id\n1,a,2\n", 'line 1: 2 columns are called "id"'),
        ("id,prompt\n1,a\n2,\n", 'line 3: the "prompt" cell is empty'),
        ("id,prompt\n1,a\nid,prompt\n2,b\n", "line 3: the header appears again"),
        ("id,prompt\n,\n", "holds no prompts"),
        ("id,prompt\n1,Café\n".encode("cp1252"), "line 2: .*save the file as UTF-8"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(text, cause, name):
    with pytest.raises(ValueError, match=f"^{name},? {cause}"):
        read(text, name)


def test_a_table_needs_its_column():
    with pytest.raises(ValueError, match=r'a\.csv: no "prompt" column.*--prompts-format text'):
        read("id,question\n1,a\n", "a.csv")


# What stays text


@pytest.mark.parametrize("name", ["a.txt", "stdin"])
@pytest.mark.parametrize(
    "text",
    [
        *("Hello, world\nBye, now", 'a;b\t"c\nd;e\tf', "[1] is a note\n[]", "sep=;\nWrite"),
        *("quick\nlate\nPrompt\nslow", "Be quick, prompt, and polite\nOh, go", "Prompts are\nb"),
    ],
)
def test_text_with_separators_stays_text(text, name):
    assert contents(text, name) == text.split("\n")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ('prompt\n"Hi"\nb, c', "a.txt"),
        ("prompt\nb", "stdin"),
        ("Be quick, prompt, and polite\nOne, two, three", "stdin"),
        ("prompt,please\nGo on", "stdin"),
        ("Sort these\nlate,prompt\nslow,fast", "a.txt"),
        ("\nPrompts\na", "stdin"),
        ('```json\n[\n"a"\n]\n```', "stdin"),
        ('My prompts\n["a"]', "stdin"),
    ],
)
def test_what_might_be_something_else_is_text_only_on_request(text, name):
    with pytest.raises(ValueError, match=r"line \d: this may be a prompt or .*-format text"):
        read(text, name)
    assert contents(text, name, "text") == text.strip().split("\n")


def test_the_option_settles_the_format():
    assert contents("prompt\na, b", "stdin", "tsv") == ["a, b"]
    assert contents('prompt\n"a, b"', "a.txt", "csv") == ["a, b"]
    assert contents("id,prompt\n1,a", "a.csv", "text") == ["id,prompt", "1,a"]
    assert contents('["a"]', "a.csv", "json") == ["a"]
    with pytest.raises(ValueError, match="not a JSON array"):
        read('{"prompt": "a"}', "a.json", "json")


@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_json_lines_are_read_under_any_name(name):
    assert contents('{"tags": ["a","prompt","b"], "prompt": "c"}\n' * 2, name) == ["c", "c"]


# Arrays


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "stdin"])
@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_holds_strings_or_records(name, indent):
    messages = [{"role": "user", "content": "c"}]
    text = json.dumps(["a", "", {"prompt": "b", "id": [1]}, {"messages": messages}], indent=indent)
    assert with_fields(text, name) == [("a", {}), ("", {}), ("b", {"id": [1]}), (messages, {})]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[\n"a",\n\n7\n]', "item 2: a record must be an object"),
        ('["a", {"prompt": "b", "prompt": "c"}]', "item 2: .*twice"),
        ('["a", {"prompt": "b", "x": [{"y": 1, "y": 2}]}]', "item 2: .*twice"),
        ('["\\ud83e"]', "item 1: .*surrogate"),
        ('["a",\n,"b"]', "line 2: not JSON"),
        ('["a",\n"cut', "line 2: not JSON"),
        ('["a" "b"]', "line 1: not JSON"),
        ('["a"', "line 1: not JSON"),
        ('["a"]\n["b"]', "line 2: not JSON"),
        ("[]\n", "holds no prompts"),
    ],
)
def test_a_bad_array_is_refused_at_its_place(text, cause):
    with pytest.raises(ValueError, match=f"^stdin,? {cause}"):
        read(text)


# Tool calls


@pytest.mark.parametrize("content", [{"content": None}, {}])
def test_a_message_that_calls_a_tool_needs_no_content(content):
    messages = [{"role": "assistant", "tool_calls": [{"function": {"name": "f"}}], **content}]
    assert contents(json.dumps({"messages": messages})) == [messages]
    messages[0]["tool_calls"] = None
    with pytest.raises(ValueError, match="line 1: message 1 needs"):
        read(json.dumps({"messages": messages}))


@pytest.mark.parametrize("role", ["user", "developer", "ipython", "Narrator"])
def test_text_parts_and_any_role_are_left_to_the_template(role):
    messages = [{"role": role, "content": [{"type": "text", "text": "Why?"}]}]
    assert contents(json.dumps({"messages": messages})) == [messages]


def test_tools_must_be_objects():
    with pytest.raises(ValueError, match='line 1: "tools" must be a list'):
        read('{"messages": [{"role": "user", "content": "a"}], "tools": "[]"}')


# Limits


@pytest.mark.parametrize("form", ['{"prompt": "a"}\n%s', '["a",\n%s]'])
def test_the_limit_on_depth(form):
    def nested(depth):
        return form % ('{"prompt": "b", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}")

    assert contents(nested(DEEPEST_RECORD)) == ["a", "b"]
    for depth in (DEEPEST_RECORD + 1, 2000, 200_000):
        with pytest.raises(ValueError, match=r"^stdin(, line 2|, item 2)?: .*limit of 100 levels"):
            read(nested(depth))


@pytest.mark.parametrize(
    ("name", "form", "unit"),
    [
        ("a.txt", "a\n%s\n", "word "),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "%s"}\n', "word "),
        ("a.csv", 'prompt\n"%s"\n', "word " * 199 + "line\n"),
    ],
    ids=["text", "jsonl", "csv"],
)
def test_the_limit_on_length(name, form, unit):
    long = unit * (LONGEST_RECORD // len(unit))
    assert len(contents(form % long[20:], name)[-1]) == LONGEST_RECORD - 20
    with pytest.raises(ValueError, match=r"line 2.*limit of 10,000,000 characters"):
        read(form % (long + "x"), name)


def test_an_array_on_one_line_has_a_limit_of_its_own():
    item = "x" * (LONGEST_ARRAY // 10)
    assert len(read(json.dumps([item] * 3))) == 3
    with pytest.raises(ValueError, match=r"line 1: .*limit of 50,000,000 characters"):
        read(json.dumps([item] * 10))


def test_a_line_over_the_limit_is_not_read_to_its_end(tmp_path):
    (path := tmp_path / "long.txt").write_bytes(b"x" * 6 * LONGEST_RECORD)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="line 1: longer than"), open_prompts(str(path)):
            pass
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * LONGEST_RECORD
