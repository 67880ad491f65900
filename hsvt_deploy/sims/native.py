"""The native engine: event-driven, in that a synapse costs nothing until its input is not zero."""

from collections.abc import Callable

import numpy as np

from hsvt_deploy.bundle.manifest import Shape
from hsvt_deploy.sims.engine import spike_kernels as kernels
from hsvt_deploy.sims.engine.memory import aligned_copy, aligned_zeros
from hsvt_deploy.sims.engine.threads import engine_threads
from hsvt_deploy.sims.network import Node
from hsvt_deploy.sims.operations import Convolution, Flatten, Neurons, Scale, renumbered
from hsvt_deploy.sims.simulator import Layer, NodeByNode


class SparseConvolution:
    def __init__(self, convolution: Convolution, shape: Shape) -> None:
        self._weights, self._bias = aligned_copy(convolution.weight.transpose(2, 3, 1, 0)), convolution.bias
        self._threads = engine_threads()
        self._geometry = np.array([convolution.stride, convolution.padding, convolution.dilation])
        self.out = aligned_zeros(shape)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        kernels.convolve(self._threads, x, self._weights, self._bias, self._geometry, self.out)
        return self.out


class _Neurons(Layer[np.ndarray]):
    def __init__(self, neurons: Neurons, shape: Shape) -> None:
        self._neurons = neurons
        threshold = np.inf if neurons.threshold is None else neurons.threshold
        values = neurons.decay, neurons.gain, (1 - neurons.decay) * neurons.rest, threshold, neurons.reset
        # All numbers or all arrays, so that the kernel is compiled in two forms at most.
        uniform = not any(map(np.ndim, values))
        rows = values if uniform else [np.broadcast_to(value, shape).ravel() for value in values]
        self._parameters, self._threads = np.array(rows, np.float32), engine_threads()
        self._potential, self._current = aligned_zeros(shape), np.zeros(shape, np.float32)
        self.load(None)

    def __call__(self, current: np.ndarray) -> np.ndarray:
        if self._neurons.current_decay is not None:
            current = self._current = np.float32(self._neurons.current_decay) * self._current + current
        spikes = np.empty(self._potential.shape, np.uint8)
        kernels.fire(self._threads, current.ravel(), self._potential.ravel(), spikes.ravel(), self._parameters)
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

    def output_buffer(self) -> np.ndarray | None:
        link, *others = self.network.output.links
        last = self._functions[link.source]
        return last.out if isinstance(last, SparseConvolution) and not others else None

    def from_numpy(self, array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array, np.float32)

    def to_numpy(self, array: np.ndarray) -> np.ndarray:
        return array
