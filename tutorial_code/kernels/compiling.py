"""How Numba compiles the kernels, and which CPU it compiles them for."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from numba import config, njit
from numba.core.codegen import get_host_cpu_features

Function = TypeVar("Function", bound=Callable[..., Any])

# Dividing by zero gives infinity, as in torch, so no kernel can raise an exception. Without
# Numba's runtime, no kernel can allocate, and threads do not fight over arrays' reference counts.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}

_features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
HAS_AVX512 = "+avx512f" in _features


def kernel(function: Function) -> Function:
    """Compile a function for other kernels to call. Python cannot, so nothing unchecked gets in.

    Numba compiles it anew for each set of argument types, and for each value of an argument that
    the caller gives as a constant.
    """
    return njit(**OPTIONS, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


def edition() -> str:
    """All that decides the machine code and that Numba's cache on disk does not look at itself.

    It looks at the CPU, but only at the one file that holds the outermost function.
    """
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return f"{hashlib.sha256(sources).hexdigest()} {config.BOUNDSCHECK} {config.OPT}"
