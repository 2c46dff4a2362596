"""Mark one submission. Its code runs in another process, which is ended if it gets out of hand."""

import multiprocessing
import re
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
from nbformat import NotebookNode

from tutorial_code.teaching.exercises.checking import Verdict
from tutorial_code.teaching.project import STAGES, judge
from tutorial_code.teaching.project.judging import problem_with

from . import COURSE, Refusal, marker
from .answers import defined_names, is_blank_stub, rename_released_answers, stubs
from .marker import Step
from .notebook_files import course_files, read, tags
from .origin import digest

RUN_WHOLE = {"exercise", "solution", "choice", "library"}
START_SECONDS = 300  # for importing torch, which is not the submission's doing


@dataclass
class Marks:
    file: Path
    chapter: str = ""
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    problem: str = ""  # why there are no verdicts


def mark(file: Path, patience: float) -> Marks:
    """`patience` is the seconds that one cell, or one check, may take."""
    try:
        if file.suffix.lower() == ".py":
            return _mark_project(file, patience)
        if file.suffix.lower() != ".ipynb":
            kind = "a folder" if file.is_dir() else "neither"
            raise Refusal(f"give notebooks (.ipynb) or Python files (.py), and this is {kind}")
        return _mark_notebook(file, patience)
    except Refusal as error:
        return Marks(file, problem=str(error))
    except Exception as error:  # however odd one file is, the rest of the class gets its marks
        return Marks(file, problem=f"it is damaged ({type(error).__name__}: {error})")


def _mark_project(file: Path, patience: float) -> Marks:
    if problem := problem_with(file):
        raise Refusal(problem.removesuffix("."))
    report = judge(file, patience=patience)
    verdicts = {stage.name: Verdict("untouched", "") for stage in STAGES}
    verdicts |= {name: Verdict("right", "") for name in report.passed}
    verdicts |= {report.failed: Verdict("wrong", "")} if report.failed else {}
    return Marks(file, "project", verdicts)


def _mark_notebook(file: Path, patience: float) -> Marks:
    notebook = read(file)
    rename_released_answers(notebook)
    topic, name, chapter = _chapter_of(notebook)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    exercises = stubs(chapter)
    verdicts = dict.fromkeys(exercises, Verdict("untouched", ""))
    answered_at = {
        answer: index  # the last cell that writes it
        for index, cell in enumerate(cells)
        for answer, stub in exercises.items()
        if (
            answer in defined_names(cell)
            or (f"check({answer})" in cell.source and "exercise" in tags(cell))
        )
        and digest(cell) != digest(stub)
        and not is_blank_stub(cell)
    }

    def steps(answers: list[str], *, everything: bool) -> list[Step]:
        plan = []
        for index, cell in enumerate(cells[: max(answered_at[each] for each in answers) + 1]):
            whole = everything or index in answered_at.values() or bool(RUN_WHOLE & tags(cell))
            whole = whole and "figure" not in tags(cell)
            plan.append(Step("cell" if whole else "definitions", cell.source))
            plan += [Step("answer", each) for each in answers if answered_at[each] == index]
        return plan

    # Most answers need only the definitions above them, so at first no model is loaded.
    if answered_at:
        verdicts |= _run(topic, steps(list(answered_at), everything=False), patience)
    if lacking := [each for each, verdict in verdicts.items() if "NameError" in verdict.message]:
        verdicts |= _run(topic, steps(lacking, everything=True), patience)
    return Marks(file, name.stem, verdicts)


def _chapter_of(notebook: NotebookNode) -> tuple[str, Path, NotebookNode]:
    """A file may have any name. The checks that it imports tell which chapter it is."""
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    for topic in re.findall(r"teaching\.exercises\.(\w+) import check", code):
        for name in course_files():
            if re.fullmatch(rf"(primer_)?\d+_{topic}", name.stem):
                return topic, name, read(COURSE / name)
    raise Refusal(
        "it is no chapter with exercises, since no cell imports a chapter's `check`. "
        "For the project, give the Python file"
    )


def _run(topic: str, steps: list[Step], patience: float) -> dict[str, Verdict]:
    """Take the steps. If one ends or stalls the process, start again without that one."""
    verdicts: dict[str, Verdict] = {}
    skipped = ""
    while any(step.kind == "answer" for step in steps):
        done, trouble = _attempt(topic, steps, patience, verdicts)
        if trouble:
            fatal = steps.pop(done)
            # The answers that a fatal cell writes share its fate.
            written = list(takewhile(lambda step: step.kind == "answer", steps[done:]))
            for step in [fatal] if fatal.kind == "answer" else written:
                verdicts[step.text] = Verdict("wrong", f"✗ {step.text} {trouble}.")
            if fatal.kind != "answer" and not written:
                skipped += f"\nA cell that {trouble} was left out: {fatal.text.strip()[:40]!r}"
        steps = [step for step in steps if step.kind != "answer" or step.text not in verdicts]
    return {name: Verdict(each.status, each.message + skipped) for name, each in verdicts.items()}


def _attempt(
    topic: str, steps: list[Step], patience: float, verdicts: dict[str, Verdict]
) -> tuple[int, str]:
    """Add to `verdicts`. Returns how many steps were done, and what stopped the next, if any."""
    context = multiprocessing.get_context("spawn")
    results, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, results:
        child = context.Process(target=marker.take_steps, args=(topic, steps, scratch, sender))
        child.start()
        sender.close()
        process = psutil.Process(child.pid)
        try:
            if trouble := _wait(results, process, START_SECONDS)[1]:
                raise Refusal(f"the marker itself {trouble} as it started")
            for done, step in enumerate(steps):
                verdict, trouble = _wait(results, process, patience)
                if trouble:
                    return done, trouble
                if verdict:
                    verdicts[step.text] = verdict
            return len(steps), ""
        finally:
            with suppress(psutil.Error):
                for each in process.children(recursive=True):
                    each.kill()
            child.kill()
            child.join()


def _wait(
    results: Connection, process: psutil.Process, seconds: float
) -> tuple[Verdict | None, str]:
    """The next step's result, or the trouble that came instead."""
    deadline = time.monotonic() + seconds
    try:
        while not results.poll(0.05):
            if time.monotonic() > deadline:
                return None, f"did not finish in {seconds:g} seconds"
            if process.memory_info().rss > psutil.virtual_memory().total / 2:
                return None, "took half of the machine's memory"
        return results.recv(), ""
    except (EOFError, OSError, psutil.Error):
        return None, "ended Python"
