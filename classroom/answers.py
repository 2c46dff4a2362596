"""Find the exercises in a notebook, and the cells that answer them."""

import re

from nbformat import NotebookNode

from .notebook_files import tags


def defined_names(cell: NotebookNode) -> set[str]:
    """What a cell defines or assigns, found in its text, since a half-written one has no tree."""
    pattern = r"(?m)^(?:(?:def|class)[ \t]+(\w+)|(\w+)[ \t]*=(?!=))"
    found = re.findall(pattern, cell.source) if cell.cell_type == "code" else []
    return {defined or assigned for defined, assigned in found}


def stubs(chapter: NotebookNode) -> dict[str, NotebookNode]:
    """The exercise cells of one of the course's own notebooks, by the name of the answer."""
    return {
        name: cell
        for cell in chapter.cells
        if "exercise" in tags(cell)
        for name in sorted(defined_names(cell))
        if re.match(r"my_|My[A-Z]", name)
    }


def is_blank_stub(cell: NotebookNode) -> bool:
    return bool(
        re.fullmatch(r"def .*:\n +raise NotImplementedError\s+check\(\w+\)\s*", cell.source)
    )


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
                cell.source = re.sub(rf"(?<![\w.]){name}\b", f"my_{name}", cell.source)


def is_released_cell(cell: NotebookNode) -> bool:
    """The first release numbered its cells. One that a reader adds gets a random id."""
    return bool(re.fullmatch(r"cell-\d+", cell.id))
