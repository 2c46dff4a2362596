"""The archive holds the project, always in the same bytes, and nothing of a reader's."""

import io
import os
import subprocess
import zipfile

import pytest

from book import BookError
from book.archive import LISTING, _searched, archive
from tests.chapters import NOTEBOOKS, ROOT

PROJECT = [".ci/run", "book.toml", "notebooks/0.ipynb", "run.py", "tutorial_code/cache.py"]
READERS = ["mine.py", "my_notebooks/0.ipynb", ".venv/pyvenv.cfg", "site/index.html"]
STRAYS = ["notes.txt", "notebooks/Untitled.ipynb", "tutorial_code/__pycache__/cache.pyc"]
AMONG_THE_PROJECTS = ["tutorial_code/experiment.py", "docs/my notes.md"]


def write(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("#!/bin/sh" if name == ".ci/run" else name)


def git(root, *arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    subprocess.run(["git", *arguments], cwd=root, env=environment, check=True, capture_output=True)


def pack(root):
    return archive(root, [root / "notebooks/0.ipynb"])


def entries(content):
    inside = zipfile.ZipFile(io.BytesIO(content)).infolist()
    assert all(entry.filename.startswith("tutorial-code/") for entry in inside)
    return {entry.filename.removeprefix("tutorial-code/"): entry for entry in inside}


@pytest.fixture
def clone(tmp_path):
    write(tmp_path, PROJECT)
    git(tmp_path, "init")
    git(tmp_path, "add", ".")
    return tmp_path


def test_a_clones_archive_has_the_tracked_files_and_none_of_a_readers(clone):
    before = pack(clone)
    assert list(entries(before)) == [*PROJECT, LISTING]
    write(clone, READERS + STRAYS + AMONG_THE_PROJECTS)
    git(clone, "add", "--force", *READERS)
    os.utime(clone / "run.py", (10**9, 10**9))
    (clone / "run.py").chmod(0o700)
    assert pack(clone) == before


def test_a_tracked_link_is_left_out(clone):
    before = pack(clone)
    try:
        (clone / "link").symlink_to(clone / "run.py")
    except OSError:
        pytest.skip("Windows makes symbolic links only in Developer Mode")
    git(clone, "add", "link")
    assert pack(clone) == before


def test_an_unpacked_archive_gives_itself_again_even_inside_another_repository(clone):
    content = pack(clone)
    zipfile.ZipFile(io.BytesIO(content)).extractall(clone / "downloads")
    unpacked = clone / "downloads/tutorial-code"
    write(unpacked, READERS + STRAYS + AMONG_THE_PROJECTS)
    git(clone, "add", "--force", "downloads")
    assert pack(unpacked) == content
    git(unpacked, "init")
    assert pack(unpacked) == content


def test_a_plain_copy_of_the_files_is_packed_too(tmp_path):
    write(tmp_path, PROJECT + READERS + STRAYS)
    assert list(entries(pack(tmp_path))) == [*PROJECT, LISTING]


def test_the_search_of_a_plain_copy_would_find_all_of_the_project():
    chapters = [*NOTEBOOKS, *ROOT.glob("notebooks/*.md")]
    missed = set(entries(archive(ROOT, chapters))) - {LISTING, *_searched(ROOT, chapters)}
    assert not missed, "add these to FILES or FOLDERS in book/archive.py"


def test_a_script_stays_executable_and_a_changed_file_gets_another_time(clone):
    before = entries(pack(clone))
    assert [name for name, entry in before.items() if entry.external_attr >> 16 & 1] == [".ci/run"]
    (clone / "run.py").write_text("RUN.PY")
    after = entries(pack(clone))
    assert [name for name in before if before[name].date_time != after[name].date_time] == [
        "run.py"
    ]


def test_a_clone_that_git_cannot_read_is_refused(clone, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(BookError, match="git cannot list"):
        pack(clone)
