"""Cutting an ONNX graph around the circuits that run elsewhere."""

import onnx
from onnx.utils import Extractor


def cut_around(model: onnx.ModelProto, borders: list[tuple[str, str]]) -> list[onnx.ModelProto]:
    """The graphs before, between and after the circuits, given as (input, output) tensors in running order.

    It knows nothing of HsVT. Whatever crosses a cut, such as a residual stream or an earlier
    stage's features, becomes an output of one graph and an input of a later one.
    """
    entries, exits = {entry for entry, _ in borders}, {exit_ for _, exit_ in borders}
    pieces: list[list[onnx.NodeProto]] = [[]]
    in_circuit = False
    for node in model.graph.node:
        if not in_circuit:
            pieces[-1].append(node)
        if node.output[0] in entries:
            in_circuit = True
        elif node.output[0] in exits:
            in_circuit = False
            pieces.append([])

    constants = {tensor.name for tensor in model.graph.initializer} | {""}
    made = [[name for node in piece for name in node.output] for piece in pieces]
    needed = [
        list(dict.fromkeys(name for node in piece for name in node.input if name not in own))
        for piece, own in zip(pieces, (constants.union(names) for names in made), strict=True)
    ]
    wanted = entries.union(*needed, (output.name for output in model.graph.output))
    extractor = Extractor(model)
    return [
        extractor.extract_model(inputs, [name for name in outputs if name in wanted])
        for inputs, outputs in zip(needed, made, strict=True)
    ]
