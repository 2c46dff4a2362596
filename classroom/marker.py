"""The process that runs a submission's cells and checks its answers, a step at a time."""

import ast
import importlib
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

import torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from tutorial_code.teaching.exercises.checking import Verdict


class Step(NamedTuple):
    """Run a whole cell, run only a cell's definitions, or check the answer called `text`."""

    kind: Literal["cell", "definitions", "answer"]
    text: str


class NoChecks:
    """Stands in for `check` in the cells, so that each answer is judged once, and on its own."""

    def __call__(self, function: Callable[..., Any]) -> None:
        pass

    def choose(self, mine: Callable[..., Any], course: Callable[..., Any]) -> Callable[..., Any]:
        return course


def take_steps(topic: str, steps: list[Step], folder: str, results: Connection) -> None:
    """Send None when ready, and then for each step its verdict or None."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends this one.
    os.chdir(folder)
    os.environ |= {"IPYTHONDIR": folder, "MPLBACKEND": "agg"}
    torch.set_num_threads(1)  # On a busy machine, more threads are many times slower.
    module: Any = importlib.import_module(f"tutorial_code.teaching.exercises.{topic}")
    checks, module.check = module.check, NoChecks()
    # Every chapter makes this slow import, and the submission's time should not pay for it.
    from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: F401

    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    with open(os.devnull, "r+b") as nowhere:
        for stream in (0, 1, 2):
            os.dup2(nowhere.fileno(), stream)
    results.send(None)

    error = None
    for kind, text in steps:
        verdict = None
        if kind == "definitions":
            for definition in _definitions(shell.transform_cell(text)):
                shell.run_cell(definition, silent=True)
        elif kind == "cell":
            outcome = shell.run_cell(text, silent=True)
            error = outcome.error_before_exec or outcome.error_in_exec
        else:
            verdict = Verdict("wrong", f"✗ {text} is not defined.")
            if text in shell.user_ns:
                verdict = checks.verdict(text, shell.user_ns[text])
            if error and verdict.status != "right":
                cause = f"Its cell ended with {type(error).__name__}: {error}"
                verdict = Verdict("wrong", f"{verdict.message}\n{cause}")
        results.send(verdict)


def _definitions(source: str) -> list[str]:
    kinds = ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef
    with suppress(SyntaxError, ValueError):
        return [ast.unparse(node) for node in ast.parse(source).body if isinstance(node, kinds)]
    return []
