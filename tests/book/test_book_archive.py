"""The archive holds the project, always in the same bytes, and nothing of a reader's."""

import io
import os
import zipfile

import pytest

from book import BookError
from book.archive import archive
from tests.book.sample_book import git, track

PROJECT = [".ci/run", "book.toml", "notebooks/0.ipynb", "run.py", "tutorial_code/cache.py"]
READERS = ["mine.py", "my_notebooks/0.ipynb", ".venv/pyvenv.cfg", "site/index.html"]
STRAYS = ["notes.txt", "notebooks/Untitled.ipynb", "tutorial_code/__pycache__/cache.pyc"]
AMONG_THE_PROJECTS = ["tutorial_code/experiment.py", "docs/my notes.md"]


def write(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("#!/bin/sh" if name == ".ci/run" else name)


def entries(content):
    inside = zipfile.ZipFile(io.BytesIO(content)).infolist()
    assert all(entry.filename.startswith("tutorial-code/") for entry in inside)
    return {entry.filename.removeprefix("tutorial-code/"): entry for entry in inside}


@pytest.fixture
def clone(tmp_path):
    write(tmp_path, PROJECT)
    track(tmp_path)
    return tmp_path


def test_a_clones_archive_has_the_tracked_files_and_none_of_a_readers(clone):
    before = archive(clone)
    assert list(entries(before)) == PROJECT
    write(clone, READERS + STRAYS + AMONG_THE_PROJECTS)
    git(clone, "add", "--force", *READERS)
    os.utime(clone / "run.py", (10**9, 10**9))
    (clone / "run.py").chmod(0o700)
    assert archive(clone) == before


def test_a_tracked_link_is_left_out(clone):
    before = archive(clone)
    try:
        (clone / "link").symlink_to(clone / "run.py")
    except OSError:
        pytest.skip("Windows makes symbolic links only in Developer Mode")
    git(clone, "add", "link")
    assert archive(clone) == before


def test_an_unpacked_archive_gives_itself_again_once_its_own_git_tracks_it(clone):
    content = archive(clone)
    zipfile.ZipFile(io.BytesIO(content)).extractall(clone / "downloads")
    unpacked = clone / "downloads/tutorial-code"
    git(clone, "add", "downloads")
    for step in (["init"], ["add", "."]):
        with pytest.raises(BookError, match="git does not track this project"):
            archive(unpacked)
        git(unpacked, *step)
    assert archive(unpacked) == content


def test_a_script_stays_executable_and_a_changed_file_gets_another_time(clone):
    before = entries(archive(clone))
    assert [name for name, entry in before.items() if entry.external_attr >> 16 & 1] == [".ci/run"]
    (clone / "run.py").write_text("RUN.PY")
    after = entries(archive(clone))
    assert [name for name in before if before[name].date_time != after[name].date_time] == [
        "run.py"
    ]


def test_a_clone_that_git_cannot_read_is_refused(clone, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(BookError, match="git cannot list"):
        archive(clone)
