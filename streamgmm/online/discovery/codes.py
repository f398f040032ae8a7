"""Vectors rounded to bytes, for the compiled loop. Their distances cost a quarter of those between floats.

A code holds the lowest byte of each rounded value, and differences wrap around. So the distance between two
codes is right for vectors that are near each other, and otherwise too low.
"""

# mypy: ignore-errors
# Numba reads the signature of an intrinsic, which is not that of its callers.

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from streamgmm.mixture.compiling import inner
from streamgmm.online.discovery.memory import CODE_BLOCK, Codes

_BYTES, _SQUARES = (ir.VectorType(ir.IntType(bits), CODE_BLOCK) for bits in (8, 32))
_SUMS = ir.VectorType(ir.IntType(32), CODE_BLOCK // 2)


@inner
def encode(vector: NDArray[Any], resolution: NDArray[Any], code: Codes) -> None:
    for j in range(len(resolution)):
        code[j] = np.int32(np.rint(vector[j] * resolution[j]))


@intrinsic
def _squared_steps(_, one, other):
    """LLVM turns these sums of pairs into one instruction, which a plain loop misses."""

    def generate(context, builder, signature, values):
        codes = [context.make_array(signature.args[at])(context, builder, values[at]) for at in (0, 1)]
        blocks = [builder.bitcast(code.data, _BYTES.as_pointer()) for code in codes]
        sums = cgutils.alloca_once_value(builder, _SUMS(None))
        count = builder.udiv(codes[0].nitems, codes[0].nitems.type(CODE_BLOCK))
        with cgutils.for_range(builder, count) as loop:
            a, b = (builder.load(builder.gep(start, [loop.index]), align=1) for start in blocks)
            differences = builder.sext(builder.sub(a, b), _SQUARES)
            squares = builder.mul(differences, differences)
            even, odd = (
                builder.shuffle_vector(squares, squares, _SUMS(list(range(first, CODE_BLOCK, 2))))
                for first in (0, 1)
            )
            builder.store(builder.add(builder.load(sums), builder.add(even, odd)), sums)
        kind, name = ir.FunctionType(_SUMS.element, [_SUMS]), f"llvm.vector.reduce.add.v{_SUMS.count}i32"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [builder.load(sums)])

    return types.int32(one, other), generate


@inner
def squared_steps(one: Codes, other: Codes) -> int:
    """The squared distance between two codes."""
    return _squared_steps(one, other)
