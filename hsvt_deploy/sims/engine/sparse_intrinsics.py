"""Two loops that LLVM will not vectorise by itself, as Numba intrinsics on portable vector types."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hsvt_deploy.sims.engine.vectors import data_of, repeated

_INDEX = ir.IntType(64)


def _vector_at(builder: Any, data: Any, offset: Any, vector: ir.VectorType) -> Any:
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


@intrinsic(prefer_literal=True)
def add_rows(
    typing: Any, lanes: Any, out: Any, at: Any, bias: Any, weights: Any, column: Any, rows: Any, values: Any, count: Any
) -> Any:
    """out[at + j] = bias[column + j] + sum(values[i] * weights[rows[i] + column + j] for i < count), for j < lanes.

    The sums stay in registers until the last row. Arrays are contiguous and indexed flat.
    """
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = ir.VectorType(ir.FloatType(), lanes.literal_value)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        out, bias, weights, rows, values = (
            data_of(context, builder, signature.args[i], args[i]) for i in (1, 3, 4, 6, 7)
        )
        at, column, count = args[2], args[5], args[8]
        total = cgutils.alloca_once_value(builder, builder.load(_vector_at(builder, bias, column, vector), align=4))
        with cgutils.for_range(builder, count) as loop:
            start = builder.add(builder.zext(builder.load(builder.gep(rows, [loop.index])), _INDEX), column)
            row = builder.load(_vector_at(builder, weights, start, vector), align=4)
            value = repeated(builder, builder.load(builder.gep(values, [loop.index])), vector.count)
            product = builder.fmul(row, value, flags=["contract"])
            builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        builder.store(builder.load(total), _vector_at(builder, out, at, vector), align=4)
        return context.get_dummy_value()

    return types.void(lanes, out, types.int64, bias, weights, types.int64, rows, values, types.int64), generate


MASK_BITS = 64


@intrinsic
def nonzero_mask(typing: Any, array: Any, at: Any, count: Any) -> Any:
    """Bit j says whether j < count and array[at + j] != 0, for 64 values of a contiguous array, indexed flat.

    All 64 are read, so the array needs that much room after its last value.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(context.get_data_type(array.dtype), MASK_BITS)
        values = builder.load(_vector_at(builder, data_of(context, builder, array, args[0]), args[1], vector), align=1)
        compare = builder.fcmp_unordered if isinstance(array.dtype, types.Float) else builder.icmp_unsigned
        mask = builder.bitcast(compare("!=", values, vector(None)), _INDEX)
        below_count = builder.sub(builder.shl(_INDEX(1), args[2]), _INDEX(1))
        whole = builder.icmp_signed(">=", args[2], _INDEX(MASK_BITS))
        return builder.select(whole, mask, builder.and_(mask, below_count))

    return types.uint64(array, types.int64, types.int64), generate
