"""Lists the convolutions and matrix products of an ONNX file, from which its work and its weights are read."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from hsvt_deploy.bundle.onnx_batch import fix_batch
from hsvt_deploy.errors import reading

LARGEST_INT8_WEIGHT = 64
"""On x86 without VNNI, ONNX Runtime adds two products in 16 bits, where larger weights saturate without a warning."""
LSTM_GATES, ATTENTION_PROJECTIONS = 4, 3
"""`model.onnx` has one layer for each of an LSTM's gates, and for each of attention's q, k and v."""

_RECURRENT = ("LSTM", "GRU", "RNN")
_PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", *_RECURRENT)
_PASS_ON = ("Cast", "Identity", "Pad", "Transpose", "QuantizeLinear", "DequantizeLinear")


class OnnxLayer(NamedTuple):
    output_shape: tuple[int, ...]
    macs: int
    weight: np.ndarray | None
    """The stored weights. Attention's products have none, and a recurrent operator's are in an order of its own."""
    sources: tuple[str, str]
    """The names of its input and its weights, before any cast, padding, transposition or quantisation."""
    attributes: dict[str, Any]
    section: int
    """How many of the given borders the graph has computed before this layer."""
    weight_step: np.ndarray | None = None
    """For int8 weights, the value of one integer in each channel. `weight` is the integers times this."""

    @property
    def precision(self) -> str:
        if self.weight_step is not None:
            return "int8"
        return "fp16" if self.weight is not None and self.weight.dtype == np.float16 else "fp32"


def read_onnx_layers(path: Path, borders: Collection[str] = ()) -> list[OnnxLayer]:
    """Return the layers in running order. Shapes are inferred anew, because those in the file could be wrong."""
    with reading(path, "ONNX model"):
        proto = onnx.load_from_string(path.read_bytes())
        fix_batch(proto)
        layers, section = [], 0
        for node in ir.from_proto(onnx.shape_inference.infer_shapes(proto, strict_mode=True, data_prop=True)).graph:
            if node.op_type in _PRODUCTS and len(node.inputs) > 1:
                layers.append(_layer(node, section))
            section += sum(value.name in borders for value in node.outputs)
        return layers


def in_channel_blocks(weight: np.ndarray) -> list[np.ndarray]:
    """Split a convolution's input channels after their last multiple of 16, as `model.onnx` does for its stem."""
    whole = weight.shape[1] // 16 * 16
    return np.split(weight, [whole], axis=1) if weight.ndim == 4 and 0 < whole < weight.shape[1] else [weight]


def can_hold(whole: tuple[int, ...], part: tuple[int, ...]) -> bool:
    """Tell whether weights of the shape `part` can be those of the shape `whole`, or one of their equal parts."""
    splits = (LSTM_GATES, ATTENTION_PROJECTIONS) if len(part) == 2 else ()
    return whole == part or any(whole == (part[0], count * part[1]) for count in splits)


def _layer(node: ir.Node, section: int) -> OnnxLayer:
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    data, weights = map(_source, node.inputs[:2])
    stored = ir.convenience.get_const_tensor(weights)
    weight = None if stored is None or node.op_type in _RECURRENT else stored.numpy()
    names = data.name or "", weights.name or ""
    output = _shape(next(value for value in node.outputs if value.name))
    step = None
    if weight is not None and weight.dtype == np.int8:
        step = _weight_step(next(iter(weights.consumers())), weight.ndim)
        weight = weight * step
    return OnnxLayer(output, _count_macs(node, output, attributes), weight, names, attributes, section, step)


def _weight_step(dequantiser: ir.Node, rank: int) -> np.ndarray:
    scale, *zero = (ir.convenience.get_const_tensor(each) for each in dequantiser.inputs[1:] if each)
    if scale is None or any(each is None or each.numpy().any() for each in zero):
        raise ValueError(f"its weights {dequantiser.outputs[0].name} have no fixed, symmetric scale")
    axis = dequantiser.attributes.get_int("axis", 1) % rank
    return scale.numpy().reshape([-1 if each == axis else 1 for each in range(rank)])


def with_unrounded_activations(content: bytes) -> bytes:
    """Return an int8 graph without the rounding and clipping of what its layers take."""
    model = ir.from_proto(onnx.load_from_string(content))
    for node in model.graph:
        if node.op_type == "DequantizeLinear" and (quantiser := next(iter(node.predecessors()), None)):
            node.op_type = "Identity"
            node.resize_inputs(1)
            node.replace_input_with(0, quantiser.inputs[0])
    RemoveUnusedNodesPass()(model)
    return ir.to_proto(model).SerializeToString()


def _count_macs(node: ir.Node, output: tuple[int, ...], attributes: dict[str, Any]) -> int:
    left, right = map(_shape, node.inputs[:2])
    if node.op_type in _RECURRENT:
        return math.prod(left[:2]) * (math.prod(right) + math.prod(_shape(node.inputs[2])))
    if node.op_type == "Einsum":
        # The letters of the operands that the result lacks are summed over.
        operands, _, result = attributes["equation"].replace(" ", "").partition("->")
        sides: dict[str, int] = {}
        for letters, value in zip(operands.split(","), node.inputs, strict=True):
            before, _, after = letters.partition("...")
            sides |= zip(before, _shape(value), strict=False)
            sides |= zip(after[::-1], _shape(value)[::-1], strict=False)
        return math.prod(output) * math.prod(side for letter, side in sides.items() if letter not in result)
    if node.op_type in ("Conv", "ConvTranspose"):
        return math.prod(output if node.op_type == "Conv" else left) * math.prod(right[1:])
    return math.prod(output) * left[0 if attributes.get("transA") else -1]


def _shape(value: ir.Value | None) -> tuple[int, ...]:
    if value is None or value.shape is None or not value.shape.is_static():
        raise ValueError(f"its tensor {value and value.name} has no fixed shape")
    return value.shape.numpy()


def _source(value: ir.Value | None) -> ir.Value:
    assert value is not None
    producer = value.producer()
    return _source(producer.inputs[0]) if producer is not None and producer.op_type in _PASS_ON else value
