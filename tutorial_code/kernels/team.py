"""Threads that share the jobs of a pass.

The caller leads, and helpers join in. Each takes the next job as soon as the stages before it are
done. Nobody waits for a helper that has no job, so the pass also ends if helpers come late, are
busy with another caller's pass, or never come. Between passes they sleep.

These are plain Python threads, and the kernels let go of the interpreter's lock. Numba's own
`parallel=True` would bring a second OpenMP beside torch's, which crashes on macOS.
"""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from numba import njit, typeof
from numba.core import event

from .atomics import claim, count_up, give_way, peek
from .compiling import OPTIONS, cache_on_disk, edition
from .forward import Sizes, Weights, Work, run_job
from .places import Places
from .plan import WAITS_FOR
from .weights import Array

# Places on the board that a pass's threads share. They lie apart, each in its own cache line.
NEXT, DONE, HAS_LEADER = 0, 16, 32
PATIENCE = 2000  # how often a thread looks for a job in vain before it offers its core to others
NOTICE = "Compiling the kernels for this CPU. It takes some seconds, and the result is kept."
NOTICE_IF_NOT_KEPT = (
    "Compiling the kernels for this CPU. It takes some seconds. To keep the result, "
    "set NUMBA_CACHE_DIR to a folder that can be written."
)


def _take_jobs(edition: str) -> Any:
    def take_jobs(
        thread: int, board: Array, jobs: Array, s: Sizes, w: Weights, work: Work, places: Places
    ) -> None:
        """Runs jobs until there are none left. Thread 0 leads, and stays until all are done."""
        edition  # noqa: B018 (this makes it part of the key to Numba's cache)
        if thread == 0:
            count_up(board, HAS_LEADER)
        waited = 0
        while peek(board, NEXT if thread else DONE) < len(jobs):
            number = peek(board, NEXT)
            is_ready = number < len(jobs) and peek(board, DONE) >= jobs[number, WAITS_FOR]
            if is_ready and peek(board, HAS_LEADER) and claim(board, NEXT, number):
                run_job(jobs[number], thread, s, w, work, places)
                count_up(board, DONE)
                waited = 0
            elif waited < PATIENCE:
                waited += 1
            else:
                give_way()

    return njit(**OPTIONS, nogil=True, no_cfunc_wrapper=True)(take_jobs)


take_jobs = _take_jobs(edition())
_is_kept = cache_on_disk(take_jobs)


def run(jobs: Array, first: int, end: int, threads: int, *arguments: Any) -> None:
    """Do `jobs[first:end]`. Ctrl-C takes effect before the first of them, or after the last."""
    board = np.zeros(HAS_LEADER + 1, np.int64)
    board[NEXT] = board[DONE] = first
    lead, *tasks = (partial(take_jobs, t, board, jobs[:end], *arguments) for t in range(threads))
    try:
        _helpers.call(tasks)
        lead()
    finally:
        board[NEXT] = end  # if the leader never came, this sends the helpers home


class Helpers:
    def __init__(self) -> None:
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def call(self, tasks: Sequence[Callable[[], None]]) -> None:
        for _ in range(len(tasks) - len(self._threads)):
            thread = threading.Thread(target=self._serve, name="kernel helper", daemon=True)
            thread.start()
            self._threads.append(thread)
        for task in tasks:
            self._tasks.put(task)

    def _serve(self) -> None:
        while True:
            self._tasks.get()()


def _after_fork() -> None:
    """A forked child has none of its parent's threads, and torch would wait for its own forever."""
    global _helpers
    _helpers = Helpers()
    torch.set_num_threads(1)


_helpers = Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _Notice(event.Listener):
    """Says, once, why nothing seems to happen. Code that comes from the disk starts no event."""

    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"] is take_jobs:
            print(NOTICE if _is_kept else NOTICE_IF_NOT_KEPT, file=sys.stderr, flush=True)

    def on_end(self, ended: Any) -> None: ...


def compile_for(jobs: Array, *arguments: Any) -> None:
    """Have the machine code ready for arguments of these types."""
    signature = tuple(map(typeof, (0, np.zeros(1, np.int64), jobs, *arguments)))
    with event.install_listener("numba:compile", _Notice()):
        take_jobs.compile(signature)
