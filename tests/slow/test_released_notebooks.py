"""Readers keep their copies of the released chapters, so those must run on today's library."""

import os
import re
import subprocess
import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_output

from tests.chapters import ROOT, tags

RELEASES = ["8d0571b"]


def git(*arguments):
    result = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, f"this test needs the whole git history: {result.stderr}"
    return result.stdout


RELEASED = [
    f"{commit}:{path}"
    for commit in RELEASES
    for path in git("ls-tree", "--name-only", commit, "notebooks/").split()
    if path.endswith(".ipynb")
]


def with_answers(cells):
    """After each exercise, a cell in which the reader has typed in its solution."""
    for before, cell in zip([None, *cells], cells, strict=False):
        yield cell
        if "solution" in tags(cell):
            name = re.search(r"check\((\w+)\)\Z", before.source)[1]
            solution = re.search(r"(?s)Solution.*?```python\n(.*?)```", cell.source)[1]
            verdict = new_output("stream", text=f"✓ {name} is right.\n")
            yield new_code_cell(f"{solution}check({name})", outputs=[verdict], execution_count=1)


def test_the_released_chapters_are_found():
    assert len(RELEASED) >= 10


@pytest.mark.parametrize("released", RELEASED)
def test_a_saved_chapter_gives_its_stored_outputs_and_accepts_its_answers(released, tmp_path):
    notebook = nbformat.reads(git("show", released), as_version=4)
    notebook.cells = list(with_answers(notebook.cells))
    nbformat.write(notebook, tmp_path / "saved.ipynb")
    nbval = ["--nbval", "--nbval-current-env", "--nbval-sanitize-with", ROOT / "tests/nbval.cfg"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *nbval, "saved.ipynb"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        encoding="utf-8",
    )
    assert result.returncode == 0, result.stdout + result.stderr
