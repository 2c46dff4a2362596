"""Runs a caller's model without dropout, and leaves it in the mode in which it was found."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

_LOCK = threading.Lock()
# Modules that we took out of training mode, and how many passes now rely on that. With several
# threads on one model, only the last to finish may put a module back.
_BORROWED: Counter[nn.Module] = Counter()


@contextmanager
def evaluating(parts: Sequence[nn.Module]) -> Iterator[None]:
    borrowed: list[nn.Module] = []
    try:
        with _LOCK:
            borrowed = [part for part in parts if part.training or part in _BORROWED]
            _BORROWED.update(borrowed)
            for part in borrowed:
                part.training = False
        yield
    finally:
        with _LOCK:
            for part in borrowed:
                _BORROWED[part] -= 1
                if _BORROWED[part] <= 0:
                    del _BORROWED[part]
                    part.training = True
