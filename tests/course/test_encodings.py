"""Text is read and written in a named encoding, since the default on Windows is not UTF-8."""

import ast

import pytest

from tests.chapters import NOTEBOOKS, ROOT, code_cells

PACKAGES = ("benchmarks", "book", "classroom", "tutorial_code")
# For each function, how many arguments come before `encoding`.
OPENERS = {"open": 3, "fdopen": 3, "read_text": 0, "write_text": 1, "TextIOWrapper": 1}
NOT_FILES = ("Image.open", "os.open", "tokenize.open", "webbrowser.open", "self._store.open")


def lacks_encoding(call):
    function, named = ast.unparse(call.func), {each.arg: each.value for each in call.keywords}
    if "encoding" in named or function in NOT_FILES:
        return False
    if function.startswith("subprocess."):
        return "text" in named
    modes = [getattr(node, "value", None) for node in (*call.args[:2], named.get("mode"))]
    is_binary = any(mode in ("rb", "wb", "ab", "xb", "r+b", "w+b", "a+b") for mode in modes)
    return not is_binary and len(call.args) <= OPENERS.get(function.rpartition(".")[2], -1)


def faults(source):
    calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    return [ast.unparse(call) for call in calls if lacks_encoding(call)]


@pytest.mark.parametrize(
    "call",
    ["open(p)", "p.open('w')", "p.read_text()", "p.write_text(t)", "subprocess.run(c, text=True)"],
)
def test_a_call_without_an_encoding_is_found(call):
    assert faults(call) == [call]


def test_no_program_or_chapter_relies_on_the_default_encoding():
    files = [ROOT / "run.py", *(file for name in PACKAGES for file in (ROOT / name).rglob("*.py"))]
    sources = [(file, file.read_bytes()) for file in files]
    sources += [(chapter, cell.source) for chapter in NOTEBOOKS for cell in code_cells(chapter)]
    assert [f"{file.name}: {call}" for file, source in sources for call in faults(source)] == []
