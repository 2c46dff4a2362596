"""Numbers that threads share. All that a thread wrote before it changed one of them can be read
by any thread that has seen the change. As in `lanes.py`, the first argument is Numba's own."""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def peek(_: Any, array: Any, index: Any) -> Any:
    """`array[index]` as it is now, and not as the compiler remembers it."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _pointer(context, builder, signature, values)
        return builder.load_atomic(pointer, "acquire", 8, typ=ir.IntType(64))

    return types.int64(array, types.intp), code


@intrinsic
def count_up(_: Any, array: Any, index: Any) -> Any:
    """`array[index] += 1`, with no count lost if two threads do it at once."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _pointer(context, builder, signature, values)
        builder.atomic_rmw("add", pointer, ir.IntType(64)(1), "acq_rel")

    return types.void(array, types.intp), code


@intrinsic
def claim(_: Any, array: Any, index: Any, seen: Any) -> Any:
    """Add 1 to `array[index]` if it is still `seen`. Of all who try, just one gets True."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer, old = _pointer(context, builder, signature, values), values[2]
        swap = builder.cmpxchg(pointer, old, builder.add(old, old.type(1)), "acq_rel", "acquire")
        return builder.extract_value(swap, 1)

    return types.boolean(array, types.intp, types.int64), code


@intrinsic
def give_way(_: Any) -> Any:
    """Let another thread have this core, if one is waiting for it."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
        kind = ir.FunctionType(ir.IntType(32), [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [])

    return types.void(), code


def _pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.gep(array.data, [values[1]])
