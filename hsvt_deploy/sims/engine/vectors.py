"""Sixteen floats as one Numba value, which LLVM maps to the processor's vector registers.

Left to itself, LLVM vectorises neither `exp` nor loops as short as one token's channels. Arrays
are contiguous float32 and indexed flat; `count` says how many values are left, of which up to
sixteen are touched.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("FloatVector")


_VECTOR = _VectorType()
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def repeated(builder: Any, value: Any, lanes: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, lanes)(None))


def data_of(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    return context.make_array(array_type)(context, builder, array).data


def _call(builder: Any, name: str, result: Any, *args: Any, **options: Any) -> Any:
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, [arg.type for arg in args]), name)
    return builder.call(function, args, **options)


def _as_vector(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    return value if kind == _VECTOR else repeated(builder, context.cast(builder, value, kind, types.float32))


def _place(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, Any, Any]:
    """The pointer for (array, at, count), whether all lanes are in use, and the mask of those that are."""
    pointer = builder.gep(data_of(context, builder, signature.args[0], args[0]), [args[1]])
    mask = builder.icmp_signed("<", _INTS(list(range(LANES))), repeated(builder, builder.trunc(args[2], _INT)))
    return builder.bitcast(pointer, _FLOATS.as_pointer()), builder.icmp_signed(">=", args[2], args[2].type(LANES)), mask


@intrinsic
def load(typing: Any, array: Any, at: Any, count: Any, fill: Any) -> Any:
    """Lanes from `count` on are `fill`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, whole, mask = _place(context, builder, signature, args)
        result = cgutils.alloca_once(builder, _FLOATS)
        with builder.if_else(whole, likely=True) as (all_lanes, some_lanes):
            with all_lanes:
                builder.store(builder.load(pointer, align=4), result)
            with some_lanes:
                rest = repeated(builder, args[3])
                builder.store(
                    _call(builder, "llvm.masked.load.v16f32.p0", _FLOATS, pointer, _INT(4), mask, rest), result
                )
        return builder.load(result)

    return _VECTOR(array, types.int64, types.int64, types.float32), generate


@intrinsic
def store(typing: Any, array: Any, at: Any, count: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, whole, mask = _place(context, builder, signature, args)
        with builder.if_else(whole, likely=True) as (all_lanes, some_lanes):
            with all_lanes:
                builder.store(args[3], pointer, align=4)
            with some_lanes:
                _call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), args[3], pointer, _INT(4), mask)
        return context.get_dummy_value()

    return types.void(array, types.int64, types.int64, _VECTOR), generate


def _lane_by_lane(emit: Callable[[Any, Any, Any], Any]) -> Any:
    """A function of two vectors, of which either may be a number."""

    @intrinsic
    def function(typing: Any, first: Any, second: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return emit(
                builder, *(_as_vector(context, builder, *pair) for pair in zip(signature.args, args, strict=True))
            )

        return _VECTOR(first, second), generate

    return function


def _define_operator(symbol: Any, instruction: str) -> None:
    function = _lane_by_lane(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    overload(symbol)(lambda a, b: (lambda a, b: function(a, b)) if _VECTOR in (a, b) else None)


for _symbol, _instruction in {
    operator.add: "fadd",
    operator.sub: "fsub",
    operator.mul: "fmul",
    operator.truediv: "fdiv",
}.items():
    _define_operator(_symbol, _instruction)

# Where the first is not a number, these keep it so.
larger = _lane_by_lane(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))
smaller = _lane_by_lane(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a))
_shifted_into_exponent = _lane_by_lane(
    lambda builder, a, b: builder.fmul(
        a, builder.bitcast(builder.shl(builder.bitcast(b, _INTS), _INTS([23] * LANES)), _FLOATS)
    )
)


@intrinsic
def filled(typing: Any, value: Any) -> Any:
    return _VECTOR(types.float32), lambda context, builder, signature, args: repeated(builder, args[0])


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "llvm.vector.reduce.fadd.v16f32", _FLOAT, _FLOAT(-0.0), args[0], fastmath=("reassoc",))

    return types.float32(_VECTOR), generate


@intrinsic
def largest(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "llvm.vector.reduce.fmax.v16f32", _FLOAT, args[0], fastmath=("nnan", "nsz"))

    return types.float32(_VECTOR), generate


# Adding this leaves the nearest whole number, plus float32's exponent bias, in the lowest bits.
_ROUNDING = 1.5 * 2**23 + 127
_LN2_HIGH = 0.693359375  # short enough to multiply without error
_LN2_LOW = np.log(2) - _LN2_HIGH


@numba.njit(forceinline=True)
def exp(x: Any) -> Any:
    """To float32's precision: 2^n times a Taylor series on what is left. It stops at e^-80 and e^80."""
    x = smaller(larger(x, -80.0), 80.0)
    biased = x * (1 / np.log(2)) + _ROUNDING
    whole = biased - _ROUNDING
    r = x - whole * _LN2_HIGH - whole * _LN2_LOW
    series = ((((((r * (1 / 5040) + 1 / 720) * r + 1 / 120) * r + 1 / 24) * r + 1 / 6) * r + 0.5) * r + 1.0) * r + 1.0
    return _shifted_into_exponent(series, biased)


@numba.njit(forceinline=True)
def sigmoid(x: Any) -> Any:
    return 1.0 / (1.0 + exp(0.0 - x))


@numba.njit(forceinline=True)
def tanh(x: Any) -> Any:
    return 1.0 - 2.0 / (1.0 + exp(x + x))
