"""What every simulator offers. Arrays are NumPy's, (height, width, channels)."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import reduce
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from hsvt_deploy.sims.network import Link, Network, Node

Array = TypeVar("Array")


class LayerState(NamedTuple):
    potential: np.ndarray
    """After the reset, in the NIR node's units."""
    output: np.ndarray
    """The last step's spikes, or the potential again for a layer that does not spike."""


class Simulator(ABC):
    """One NIR graph and its state. It starts at rest."""

    device = "cpu"

    def __init__(self, network: Network) -> None:
        self.network = network

    @abstractmethod
    def step(self, x: np.ndarray) -> np.ndarray:
        """Advance by one time step. The float32 result is valid until the next call."""

    @abstractmethod
    def spikes(self) -> dict[str, np.ndarray]:
        """For each spiking node, which neurons fired in the last step."""

    @abstractmethod
    def reset(self) -> None:
        """Return to rest."""

    def load_state(self, state: dict[str, LayerState]) -> bool:
        """Take over another's state, by node. False if this simulator cannot."""
        return False

    def output_buffer(self) -> np.ndarray | None:
        """The one array that every step returns, if there is such, so that it can be read in place."""
        return None

    def saturations(self) -> int | None:
        """How many values were clipped to fit an integer's width so far. None in floating point."""
        return None

    def close(self) -> None:  # noqa: B027 (most simulators hold nothing but memory)
        """End any processes."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Layer(ABC, Generic[Array]):
    """A node with state, in a simulator that runs node by node."""

    @abstractmethod
    def __call__(self, current: Array) -> Array: ...

    @abstractmethod
    def load(self, potential: np.ndarray | None) -> None:
        """Set the potential; with None, return to rest."""


class NodeByNode(Simulator, Generic[Array]):
    """Runs the nodes in order within this process. A subclass builds each node in its own library."""

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self._functions = {name: self.build(node) for name, node in network.nodes.items()}
        self._outputs: dict[str, Any] = {}

    @abstractmethod
    def build(self, node: Node) -> Callable[[Array], Array]:
        """The node's function; a `Layer` if it has state."""

    @abstractmethod
    def from_numpy(self, array: np.ndarray) -> Array: ...

    @abstractmethod
    def to_numpy(self, array: Array) -> np.ndarray: ...

    def step(self, x: np.ndarray) -> np.ndarray:
        previous = self._outputs
        outputs: dict[str, Any] = {}
        for name, node in self.network.nodes.items():
            values = [self._last(link, previous) if link.delayed else outputs[link.source] for link in node.links]
            outputs[name] = self._functions[name](reduce(operator.add, values) if values else self.from_numpy(x))
        self._outputs = outputs
        return self.to_numpy(outputs[self.network.output.name]).astype(np.float32, copy=False)

    def _last(self, link: Link, previous: dict[str, Any]) -> Array:
        if link.source in previous:
            return previous[link.source]
        return self.from_numpy(np.zeros(self.network.nodes[link.source].shape, np.float32))

    def spikes(self) -> dict[str, np.ndarray]:
        return {
            name: self.to_numpy(self._outputs[name]) > 0 for name, node in self.network.nodes.items() if node.spikes
        }

    def reset(self) -> None:
        self._outputs = {}
        for function in self._functions.values():
            if isinstance(function, Layer):
                function.load(None)

    def load_state(self, state: dict[str, LayerState]) -> bool:
        for name, (potential, output) in state.items():
            layer = self._functions[name]
            assert isinstance(layer, Layer)
            layer.load(potential)
            self._outputs[name] = self.from_numpy(output.astype(np.float32))
        return True
