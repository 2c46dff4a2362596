"""How the notebooks of earlier releases differ from today's, for carrying and for marking."""

import re

from nbformat import NotebookNode

from .answers import rename
from .notebook_files import tags

# What released chapters imported, and its name today. An entry is a module, or a name in one.
MOVED = {
    "tutorial_code.invariance": "tutorial_code.tools.invariance",
    "tutorial_code.models.adapter": "tutorial_code.hf.adapter",
    "tutorial_code.teaching": "classroom.toolkit",
    "tutorial_code.teaching.exercises": "classroom.exercises",
    "tutorial_code.teaching.project": "classroom.project",
    "tutorial_code.teaching.sealed": "classroom.sealed",
}
# A cell is searched as text, since it may hold a magic or a syntax error.
FROM_IMPORT = re.compile(r"(?m)^([ \t]*)from +([\w.]+) +import +(\((?:#.*\n|[^)#])*\)|[\w ,]*\w)")


def mend_imports(notebook: NotebookNode) -> bool:
    """Give whatever has moved its name of today, in every code cell. Says whether any changed."""
    before = [cell.source for cell in notebook.cells]
    longest_first = "|".join(map(re.escape, sorted(MOVED, key=len, reverse=True)))
    for cell in notebook.cells:
        if cell.cell_type == "code":
            code = FROM_IMPORT.sub(_with_moved_names, cell.source)
            cell.source = re.sub(rf"(?<![\w.])({longest_first})\b", lambda m: MOVED[m[0]], code)
    return before != [cell.source for cell in notebook.cells]


def _with_moved_names(statement: re.Match[str]) -> str:
    """A name that has left its module needs an import of its own, under the name that it had."""
    indent, module, names = statement.groups()
    aliases = re.findall(r"(\w+)(?:\s+as\s+(\w+))?", re.sub("#.*", "", names))
    if not any(f"{module}.{name}" in MOVED for name, _ in aliases):
        return statement[0]
    lines = []
    for name, alias in aliases:
        home, _, today = MOVED.get(f"{module}.{name}", f"{module}.{name}").rpartition(".")
        as_before = "" if (alias or name) == today else f" as {alias or name}"
        lines.append(f"{indent}from {home} import {today}{as_before}")
    return "\n".join(lines)


def rename_released_answers(notebook: NotebookNode) -> None:
    """The first release called an answer x, where today it is my_x. Other notebooks stay as is."""
    names = [
        name
        for cell in notebook.cells
        if cell.cell_type == "markdown" and "solution" in tags(cell)
        for name in re.findall(r"(?m)^def (\w+)", cell.source)
    ]
    for cell in notebook.cells:
        if cell.cell_type == "code" and ("exercise" in tags(cell) or not is_released_cell(cell)):
            for name in names:
                cell.source = rename(cell.source, name, f"my_{name}")


def is_released_cell(cell: NotebookNode) -> bool:
    """The first release numbered its cells. One that a reader adds gets a random id."""
    return bool(re.fullmatch(r"cell-\d+", cell.id))
