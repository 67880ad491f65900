"""Run a bundle with onnxruntime, nir and Norse alone: python run_bundle.py BUNDLE HISTOGRAMS.npy PREDICTIONS.npy

HISTOGRAMS is (frames, 20, height, width). PREDICTIONS is (frames, anchors, 5 + classes): centre, size, objectness and
class probabilities, before non-maximum suppression. docs/bundle.md describes both.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import nir
import norse.torch
import numpy as np
import onnxruntime
import torch

Tensors = dict[str, np.ndarray]
Partition = Callable[[Tensors], Tensors]


def ann_partition(path: Path) -> Partition:
    session = onnxruntime.InferenceSession(path)
    inputs, outputs = session.get_inputs(), [port.name for port in session.get_outputs()]
    state = {port.name: np.zeros(port.shape, np.float32) for port in inputs if port.name.startswith("state.")}

    def step(tensors: Tensors) -> Tensors:
        feed = {port.name: (tensors | state)[port.name] for port in inputs}
        results = dict(zip(outputs, session.run(outputs, feed), strict=True))
        state.update({name: results[f"next_{name}"] for name in state})
        return results

    return step


def snn_partition(path: Path, source: str, target: str) -> Partition:
    graph = nir.read(path)
    module, state = norse.torch.from_nir(graph, dt=graph.metadata["dt"]), None

    @torch.no_grad()
    def step(tensors: Tensors) -> Tensors:
        nonlocal state
        # Channels come last between partitions, and first in NIR.
        output, state = module(torch.from_numpy(tensors[source]).permute(0, 3, 1, 2), state)
        return {target: output.permute(0, 2, 3, 1).contiguous().numpy()}

    return step


def run_bundle(folder: Path, histograms: np.ndarray) -> np.ndarray:
    """One recording, from a state of rest."""
    partitions = [
        ann_partition(folder / each["file"])
        if each["kind"] == "ann"
        else snn_partition(folder / each["file"], each["input"], each["output"])
        for each in json.loads((folder / "manifest.json").read_bytes())["partitions"]
    ]
    predictions = []
    for histogram in histograms:
        tensors = {"histogram": histogram[None].astype(np.float32)}
        for step in partitions:
            tensors |= step(tensors)
        predictions.append(tensors["predictions"][0])
    return np.stack(predictions)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    np.save(sys.argv[3], run_bundle(Path(sys.argv[1]), np.load(sys.argv[2], mmap_mode="r")))
