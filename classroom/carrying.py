"""Carry what a reader wrote in an old copy of a chapter over to the newer chapter."""

from collections import defaultdict
from dataclasses import dataclass, field

from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell

from .answers import answer_names, is_blank_stub, is_released_cell, rename_released_answers, stubs
from .needs import add_what_is_missing
from .notebook_files import tags
from .origin import course_digests, digest, origin, written_cells

TAIL = (
    "## From your earlier copy\n\n"
    "These cells of yours have no place in the newer chapter. If one is an exercise that is no "
    "longer set, its check still works."
)


@dataclass
class Carried:
    """What became of the reader's work."""

    answers: list[str] = field(default_factory=list)
    other_cells: int = 0  # added or changed by the reader, and in their place
    at_the_end: int = 0
    left_behind: int | None = 0  # changed by both the reader and the course; None if not known


def carry_over(old: NotebookNode, new: NotebookNode) -> Carried:
    """Write the reader's work from `old` into `new`."""
    made_from, today = origin(old, new), course_digests(new)
    rename_released_answers(old)
    by_id, exercises = {cell.id: cell for cell in new.cells}, stubs(new)
    unchanged = {*today.values(), *(made_from or {}).values()}
    carried = Carried(left_behind=0 if made_from else None)
    # The reader's own cells go next to the course's cell that stood before them, or else after.
    before: dict[str, list[NotebookNode]] = defaultdict(list)
    after: dict[str, list[NotebookNode]] = defaultdict(list)
    last_place: str | None = None
    waiting: list[NotebookNode] = []
    tail: list[NotebookNode] = []
    theirs: list[NotebookNode] = []

    for cell in written_cells(old):
        name = next((name for name in exercises if name in answer_names(cell)), None)
        place = by_id.get(exercises[name].id if name else cell.id)
        is_courses = cell.id in (made_from or today) or is_released_cell(cell)
        if digest(cell) in unchanged or is_blank_stub(cell):
            pass
        elif name and name not in carried.answers:
            carried.answers.append(name)
            theirs.append(_overwrite(exercises[name], _with_check(cell)))
        elif name or not is_courses:
            theirs.append(_copy(cell))
            (after[last_place] if last_place else waiting).append(theirs[-1])
            continue
        elif place and made_from and made_from.get(cell.id) == today.get(cell.id):
            carried.other_cells += 1
            theirs.append(_overwrite(place, cell.source))
        elif "exercise" in tags(cell):
            theirs.append(new_code_cell(_with_check(cell)))
            waiting, place = [*waiting, theirs[-1]], None
        elif carried.left_behind is not None:
            carried.left_behind += 1
        last_place = place.id if place else None
        (before[last_place] if last_place else tail).extend(waiting)
        waiting = []
    tail += waiting

    carried.other_cells += sum(map(len, [*before.values(), *after.values()]))
    carried.at_the_end = len(tail)
    new.cells = [each for cell in new.cells for each in (*before[cell.id], cell, *after[cell.id])]
    new.cells += [new_markdown_cell(TAIL), *tail] if tail else []
    add_what_is_missing(old, new, {cell.id for cell in theirs})
    return carried


def _with_check(cell: NotebookNode) -> str:
    """An answer that was pasted over its stub has lost the line that checks it."""
    checks = [] if "check(" in cell.source else [f"check({name})" for name in answer_names(cell)]
    return "\n\n\n".join([cell.source.rstrip(), *checks])


def _overwrite(cell: NotebookNode, source: str) -> NotebookNode:
    cell.source = source
    if cell.cell_type == "code":
        cell.outputs, cell.execution_count = [], None
    return cell


def _copy(cell: NotebookNode) -> NotebookNode:
    """With a new id, which cannot be one of the newer chapter's."""
    if cell.cell_type == "code":
        return new_code_cell(cell.source)
    return NotebookNode(cell, id=new_markdown_cell().id)
