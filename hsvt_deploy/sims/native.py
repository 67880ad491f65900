"""The native engine: event-driven, in that a synapse costs nothing until its input is not zero."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hsvt_deploy.bundle.manifest import Shape
from hsvt_deploy.sims import kernels
from hsvt_deploy.sims.network import Node
from hsvt_deploy.sims.operations import Convolution, Flatten, Neurons, Scale, renumbered
from hsvt_deploy.sims.simulator import Layer, NodeByNode

_CACHE_LINE = 64


def aligned_empty(shape: tuple[int, ...]) -> np.ndarray:
    """Float32 that starts on a cache line. NumPy's own does not, which halves the rate of wide loads."""
    size = 4 * int(np.prod(shape))
    raw = np.empty(size + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return raw[start : start + size].view(np.float32).reshape(shape)


class SparseConvolution:
    def __init__(self, convolution: Convolution, shape: Shape) -> None:
        by_input = convolution.weight.transpose(2, 3, 1, 0)
        self._weights = aligned_empty(by_input.shape)
        self._weights[...] = by_input
        self._bias = convolution.bias
        self._geometry = np.array([convolution.stride, convolution.padding, convolution.dilation])
        self._out = aligned_empty(shape)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        kernels.convolve(x, self._weights, self._bias, self._geometry, self._out)
        return self._out


class _Neurons(Layer[np.ndarray]):
    def __init__(self, neurons: Neurons, shape: Shape) -> None:
        self._neurons = neurons
        threshold = np.inf if neurons.threshold is None else neurons.threshold
        values = neurons.decay, neurons.gain, (1 - neurons.decay) * neurons.rest, threshold, neurons.reset
        # All numbers or all arrays, so that the kernel is compiled in two forms at most.
        uniform = not any(map(np.ndim, values))
        self._parameters: list[Any] = [
            np.float32(value) if uniform else np.broadcast_to(value, shape).astype(np.float32).ravel()
            for value in values
        ]
        self._potential, self._current = aligned_empty(shape), np.zeros(shape, np.float32)
        self.load(None)

    def __call__(self, current: np.ndarray) -> np.ndarray:
        if self._neurons.current_decay is not None:
            current = self._current = np.float32(self._neurons.current_decay) * self._current + current
        spikes = np.empty(self._potential.shape, np.uint8)
        kernels.fire(current.ravel(), self._potential.ravel(), spikes.ravel(), *self._parameters)
        return self._potential.copy() if self._neurons.threshold is None else spikes

    def load(self, potential: np.ndarray | None) -> None:
        self._potential[...] = self._neurons.rest if potential is None else potential
        if self._neurons.current_decay is not None:
            self._current[...] = 0


class NativeSimulator(NodeByNode[np.ndarray]):
    """Spikes travel as uint8, everything else as float32."""

    def build(self, node: Node) -> Callable[[np.ndarray], np.ndarray]:
        match operation := node.operation:
            case Convolution():
                return SparseConvolution(operation, node.shape)
            case Neurons():
                return _Neurons(operation, node.shape)
            case Scale():
                factor = operation.factor.astype(np.float32)
                return lambda x: x * factor
            case Flatten():
                return lambda x: renumbered(x, node.shape)
        return lambda x: x

    def from_numpy(self, array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array, np.float32)

    def to_numpy(self, array: np.ndarray) -> np.ndarray:
        return array
