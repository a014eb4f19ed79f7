"""Copies scattered rows of a table, at the speed of memory rather than of its delay."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from evenhand.deferred import njit
from evenhand.spark.ragged import Array

ROWS_AHEAD, CACHE_LINE_BYTES = 16, 64
# Numba's hints overlook that callers do not pass an intrinsic's first argument.
intrinsic: Any = extending.intrinsic


@njit(cache=True, nogil=True)
def gather(table: Array, rows: Array, into: Array) -> None:
    """Fills `into` with the table's first so many `rows`, and has the next ones fetched.

    Both arrays must be in C's order, with rows of the same size.
    """
    size = table.shape[1] * table.itemsize
    source, target = np.int64(table.ctypes.data), np.int64(into.ctypes.data)
    for at in range(len(into)):
        ahead = source + size * rows[min(at + ROWS_AHEAD, len(rows) - 1)]
        for line in range(0, size, CACHE_LINE_BYTES):
            _prefetch(ahead + line)
        _copy(target + size * at, source + size * rows[at], size)


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    """Has the processor start to read an address, without waiting for it."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        # LLVM's codes for a read, into the nearest cache, of data.
        options = [cgutils.int32_t(code) for code in (0, 3, 1)]
        kind = ir.FunctionType(ir.VoidType(), [x.type for x in (pointer, *options)])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
        builder.call(prefetch, [pointer, *options])

    return types.void(types.int64), emit


@intrinsic
def _copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    """C's memcpy, which is quicker for a short row than the loops that Numba makes."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        into, start = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, into, start, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit
