"""Atomic operations on int64 counters that threads share, with acquire and release ordering.

So a thread that sees a counter change also sees all that the other thread wrote before changing it.
As in `lanes.py`, each function's first argument is Numba's own and is not passed.
"""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def atomic_load(_: Any, array: Any, index: Any) -> Any:
    """Read `array[index]` from memory. The compiler could move a plain read out of a loop."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _pointer(context, builder, signature, values)
        return builder.load_atomic(pointer, "acquire", 8, typ=ir.IntType(64))

    return types.int64(array, types.intp), code


@intrinsic
def fetch_add(_: Any, array: Any, index: Any, amount: Any) -> Any:
    """Add to `array[index]` and return its old value. No other thread can come in between."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _pointer(context, builder, signature, values)
        return builder.atomic_rmw("add", pointer, values[2], "acq_rel")

    return types.int64(array, types.intp, types.int64), code


@intrinsic
def compare_and_swap(_: Any, array: Any, index: Any, old: Any, new: Any) -> Any:
    """Set `array[index]` to `new` if it is still `old`, and return whether it was."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _pointer(context, builder, signature, values)
        swap = builder.cmpxchg(pointer, values[2], values[3], "acq_rel", "acquire")
        return builder.extract_value(swap, 1)

    return types.boolean(array, types.intp, types.int64, types.int64), code


@intrinsic
def yield_thread(_: Any) -> Any:
    """Let another thread have this core, if one is waiting for it."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
        kind = ir.FunctionType(ir.IntType(32), [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [])

    return types.void(), code


def _pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.gep(array.data, [values[1]])
