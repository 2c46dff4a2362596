"""Find, read and write notebooks."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_output

from . import COURSE, Refusal

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
NO_CONTROLS = (
    "This is a saved picture. To get its controls, select its cell, choose "
    "Run > Run All Above Selected Cell, and then run the cell."
)


def course_files(pattern: str = "*.ipynb") -> list[Path]:
    """The course's files, relative to its folder."""
    found = sorted(path.relative_to(COURSE) for path in COURSE.rglob(pattern))
    return [path for path in found if not any(part.startswith(".") for part in path.parts)]


def read(path: Path) -> NotebookNode:
    """The notebook at `path`, in which every cell has a type, an id, metadata and a source."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise Refusal(f"it cannot be read: {error.strerror}") from error
    try:
        with warnings.catch_warnings(action="ignore"):  # nbformat mends missing and repeated ids
            notebook = nbformat.convert(nbformat.reader.reads(json.dumps(json.loads(data))), 4)
            notebook.nbformat_minor = max(notebook.nbformat_minor, 5)
            notebook = nbformat.validator.normalize(notebook)[1]
        for cell in notebook.cells:
            cell.source = cell.source.replace("\r\n", "\n")
            cell.id, cell.cell_type = str(cell.id), str(cell.cell_type)
            tags(cell)  # raises if they are no list of names
    except json.JSONDecodeError as error:
        cause = "git's conflict markers" if b"\n<<<<<<< " in data else "broken JSON"
        raise Refusal(f"it is not a notebook: it has {cause} at line {error.lineno}") from error
    except Exception as error:  # nbformat raises whatever the odd shape happens to cause
        raise Refusal(f"it is not a notebook ({type(error).__name__})") from error
    return notebook


@contextmanager
def whole_or_not_at_all(path: Path) -> Iterator[Path]:
    """A file to write, which becomes `path` unless an error or Ctrl-C cuts it short."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.unfinished")
    try:
        yield unfinished
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write(notebook: NotebookNode, path: Path) -> None:
    with whole_or_not_at_all(path) as unfinished:
        # Half of an emoji has no UTF-8, but JSON can hold it as an escape.
        unfinished.write_bytes(f"{nbformat.writes(notebook)}\n".encode(errors="backslashreplace"))


def tags(cell: NotebookNode) -> set[str]:
    return set(cell.metadata.get("tags", []))


def chapter_for_reader(name: Path) -> NotebookNode:
    """One of the course's notebooks, without the pictures that only the book uses."""
    try:
        notebook = read(COURSE / name)
    except Refusal as error:
        raise Refusal(
            f"notebooks/{name.as_posix()} is damaged, as {error}. "
            'See "Answers in notebooks/" in docs/your-work.md'
        ) from error
    keep_pictures(notebook)
    let_exercises_fail(notebook)
    return notebook


def let_exercises_fail(notebook: NotebookNode) -> None:
    """With this tag of Jupyter's, an error in an exercise's cell does not end "Run All"."""
    for cell in notebook["cells"]:
        its_tags = cell.get("metadata", {}).get("tags", [])
        if "exercise" in its_tags and "raises-exception" not in its_tags:
            its_tags.append("raises-exception")


def keep_pictures(notebook: NotebookNode) -> None:
    """Leave each widget as its picture, with a note on how to get the controls.

    A widget dies with its kernel, and JupyterLab shows a dead one as an error and not a picture.
    """
    for cell in notebook["cells"]:
        outputs = []
        for output in cell.get("outputs", []):
            outputs.append(output)
            if "image/png" in output.get("data", {}):
                live = output["data"].pop(WIDGET_VIEW, None)
                if output.get("metadata", {}).pop("explore", None) or live:
                    outputs.append(new_output("display_data", {"text/markdown": NO_CONTROLS}))
        if outputs:
            cell["outputs"] = outputs
