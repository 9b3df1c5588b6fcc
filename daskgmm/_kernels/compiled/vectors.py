"""Vectors of floats for Numba, in portable LLVM instructions.

A vector is DEPTH registers of LANES float64, or of twice as many float32. It takes `+ - * /` with
its like and with floats, and `a + b * c` becomes a fused multiply-add where the processor has one.
It is filled in two ways:

    load     neighbours in one row of a matrix
    stack    a register of neighbours in each of DEPTH rows; `repeat` takes one row DEPTH times

Nothing here checks bounds: callers pad their arrays.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils  # private, like a context's data models: used in this file alone
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from daskgmm._kernels.compiled.cache import FEATURES

Vector: TypeAlias = Any

# Four vectors of sums and their operands must fit the registers: 32 with AVX-512, else 16.
LANES, DEPTH = (8, 4) if "+avx512f" in FEATURES else (4, 2)
WIDTH = LANES * DEPTH
SINGLE_WIDTH = 2 * WIDTH


class VectorType(types.Type):
    def __init__(self, dtype: Any, count: int) -> None:
        super().__init__(name=f"{dtype}x{count}")
        self.dtype, self.count = dtype, count
        self.lanes = LANES * 64 // dtype.bitwidth  # in a register
        self.llvm = ir.VectorType(
            ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType(), count
        )


_PRECISIONS = {types.float64: 1, types.float32: 2}  # values in the place of one float64
_VECTOR_OF = {dtype: VectorType(dtype, WIDTH * count) for dtype, count in _PRECISIONS.items()}
_REGISTER_OF = {dtype: VectorType(dtype, LANES * count) for dtype, count in _PRECISIONS.items()}
VECTOR = _VECTOR_OF[types.float64]


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, numba_type.llvm)


def _common(*kinds: Any) -> VectorType | None:
    """The one vector type among floats."""
    others = {kind for kind in kinds if not isinstance(kind, types.Float)}
    only = others.pop() if len(others) == 1 else None
    return only if isinstance(only, VectorType) else None


def _pick(builder: Any, lanes: Iterable[int], first: Any, second: Any = None) -> Any:
    order = list(lanes)
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(order)), order)
    return builder.shuffle_vector(first, first if second is None else second, mask)


def _widen(builder: Any, value: Any, kind: Any) -> Any:
    """A float, rounded to the precision of `kind`, in each of its lanes."""
    if value.type == kind.llvm:
        return value
    convert = builder.fptrunc if value.type == ir.DoubleType() else builder.fpext
    value = convert(value, kind.llvm.element)
    lone = builder.insert_element(ir.Constant(kind.llvm, None), value, ir.IntType(32)(0))
    return _pick(builder, [0] * kind.count, lone)


def _field(context: Any, builder: Any, kind: Any, array: Any, name: str) -> Any:
    """Numba's own view of an array would copy all its fields, which takes longer to compile."""
    return context.data_model_manager[kind].get(builder, array, name)


def _pointer(context: Any, builder: Any, kind: Any, array: Any, index: Any, count: int) -> Any:
    data, *extents = (
        _field(context, builder, kind, array, n) for n in ("data", "shape", "strides")
    )
    shape, strides = (cgutils.unpack_tuple(builder, each) for each in extents)
    address = cgutils.get_item_pointer2(context, builder, data, shape, strides, kind.layout, index)
    return builder.bitcast(
        address, ir.VectorType(context.get_value_type(kind.dtype), count).as_pointer()
    )


def _read(context: Any, builder: Any, kind: Any, array: Any, index: Any, count: int) -> Any:
    return builder.load(_pointer(context, builder, kind, array, index, count), align=4)


def _write(context: Any, builder: Any, kind: Any, array: Any, index: Any, value: Any) -> None:
    pointer = _pointer(context, builder, kind, array, index, value.type.count)
    if kind.dtype == types.float32 and value.type.element == ir.DoubleType():
        value = builder.fptrunc(value, ir.VectorType(ir.FloatType(), value.type.count))
    builder.store(value, pointer, align=4)


