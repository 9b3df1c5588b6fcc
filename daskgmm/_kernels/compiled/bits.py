"""Vector instructions that read or write bits."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from daskgmm._kernels.compiled.compiler import inlined
from daskgmm._types import IntArray

WORD = 64  # bits
# Numba counts a negative index from the end. Masking an index with this removes the test for that.
NOT_NEGATIVE = 2**32 - 1
_UNROLLED = 4  # bits are listed so many at a time, since a branch for each could not be predicted


def _as_integers(builder: Any, kind: Any, value: Any) -> tuple[Any, Any]:
    """A vector's bits, and in each lane p, the length of a mantissa: 52 or 23."""
    integers = ir.VectorType(ir.IntType(kind.dtype.bitwidth), kind.count)
    return builder.bitcast(value, integers), integers(
        [np.finfo(kind.dtype.name).nmant] * kind.count
    )


@intrinsic
def rounder(_: Any, value: Any) -> Any:
    """2ᵖ + the exponent's bias, in the precision of `value`: adding it rounds to an integer."""
    facts = np.finfo(value.dtype.name)
    number = 2.0**facts.nmant + facts.maxexp - 1
    return value(value), lambda *_: value.llvm([number] * value.count)


@intrinsic
def power_of_two(_: Any, value: Any) -> Any:
    """2ⁿ, given `rounder` + n: its low bits move to the exponent's place."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.shl(*_as_integers(builder, value, args[0])), value.llvm)

    return value(value), emit


@intrinsic
def exponent(_: Any, value: Any) -> Any:
    """`rounder` + ⌊log₂ value⌋ for a positive value: the inverse of `power_of_two`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        biased = builder.lshr(*_as_integers(builder, value, args[0]))
        two_to_the_p = value.llvm([2.0 ** np.finfo(value.dtype.name).nmant] * value.count)
        return builder.bitcast(
            builder.or_(biased, builder.bitcast(two_to_the_p, biased.type)), value.llvm
        )

    return value(value), emit


@intrinsic
def bits_at_most(_: Any, a: Any, b: Any) -> Any:
    """`a <= b`, with the first lane in the lowest bit. NaN leaves its bit unset."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<=", *args), ir.IntType(a.count))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(a, a), emit


@intrinsic
def count_bits(_: Any, bits: Any) -> Any:
    """How many bits are set."""
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The position of the lowest set bit, or 64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), emit


@inlined
def list_bits(bits: int, base: int, out: IntArray, count: int) -> int:
    """Append `base` plus the position of each set bit to `out[:count]`, and return the new count.

    A few entries after the new end are overwritten too.
    """
    at, count = count, count + count_bits(bits)
    while True:
        for step in range(_UNROLLED):
            out[(at + step) & NOT_NEGATIVE] = base + lowest_bit(bits)
            bits &= bits - 1
        at += _UNROLLED
        if not bits:
            return count
