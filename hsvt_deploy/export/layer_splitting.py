"""Replaces a linear layer whose result is split, as into an LSTM's gates, with one layer for each part.

A Split copies its whole input on one thread. Splitting the weights instead costs nothing at run time.
"""

from math import prod
from typing import Any

import numpy as np
from onnx_ir import DataType
from onnxscript.rewriter.pattern import RewriteRule

from hsvt_deploy.bundle.onnx_layers import ATTENTION_PROJECTIONS, LSTM_GATES
from hsvt_deploy.export.simplification import constant_array, stored


def _layer(op: Any, x: Any, weight: Any, bias: Any) -> Any:
    product = op.Gemm(x, weight, bias, _allow_other_attributes=False)
    return op.Reshape(product, _allow_other_inputs=True, _outputs=["result"])


def _has_equal_parts(weight: Any, bias: Any, first: Any, axis: int) -> bool:
    """A float16 layer stays whole, because the co-simulation finds each part's columns by their exact values."""
    split = first.producer()
    return (
        constant_array(weight) is not None
        and constant_array(bias) is not None
        and (weight.dtype, bias.shape[:]) == (DataType.FLOAT, weight.shape[1:])
        and all(each.shape == first.shape for each in split.outputs)
        and first.shape is not None
        and first.shape.is_static()
        and split.attributes.get_int("axis", 0) % len(first.shape) == axis % len(first.shape)
    )


def _layers(op: Any, x: Any, weight: Any, bias: Any, result: Any, parts: int, width: int) -> list[Any]:
    """The parts take turns along the layer's outputs, `width` at a time."""
    columns = np.arange(bias.shape[0]).reshape(-1, parts, width).swapaxes(0, 1).reshape(parts, -1)
    return [
        op.Gemm(
            x,
            stored(op, f"{result.name}.weight{number}", constant_array(weight)[:, own]),
            stored(op, f"{result.name}.bias{number}", constant_array(bias)[own]),
        )
        for number, own in enumerate(columns)
    ]


def _gates(op: Any, x: Any, weight: Any, bias: Any) -> Any:
    return op.Split(
        _layer(op, x, weight, bias), _allow_other_inputs=True, _outputs=["first", *[None] * (LSTM_GATES - 1)]
    )


def _are_gates(context: Any, weight: Any, bias: Any, result: Any, first: Any, **_: Any) -> bool:
    return _has_equal_parts(weight, bias, first, axis=-1) and LSTM_GATES * first.shape[-1] == bias.shape[0]


def _gate_layers(op: Any, first: Any, result: Any, **layer: Any) -> Any:
    sides = stored(op, f"{result.name}.part_sides", first.shape.numpy())
    return [
        op.Reshape(each, sides) for each in _layers(op, **layer, result=result, parts=LSTM_GATES, width=first.shape[-1])
    ]


def _projections(op: Any, x: Any, weight: Any, bias: Any) -> Any:
    grouped = op.Reshape(op.Transpose(_layer(op, x, weight, bias), _outputs=["moved"]), _allow_other_inputs=True)
    return op.Split(grouped, _allow_other_inputs=True, _outputs=["first", *[None] * (ATTENTION_PROJECTIONS - 1)])


def _are_projections(context: Any, weight: Any, bias: Any, result: Any, moved: Any, first: Any, **_: Any) -> bool:
    """The result ends in the axes (heads, q k v, head width), and the Split's second axis starts with q, k and v."""
    if not _has_equal_parts(weight, bias, first, axis=1) or None in (result.shape, moved.shape):
        return False
    order = moved.producer().attributes.get_ints("perm")
    return (
        order is not None
        and len(order) > 3
        and (result.shape[-2], prod(result.shape[-3:])) == (ATTENTION_PROJECTIONS, bias.shape[0])
        and prod(moved.shape[: order.index(len(order) - 2)]) == first.shape[0]
    )


def _projection_layers(op: Any, first: Any, result: Any, moved: Any, **layer: Any) -> Any:
    *outer, _, width = result.shape
    before = stored(op, f"{result.name}.part_sides", [*outer, 1, width])
    after = stored(op, f"{moved.name}.part_sides", first.shape.numpy())
    return [
        op.Reshape(op.Transpose(op.Reshape(each, before), **moved.producer().attributes), after)
        for each in _layers(op, **layer, result=result, parts=ATTENTION_PROJECTIONS, width=width)
    ]


SPLITTING_RULES = (
    RewriteRule(_gates, _gate_layers, _are_gates),
    RewriteRule(_projections, _projection_layers, _are_projections),
)