def _sum_groups(builder: Any, value: Any, count: int) -> Any:
    """The sum of each of `count` equal groups of neighbouring lanes."""
    while half := value.type.count // count // 2:
        lanes = range(value.type.count)
        low, high = ([lane for lane in lanes if lane // half % 2 == side] for side in (0, 1))
        value = builder.fadd(_pick(builder, low, value), _pick(builder, high, value))
    return value


def _define_arithmetic(symbol: Callable[..., Any], instruction: str) -> None:
    @type_callable(symbol)
    def infer(_: Any) -> Any:
        return lambda a, b: _common(a, b)

    @lower_builtin(symbol, VectorType, VectorType)
    @lower_builtin(symbol, VectorType, types.Float)
    @lower_builtin(symbol, types.Float, VectorType)
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = [_widen(builder, value, signature.return_type) for value in args]
        return getattr(builder, instruction)(*operands, flags=("contract",))


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.iadd, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """`value` in every lane."""
    return VECTOR(types.float64), lambda _, builder, __, args: _widen(builder, args[0], VECTOR)


@intrinsic
def zeros_for(_: Any, matrix: Any) -> Any:
    """A vector of zeros in the precision of `matrix`, or of another vector."""
    kind = _VECTOR_OF[matrix.dtype]
    return kind(matrix), lambda *_: ir.Constant(kind.llvm, None)


@intrinsic
def width_for(_: Any, matrix: Any) -> Any:
    """WIDTH or SINGLE_WIDTH, by the precision of `matrix`."""
    count = _VECTOR_OF[matrix.dtype].count
    return types.intp(matrix), lambda context, *_: context.get_constant(types.intp, count)


@intrinsic
def zero_register(_: Any, matrix: Any) -> Any:
    """One register of zeros in the precision of `matrix`."""
    kind = _REGISTER_OF[matrix.dtype]
    return kind(matrix), lambda *_: ir.Constant(kind.llvm, None)


def _loader(kind: Any, matrix: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _read(context, builder, matrix, args[0], args[1:], kind.count)

    return kind(matrix, types.intp, types.intp), emit


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column : column + width_for(matrix)]`"""
    return _loader(_VECTOR_OF[matrix.dtype], matrix)


@intrinsic
def load_register(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column : column + lanes]`, which fills one register."""
    return _loader(_REGISTER_OF[matrix.dtype], matrix)


@intrinsic
def item(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column]`, without the tests for negative indices that slow an inner loop."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lone = _read(context, builder, matrix, args[0], args[1:], 1)
        return builder.extract_element(lone, ir.IntType(32)(0))

    return matrix.dtype(matrix, types.intp, types.intp), emit


@intrinsic
def load_down(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row : row + 8, column]` as float64, whatever the matrix's strides."""
    kind = VectorType(types.float64, 8)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = _pointer(context, builder, matrix, args[0], args[1:], 1)
        strides = _field(context, builder, matrix, args[0], "strides")
        stride, values = builder.extract_value(strides, 0), ir.Constant(kind.llvm, None)
        for lane in range(kind.count):
            item = cgutils.pointer_add(builder, first, builder.mul(stride, stride.type(lane)))
            value = builder.extract_element(builder.load(item, align=4), ir.IntType(32)(0))
            value = builder.fpext(value, ir.DoubleType())
            values = builder.insert_element(values, value, ir.IntType(32)(lane))
        return values

    return kind(matrix, types.intp, types.intp), emit


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    """`matrix[row, column : column + len(value)] = value`, rounded if the matrix is float32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _write(context, builder, matrix, args[0], args[1:3], args[3])

    return types.void(matrix, types.intp, types.intp, value), emit


@intrinsic
def transpose_four(_: Any, source: Any, rows: Any, column: Any, target: Any, at: Any) -> Any:
    """`target[column : column + 4, at : at + 4] = source[rows, column : column + 4].T`"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        first = args[2]
        starts = ([builder.extract_value(args[1], row), first] for row in range(4))
        a, b, c, d = (_read(context, builder, source, args[0], start, 4) for start in starts)
        for i in range(4):
            upper, lower = (
                _pick(builder, (i % 2, i % 2 + 4, i % 2 + 2, i % 2 + 6), *two)
                for two in ((a, b), (c, d))
            )
            cells = _pick(builder, (0, 1, 4, 5) if i < 2 else (2, 3, 6, 7), upper, lower)
            index = [builder.add(first, first.type(i)), args[4]]
            _write(context, builder, target, args[3], index, cells)

    return types.void(source, types.UniTuple(types.intp, 4), types.intp, target, types.intp), emit


@intrinsic
def prefetch(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Start to fetch `matrix[row, column]` into the cache. It may lie outside the matrix."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        item, word = _pointer(context, builder, matrix, args[0], args[1:], 1), ir.IntType(32)
        address = builder.bitcast(item, ir.IntType(8).as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        fetch = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        builder.call(fetch, [address, word(0), word(3), word(1)])

    return types.void(matrix, types.intp, types.intp), emit


@intrinsic
def stack(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row : row + DEPTH, column : column + lanes].ravel()`"""
    kind = _VECTOR_OF[matrix.dtype]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, first, at = args
        rows = [builder.add(first, first.type(step)) for step in range(DEPTH)]
        parts = [_read(context, builder, matrix, array, [each, at], kind.lanes) for each in rows]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [_pick(builder, range(2 * a.type.count), a, b) for a, b in pairs]
        return parts[0]

    return kind(matrix, types.intp, types.intp), emit


@intrinsic
def repeat(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`np.tile(matrix[row, column : column + lanes], DEPTH)`"""
    kind = _VECTOR_OF[matrix.dtype]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = _read(context, builder, matrix, args[0], args[1:], kind.lanes)
        return _pick(builder, list(range(kind.lanes)) * DEPTH, lanes)

    return kind(matrix, types.intp, types.intp), emit


@intrinsic
def spread(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`np.repeat(matrix[row, column : column + DEPTH], lanes)`: one value per stacked row."""
    kind = _VECTOR_OF[matrix.dtype]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = _read(context, builder, matrix, args[0], args[1:], DEPTH)
        return _pick(builder, (lane // kind.lanes for lane in range(kind.count)), values)

    return kind(matrix, types.intp, types.intp), emit


@intrinsic
def add_sums(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    """`matrix[row, column : column + DEPTH] += value.reshape(DEPTH, -1).sum(axis=1)`"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        before = _read(context, builder, matrix, args[0], args[1:3], DEPTH)
        sums = builder.fpext(_sum_groups(builder, args[3], DEPTH), before.type)
        _write(context, builder, matrix, args[0], args[1:3], builder.fadd(before, sums))

    return types.void(matrix, types.intp, types.intp, value), emit


@intrinsic
def add_stacked(_: Any, value: Any) -> Any:
    """`value.reshape(DEPTH, -1).sum(axis=0)`, which fills one register."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        starts = range(0, value.count, value.lanes)
        registers = [_pick(builder, range(at, at + value.lanes), args[0]) for at in starts]
        return reduce(builder.fadd, registers)

    return _REGISTER_OF[value.dtype](value), emit


@intrinsic
def total(_: Any, value: Any) -> Any:
    """`value.sum()`"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(_sum_groups(builder, args[0], 1), ir.IntType(32)(0))

    return value.dtype(value), emit


@intrinsic
def where_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`np.where(a < b, then, otherwise)`"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right, yes, no = (_widen(builder, value, kind) for value in args)
        return builder.select(builder.fcmp_ordered("<", left, right), yes, no)

    kind: Any = _common(a, b, then, otherwise)
    return kind(a, b, then, otherwise), emit


@intrinsic
def square_root(_: Any, value: Any) -> Any:
    """`np.sqrt(value)`"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = f"llvm.sqrt.v{value.count}f{value.dtype.bitwidth}"
        kind = ir.FunctionType(value.llvm, [value.llvm])
        return builder.call(builder.module.declare_intrinsic(name, fnty=kind), args)

    return value(value), emit


@intrinsic
def polynomial(_: Any, value: Any, series: Any) -> Any:
    """`np.polyval(series, value)` for a tuple of floats, written out without a loop."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        terms = [builder.extract_value(args[1], at) for at in range(len(series))]
        result = _widen(builder, terms[0], value)
        for term in terms[1:]:
            product = builder.fmul(result, args[0], flags=("contract",))
            result = builder.fadd(product, _widen(builder, term, value), flags=("contract",))
        return result

    return value(value, series), emit
