"""A SIMD vector of `LANES` float32 values, for loops that Numba compiles.

Numba vectorises an innermost loop, but cannot keep a block of sums in registers across it, and that is where
a matrix product gets its speed. These operations are plain LLVM, which maps them to any processor.

Nothing here checks bounds.
"""

# mypy: ignore-errors
# Numba reads the signature of an intrinsic, which is not that of its callers.

import operator
from collections.abc import Callable

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, overload, register_model

_FEATURES = (
    codegen.get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
)

LANES = 64 if "+avx512f" in _FEATURES else 16
"""As many as let three vectors of sums, and their operands, stay in the registers."""
HAS_FAST_PAIRS = "+avx2" in _FEATURES
"""Whether `multiply_add` takes a pair of int16 in about the time of one float."""

_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)


class _Vector(types.Type):
    pass


_VECTOR = _Vector(f"float32x{LANES}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager, numba_type):
        super().__init__(manager, numba_type, _FLOATS)


def _copies(builder, number):
    first = builder.insert_element(ir.VectorType(number.type, LANES)(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _operation(result: types.Type, build: Callable[..., ir.Value], *operands: types.Type):
    """What an intrinsic returns, for an operation on vectors. A number stands for a vector of its copies."""

    def generate(context, builder, signature, values):
        def as_vector(value, kind):
            return (
                value
                if kind == _VECTOR
                else _copies(builder, context.cast(builder, value, kind, types.float32))
            )

        return build(builder, *map(as_vector, values, signature.args))

    return result(*operands), generate


def _call(builder, name: str, *values, result=_FLOATS, **options):
    kind = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, values, **options)


def _fma(builder, *values):
    return _call(builder, "fmuladd", *values)


def _address(context, builder, signature, values):
    """Of `matrix[row, column]`, which are the first three values."""
    matrix = context.make_array(signature.args[0])(context, builder, values[0])
    place = [context.cast(builder, values[at], signature.args[at], types.intp) for at in (1, 2)]
    item = cgutils.get_item_pointer(context, builder, signature.args[0], matrix, place)
    return builder.bitcast(item, _FLOATS.as_pointer())


def _holds_vectors(matrix: types.Type) -> bool:
    return (matrix.dtype, matrix.ndim, matrix.layout) == (types.float32, 2, "C")


@intrinsic
def load(_, matrix, row, column):
    """`matrix[row, column : column + LANES]`, of a contiguous float32 matrix."""

    def generate(context, builder, signature, values):
        return builder.load(_address(context, builder, signature, values), align=4)

    return (_VECTOR(matrix, row, column), generate) if _holds_vectors(matrix) else None


@intrinsic
def store(_, matrix, row, column, vector):
    """The reverse of `load`."""

    def generate(context, builder, signature, values):
        builder.store(values[3], _address(context, builder, signature, values), align=4)

    return (types.void(matrix, row, column, _VECTOR), generate) if _holds_vectors(matrix) else None


@intrinsic
def prefetch(_, matrix, row, column):
    """Start to fetch the cache line of `matrix[row, column]`, without waiting for it."""

    def generate(context, builder, signature, values):
        address = builder.bitcast(_address(context, builder, signature, values), cgutils.voidptr_t)
        given = address, *map(ir.IntType(32), (0, 2, 1))  # for reading, into the second-level cache, as data
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in given])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), given)

    return types.void(matrix, row, column), generate


@intrinsic
def filled(_, number):
    return _operation(_VECTOR, lambda builder, vector: vector, number)


@intrinsic
def fma(_, a, b, c):
    """`a * b + c`, in one instruction where there is one."""
    return _operation(_VECTOR, _fma, a, b, c)


@intrinsic
def multiply_add(_, number, vector, sums):
    """As `fma`. An int32 is two int16, as is then each lane, and both their products add to int32 sums."""
    if number != types.int32:
        return _operation(_VECTOR, _fma, number, vector, sums)

    def generate(context, builder, signature, values):
        shorts, ints = (ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (16, 32))
        left, right = (builder.bitcast(pairs, shorts) for pairs in (_copies(builder, values[0]), values[1]))
        products = builder.mul(builder.sext(left, ints), builder.sext(right, ints))
        even, odd = (
            builder.shuffle_vector(products, products, _INTS(list(range(at, 2 * LANES, 2)))) for at in (0, 1)
        )
        return builder.bitcast(
            builder.add(builder.bitcast(values[2], _INTS), builder.add(even, odd)), _FLOATS
        )

    return _VECTOR(number, vector, sums), generate


@intrinsic
def from_whole(_, sums):
    """The values of int32 sums."""
    return _operation(
        _VECTOR, lambda builder, sums: builder.sitofp(builder.bitcast(sums, _INTS), _FLOATS), sums
    )


@intrinsic
def sqrt(_, vector):
    return _operation(_VECTOR, lambda builder, vector: _call(builder, "sqrt", vector), vector)


@intrinsic
def where_less(_, a, b, then, otherwise):
    """`np.where(a < b, then, otherwise)`."""

    def build(builder, a, b, then, otherwise):
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return _operation(_VECTOR, build, a, b, then, otherwise)


@intrinsic
def total(_, vector):
    def build(builder, vector):
        zero = ir.FloatType()(0)
        return _call(builder, "vector.reduce.fadd", zero, vector, result=zero.type, fastmath=("reassoc",))

    return _operation(types.float32, build, vector)


@intrinsic
def positive_lanes(_, vector):
    """A bit for each lane, which is set if it is above zero."""

    def build(builder, vector):
        bits = builder.bitcast(builder.fcmp_ordered(">", vector, _FLOATS(None)), ir.IntType(LANES))
        return builder.zext(bits, ir.IntType(64))

    return _operation(types.uint64, build, vector)


@intrinsic
def lowest_bit(_, bits):
    """The position of the lowest bit that is set."""
    return types.intp(types.uint64), lambda _, builder, __, bits: builder.cttz(bits[0], cgutils.true_bit)


_EXP2_SERIES = [
    0.6931471805599453**n / factorial for n, factorial in enumerate((1, 1, 2, 6, 24, 120, 720, 5040))
]


@intrinsic
def exp2(_, vector):
    """Of values from -125 to 125, to within float32's rounding."""

    def build(builder, vector):
        whole = _call(builder, "rint", vector)
        rest, power = builder.fsub(vector, whole), _FLOATS(_EXP2_SERIES[-1])
        for coefficient in _EXP2_SERIES[-2::-1]:
            power = _fma(builder, power, rest, _FLOATS(coefficient))
        exponent = builder.shl(builder.fptosi(whole, _INTS), _INTS(23))
        return builder.bitcast(builder.add(builder.bitcast(power, _INTS), exponent), _FLOATS)

    return _operation(_VECTOR, build, vector)


def _define(operators: tuple[Callable[..., object], ...], instruction: Callable[..., ir.Value]) -> None:
    @intrinsic
    def apply(_, a, b):
        return _operation(_VECTOR, instruction, a, b)

    for each in operators:
        overload(each)(lambda a, b: (lambda a, b: apply(a, b)) if _VECTOR in (a, b) else None)


_define((operator.add, operator.iadd), ir.IRBuilder.fadd)
_define((operator.sub, operator.isub), ir.IRBuilder.fsub)
_define((operator.mul, operator.imul), ir.IRBuilder.fmul)
_define((operator.truediv,), ir.IRBuilder.fdiv)
