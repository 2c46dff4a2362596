"""A reader with answers in the released notebooks/ follows the steps in docs/your-work.md."""

import re
import subprocess
import sys

import nbformat
import pytest

from classroom.marking import mark
from tests.chapters import ROOT, tags
from tests.course.clones import commit_course, editing, git, sources
from tests.course.test_exercises import namespace_after

RELEASE = "8d0571b"
PAGE = (ROOT / "docs/your-work.md").read_text(encoding="utf-8")
PLAIN, AFTER_STASH = re.findall(r"(?s)```sh\n(.*?)```", PAGE)[-2:]


def answer_everything(path):
    """Paste each solution over its stub, as the released chapters suggest. Returns their names."""
    names = []
    with editing(path) as notebook:
        for stub, cell in zip(notebook.cells, notebook.cells[1:], strict=False):
            if "solution" in tags(cell):
                names.append(re.search(r"check\((\w+)\)\Z", stub.source)[1])
                stub.source = re.search(r"(?s)Solution.*?```python\n(.*?)```", cell.source)[1]
    return names


@pytest.mark.parametrize("stashed", [False, True])
def test_every_released_answer_arrives_and_is_still_right(tmp_path, capsys, stashed):
    upstream, clone = tmp_path / "upstream", tmp_path / "clone"
    git(tmp_path, "clone", "--quiet", ROOT, upstream)
    git(upstream, "checkout", "--quiet", "-B", "course", RELEASE)
    git(tmp_path, "clone", "--quiet", upstream, clone)
    answered = {path.name: answer_everything(path) for path in clone.glob("notebooks/*.ipynb")}
    before = {name: (clone / "notebooks" / name).read_bytes() for name in answered}
    commit_course(upstream)
    assert git(clone, "pull", check=False).returncode
    if stashed:
        git(clone, "stash")
        git(clone, "pull")
        assert "CONFLICT" in git(clone, "stash", "pop", check=False).stdout

    # run.py would set up a second .venv here. This is the command that it then starts.
    steps = (AFTER_STASH if stashed else PLAIN).replace("python3 run.py", '"$0" -m classroom')
    subprocess.run(["bash", "-ec", steps, sys.executable], cwd=clone, check=True)

    assert git(clone, "status", "--porcelain").stdout == ""
    assert sum(map(len, answered.values())) == 30
    for name, answers in answered.items():
        copy = clone / "my_notebooks" / name
        assert (clone / "my_notebooks/as_they_were" / name).read_bytes() == before[name]
        [old] = (clone / "my_notebooks/old").glob(f"{copy.stem}.*")
        assert old.read_bytes() == before[name]
        nbformat.validate(nbformat.read(copy, 4))
        namespace = namespace_after(copy, len(sources(copy)) - 1)
        for answer in answers:
            [source] = [each for each in sources(copy) if each.endswith(f"check(my_{answer})")]
            capsys.readouterr()
            exec(source, namespace)
            assert capsys.readouterr().out == f"✓ my_{answer} is right.\n"


def test_a_released_chapter_can_be_handed_in_as_it_is(tmp_path):
    path = tmp_path / "saved.ipynb"
    path.write_text(git(ROOT, "show", f"{RELEASE}:notebooks/00_the_loop.ipynb").stdout, "utf-8")
    assert {verdict.status for verdict in mark(path, 60).verdicts.values()} == {"untouched"}
    answer_everything(path)
    statuses = [verdict.status for verdict in mark(path, 60).verdicts.values()]
    assert statuses == ["right", "untouched", "right", "right"]  # my_greedy was not yet set
