"""Ways to run a bundle from its own files: all in ONNX, or with its SNN partitions on a simulator."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from hsvt_deploy.bundle.folder import Bundle
from hsvt_deploy.bundle.manifest import HISTOGRAM, PREDICTIONS, AnnPartition, Circuit, Manifest, SnnPartition
from hsvt_deploy.errors import InputError
from hsvt_deploy.events.histogram import Histogram
from hsvt_deploy.sims.network import Network, read_network
from hsvt_deploy.sims.onnx_session import OnnxSession, Tensors, check_shapes
from hsvt_deploy.sims.registry import simulator_kind
from hsvt_deploy.sims.simulator import Simulator
from hsvt_deploy.spec import HISTOGRAM_CHANNELS

Spikes = dict[str, dict[str, np.ndarray]]
"""By circuit, then by layer: which neurons fired, (height, width, channels)."""


class Run(ABC):
    """The whole detector, with the state of one recording."""

    @abstractmethod
    def step(self, histogram: Histogram) -> np.ndarray:
        """The predictions for the next window, (anchors, 5 + classes)."""

    @abstractmethod
    def spikes(self) -> Spikes:
        """Of the last step, for every SNN partition."""

    @abstractmethod
    def reset(self) -> None:
        """Start a new recording."""

    def saturations(self) -> int | None:
        """How many values were clipped to fit an integer's width so far. None in floating point."""
        return None


def spikes_in_state(circuit: Circuit, state: Tensors) -> dict[str, np.ndarray]:
    """The checkpoint and ONNX keep potentials from before the reset, which show who fired."""
    spiking = (layer for layer in circuit.layers if layer.threshold is not None)
    return {layer.name: state[circuit.state_name(layer)][0] > np.float32(layer.threshold) for layer in spiking}


def border_shapes(manifest: Manifest) -> dict[str, tuple[int, ...]]:
    """The shapes that the manifest fixes: the histogram's, and those at both ends of each circuit."""
    width, height = manifest.spec.input_size
    shapes: dict[str, tuple[int, ...]] = {HISTOGRAM: (1, HISTOGRAM_CHANNELS, height, width)}
    for circuit in manifest.circuits:
        shapes |= {circuit.input: (1, *circuit.input_shape), circuit.output: (1, *circuit.output_shape)}
    return shapes


def read_networks(bundle: Bundle) -> dict[str, Network]:
    """The graph of each SNN partition, checked against the manifest."""
    networks = {}
    for partition in bundle.manifest.snn_partitions:
        bundle.require("nir", "a simulator")
        network, circuit = read_network(bundle.path(partition.file)), bundle.manifest.circuit(partition.name)
        stated = {"input": circuit.input_shape, "output": circuit.output_shape}
        stated |= {layer.name: layer.shape for layer in circuit.layers}
        found = {"input": network.input.shape, "output": network.output.shape}
        found |= {name: node.shape for name, node in network.nodes.items() if node.has_state}
        check_shapes(network.path, dict(found), dict(stated))
        for name in sorted(stated.keys() - found.keys()):
            raise InputError(f"{network.path}: does not fit the bundle; it has no neurons named {name}")
        networks[partition.name] = replace(network, scales=partition.scales)
    return networks


def start_simulators(name: str, networks: dict[str, Network], stack: ExitStack) -> dict[str, Simulator]:
    """One simulator for each network. `stack` closes them."""
    build = simulator_kind(name).load()
    return {partition: stack.enter_context(build(network)) for partition, network in networks.items()}


class WholeOnnxRun(Run):
    def __init__(self, bundle: Bundle) -> None:
        bundle.require("onnx", "the onnx run")
        self._manifest = bundle.manifest
        self._session = OnnxSession(bundle.path(bundle.manifest.whole_model))
        check_shapes(self._session.path, self._session.inputs, border_shapes(bundle.manifest))

    def step(self, histogram: Histogram) -> np.ndarray:
        return self._session.step({HISTOGRAM: histogram[None].astype(np.float32)})[PREDICTIONS][0]

    def spikes(self) -> Spikes:
        circuits = (self._manifest.circuit(partition.name) for partition in self._manifest.snn_partitions)
        return {circuit.name: spikes_in_state(circuit, self._session.state) for circuit in circuits}

    def reset(self) -> None:
        self._session.reset()


class HybridRun(Run):
    """ONNX Runtime and one simulator for each SNN partition, taking turns within every window."""

    def __init__(self, bundle: Bundle, simulators: dict[str, Simulator]) -> None:
        bundle.require("onnx", "running the detector")
        self.simulators = simulators
        self._partitions = bundle.manifest.partitions
        self._sessions: dict[str, OnnxSession] = {}
        shapes = border_shapes(bundle.manifest)
        for partition in bundle.manifest.ann_partitions:
            session = self._sessions[partition.name] = OnnxSession(bundle.path(partition.file))
            _check_ports(session, partition)
            shapes = session.outputs | shapes
            check_shapes(session.path, session.inputs | session.outputs, shapes)

    def step(self, histogram: Histogram) -> np.ndarray:
        tensors = {HISTOGRAM: histogram[None].astype(np.float32)}
        for partition in self._partitions:
            if isinstance(partition, SnnPartition):
                tensors[partition.output] = self.simulators[partition.name].step(tensors[partition.input][0])[None]
            else:
                tensors |= self._sessions[partition.name].step(tensors)
        return tensors[PREDICTIONS][0]

    def spikes(self) -> Spikes:
        return {name: simulator.spikes() for name, simulator in self.simulators.items()}

    def reset(self) -> None:
        for session in self._sessions.values():
            session.reset()
        for simulator in self.simulators.values():
            simulator.reset()

    def saturations(self) -> int | None:
        counts = [count for simulator in self.simulators.values() if (count := simulator.saturations()) is not None]
        return sum(counts) if counts else None


@contextmanager
def open_run(bundle: Bundle, sim: str = "native", device: str = "auto") -> Iterator[Run]:
    """The detector with its SNN partitions on the simulator `sim` or, for "onnx", all in ONNX Runtime."""
    if sim.lower() == "onnx":
        yield WholeOnnxRun(bundle)
        return
    with ExitStack() as stack:
        yield HybridRun(bundle, start_simulators(sim.lower(), read_networks(bundle), stack))


def _check_ports(session: OnnxSession, partition: AnnPartition) -> None:
    for name in sorted({*session.inputs, *session.state, *session.outputs} ^ {*partition.inputs, *partition.outputs}):
        raise InputError(f"{session.path}: does not fit the bundle; it and the manifest disagree on the tensor {name}")
