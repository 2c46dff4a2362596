"""Find the exercises in a notebook, and the cells that answer them."""

import re
import symtable
import warnings
from contextlib import suppress

from nbformat import NotebookNode

from .notebook_files import tags


def defined_names(cell: NotebookNode) -> set[str]:
    """What a cell defines, assigns or imports. A half-written one is searched as text."""
    if cell.cell_type != "code":
        return set()
    without_magics = re.sub(r"(?m)^([ \t]*)[%!](?![ =]).*", r"\1pass", cell.source)
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        symbols = symtable.symtable(without_magics, "a cell", "exec").get_symbols()
        return {each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}
    pattern = r"(?m)^[ \t]*(?:def|class)[ \t]+(\w+)|^(\w+)[ \t]*=(?!=)"
    return {defined or assigned for defined, assigned in re.findall(pattern, cell.source)}


def answer_names(cell: NotebookNode) -> list[str]:
    return sorted(name for name in defined_names(cell) if re.match(r"my_|My[A-Z]", name))


def stubs(chapter: NotebookNode) -> dict[str, NotebookNode]:
    """The exercise cells of one of the course's own notebooks, by the name of the answer."""
    cells = [cell for cell in chapter.cells if "exercise" in tags(cell)]
    return {name: cell for cell in cells for name in answer_names(cell)}


def is_blank_stub(cell: NotebookNode) -> bool:
    """A stub as it was set, or the note that `update` leaves for an answer in another cell."""
    blank = r"def .*:\n +raise NotImplementedError|# Your answer is in the cell of \w+\."
    return bool(re.fullmatch(rf"({blank})\s+check\(\w+\)\s*", cell.source))


def rename(code: str, name: str, new_name: str) -> str:
    return re.sub(rf"(?<![\w.]){name}\b", new_name, code)
