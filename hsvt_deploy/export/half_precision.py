"""An ONNX graph with its dense work in float16.

Inputs, outputs, state, circuits and whatever follows the last weights (the boxes' pixel positions)
stay float32. The stock converters rename the tensors beside an excluded node, and the bundle is
wired by those names.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from hsvt_deploy.errors import InputError

_HEAVY = ("Conv", "MatMul", "Gemm")
_FIRST_INPUT_ONLY = ("Resize",)  # its scales are float32 by definition


def in_half_precision(model: onnx.ModelProto, borders: list[tuple[str, str]]) -> onnx.ModelProto:
    """`borders` are the (input, output) tensors of the circuits."""
    model = onnx.shape_inference.infer_shapes(model)
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
    ports = [*graph.input, *graph.value_info, *graph.output]
    floats = {port.name for port in ports if port.type.tensor_type.elem_type == TensorProto.FLOAT} | constants.keys()
    in_half, nodes = _half_nodes(graph, borders), []
    available = {(name, False) for name in (*constants, *(port.name for port in graph.input))}

    def supply(name: str, half: bool) -> str:
        if (name, half) not in available:
            available.add((name, half))
            if name in constants:
                graph.initializer.append(numpy_helper.from_array(_halved(constants[name]), _named(name, True)))
            else:
                kind = TensorProto.FLOAT16 if half else TensorProto.FLOAT
                nodes.append(helper.make_node("Cast", [_named(name, not half)], [_named(name, half)], to=kind))
        return _named(name, half)

    for number, node in enumerate(graph.node):
        half = number in in_half
        for position, name in enumerate(node.input):
            if name in floats:
                node.input[position] = supply(name, half and not (position and node.op_type in _FIRST_INPUT_ONLY))
        available |= {(name, half) for name in node.output}
        node.output[:] = [_named(name, half and name in floats) for name in node.output]
        nodes.append(node)
    for port in graph.output:
        supply(port.name, False)
    used = {name for node in nodes for name in node.input}
    kept = [tensor for tensor in graph.initializer if tensor.name in used]
    model.graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, kept))
    return model


def _named(name: str, half: bool) -> str:
    return f"{name}.fp16" if half else name


def _halved(tensor: TensorProto) -> np.ndarray:
    values = numpy_helper.to_array(tensor)
    if np.abs(values).max(initial=0) > np.finfo(np.float16).max:
        raise InputError(f"option precision: the weights {tensor.name} are too large for fp16")
    return values.astype(np.float16)


def _half_nodes(graph: onnx.GraphProto, borders: list[tuple[str, str]]) -> set[int]:
    """The numbers of the nodes outside circuits that lead to a matrix product without crossing one."""
    entries, exits = {entry for entry, _ in borders}, {exit_ for _, exit_ in borders}
    wanted: set[str] = set()
    found, in_circuit = set(), False
    for number, node in reversed(list(enumerate(graph.node))):
        in_circuit = node.output[0] in exits or (in_circuit and node.output[0] not in entries)
        if in_circuit or node.output[0] in entries:
            continue
        if (node.op_type in _HEAVY or wanted & set(node.output)) and node.op_type != "Cast":
            found.add(number)
            wanted |= set(node.input)
    return found
