"""For the checks of chapters 14 and 15: run a reader's kernel safely, and watch its loads."""

import re
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit
from numba.core.errors import NumbaError

from ...kernels.lanes import LANES
from .checking import Attempt, WrongAnswer

Array = np.ndarray[Any, Any]


def compile_safely(attempt: Attempt) -> Callable[..., Any]:
    """From now on `attempt` runs compiled, with each index checked. Returns the plain function."""
    plain = getattr(attempt.function, "py_func", attempt.function)
    compiled = njit(boundscheck=True)(plain)

    def run(*arguments: Any) -> Any:
        try:
            return compiled(*arguments)
        except IndexError:
            raise WrongAnswer(
                "it went past the end of an array. `load` and `store` take 16 numbers, from the "
                "index on, and arrays of several dimensions take a tuple."
            ) from None
        except (NumbaError, TypeError) as error:
            raise WrongAnswer(f"Numba could not compile it.\n{_gist(str(error))}") from None

    attempt.function = run
    return plain


def _gist(message: str) -> str:
    """Numba's first lines, and the line of the reader's cell, without its notes on itself."""
    lines = [line.strip() for line in re.sub(r"\x1b\[\d*m", "", message).splitlines()]
    said = [line for line in lines if line and not line.startswith(("Failed in", "During:"))]
    causes = [line for line in said if re.match(r"\w*Error: ", line)]
    at = [f"It arose at: {said[i - 1]}" for i, line in enumerate(said) if i and line == "^"]
    first = said[:2] if said[0].endswith(":") and len(said) > 1 else said[:1]
    return "\n".join(dict.fromkeys([*first, *causes[:1], *at[:1]]))


def loads_of(plain: Any, *arguments: Array) -> list[tuple[int, ...]] | None:
    """Where a right kernel loads from its second argument, in order, when Python runs it.

    None if Python cannot, as when it calls a compiled function of the reader's own.
    """
    seen, watched = [], arguments[1]

    def load(array: Array, index: Any) -> Array:
        if np.shares_memory(array, watched):
            offset = array[index, ...] if np.isscalar(index) else array[(*index, ...)]
            start = (offset.ctypes.data - watched.ctypes.data) // watched.itemsize
            seen.append(tuple(map(int, np.unravel_index(start, watched.shape))))
        return np.zeros(LANES)

    stand_ins = {
        "load": load,
        "store": lambda *_: None,
        "splat": lambda _: np.zeros(LANES),
        "fma": lambda *_: np.zeros(LANES),
        "registers": lambda *shape: np.zeros((*shape, LANES)),
    }
    try:
        types.FunctionType(plain.__code__, plain.__globals__ | stand_ins)(*arguments)
    except Exception:
        return None
    return seen or None
