"""Runs every partition on the reference's input, so that rounding errors cannot accumulate between partitions.

A partition carries its own state, so that losing it shows. It gets the reference's state again after a spike flips,
and every few frames, before rounding errors in the potentials can grow.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from hsvt_deploy.analysis.findings import Finding, FrameRef
from hsvt_deploy.analysis.tolerance import Tolerance
from hsvt_deploy.bundle.folder import Bundle
from hsvt_deploy.bundle.manifest import PREDICTIONS, AnnPartition
from hsvt_deploy.cosimulation.agreement import (
    circuit_agreement,
    compare_predictions,
    compare_values,
    dump_finding,
    earlier_finding,
)
from hsvt_deploy.cosimulation.reference import ReferenceRun, ReferenceStep
from hsvt_deploy.errors import InputError, reading
from hsvt_deploy.runtime.runs import SessionMaker, check_ports
from hsvt_deploy.runtime.session import Session, Shapes, Tensors, check_shapes
from hsvt_deploy.sims.simulator import Simulator
from hsvt_deploy.tracing.circuits import TracedCircuit

WHOLE_MODEL = "model"
"""The partition that a finding names for the dense layers of the whole model's file."""

_FRAMES_BETWEEN_RESTORES = 16
_COMPUTED = "computed."


class IsolationStats:
    """What one isolation saw on some recordings."""

    def __init__(self, circuits: Iterable[TracedCircuit], tolerance: Tolerance) -> None:
        self.tolerance = tolerance
        self.agreements = {circuit.ports.name: circuit_agreement(circuit, tolerance) for circuit in circuits}
        self.dense_fault: Finding | None = None
        """Only the first is kept, because the residual stream carries an error on into sound partitions."""

    def emptied(self) -> "IsolationStats":
        return IsolationStats((each.circuit for each in self.agreements.values()), self.tolerance)

    def dump(self) -> dict[str, Any]:
        agreements = {name: agreement.dump() for name, agreement in self.agreements.items()}
        return {"agreements": agreements, "dense_fault": dump_finding(self.dense_fault)}

    def add(self, dumped: dict[str, Any]) -> None:
        for name, agreement in self.agreements.items():
            agreement.add(dumped["agreements"][name])
        self.dense_fault = earlier_finding(self.dense_fault, dumped["dense_fault"])

    def findings(self) -> list[Finding]:
        """Return the first sign of the fault in each partition that has one."""
        return [*filter(None, [self.dense_fault, *(agreement.fault() for agreement in self.agreements.values())])]

    def mismatch_faults(self) -> list[str]:
        agreements, allowed = self.agreements.values(), self.tolerance.spike_mismatch
        mismatch = sum(each.flipped for each in agreements) / max(sum(each.compared for each in agreements), 1)
        if allowed is None or mismatch <= allowed:
            return []
        worst = max(agreements, key=lambda each: each.flipped).name
        return [f"{mismatch:.2g} of the neuron steps differ in isolation, most in {worst} (allowed: {allowed:g})"]


class Isolation(ABC):
    def __init__(self, circuits: Iterable[TracedCircuit], tolerance: Tolerance) -> None:
        self.stats = IsolationStats(circuits, tolerance)

    @abstractmethod
    def step(self, expected: ReferenceStep, frame: FrameRef) -> None: ...

    @abstractmethod
    def _reset(self) -> None: ...

    @abstractmethod
    def _restore(self, circuit: TracedCircuit, state: Tensors) -> bool:
        """Give one circuit the reference's state. Return False if that cannot be done."""

    def load_state(self, state: Tensors) -> bool:
        """Return False if a circuit whose output depends on its state cannot take it."""
        circuits = [agreement.circuit for agreement in self.stats.agreements.values()]
        return all([self._restore(each, state) or each.network.stateless for each in circuits])  # noqa: C419

    def start(self, stats: IsolationStats, state: Tensors | None) -> None:
        """Count the following steps in `stats`. They start from the reference's `state`, or from rest."""
        self.stats = stats
        for agreement in stats.agreements.values():
            agreement.diverged[...] = False
        if state is None:
            self._reset()
        else:
            self.load_state(state)

    def findings(self) -> list[Finding]:
        return self.stats.findings()

    def _compare(
        self, name: str, spikes: dict[str, np.ndarray], output: np.ndarray, expected: ReferenceStep, frame: FrameRef
    ) -> None:
        agreement = self.stats.agreements[name]
        circuit, flipped_before = agreement.circuit, agreement.flipped
        for layer, fired in expected.spikes[name].items():
            agreement.compare_layer(layer, spikes[layer], fired, expected.potentials[name][layer], frame)
        agreement.compare_output(output, expected.tensors[circuit.ports.output][0], frame)
        due = agreement.flipped > flipped_before or (frame.frame + 1) % _FRAMES_BETWEEN_RESTORES == 0
        if due and (self._restore(circuit, expected.state) or circuit.network.stateless):
            agreement.diverged[...] = False


class SimulatorIsolation(Isolation):
    """Isolates the SNN partitions on one kind of simulator."""

    def __init__(self, reference: ReferenceRun, simulators: Mapping[str, Simulator], tolerance: Tolerance) -> None:
        super().__init__((reference.circuits[name] for name in simulators), tolerance)
        self._simulators = simulators

    def step(self, expected: ReferenceStep, frame: FrameRef) -> None:
        for name, simulator in self._simulators.items():
            output = simulator.step(expected.tensors[self.stats.agreements[name].circuit.ports.input][0])
            self._compare(name, simulator.spikes(), output, expected, frame)

    def _reset(self) -> None:
        for simulator in self._simulators.values():
            simulator.reset()

    def _restore(self, circuit: TracedCircuit, state: Tensors) -> bool:
        return self._simulators[circuit.ports.name].load_state(circuit.simulator_state(state.__getitem__))


class OnnxIsolation(Isolation):
    """Isolates the whole model's file or the ANN partitions, by feeding in the reference's tensors at each circuit."""

    def __init__(
        self, bundle: Bundle, whole: bool, reference: ReferenceRun, tolerance: Tolerance, maker: SessionMaker
    ) -> None:
        manifest = bundle.manifest
        self._sessions: dict[str, Session] = {}
        self._owners: dict[str, Session] = {}
        self._input_shape = manifest.input_shape
        for partition in (
            [AnnPartition(name=WHOLE_MODEL, file=manifest.whole_model)] if whole else manifest.ann_partitions
        ):
            path = bundle.path(partition.file)
            ports, model = _split_at_borders(path, reference.border_shapes)
            if not whole:
                check_ports(path, ports, partition)
            session = self._sessions[partition.name] = maker.open(path, model=model)
            check_shapes(path, session.state_shapes, reference.state_shapes)
            check_shapes(path, session.inputs, self._shapes_so_far() | reference.border_shapes)
            for circuit in manifest.circuits:
                if _COMPUTED + circuit.output in session.outputs:
                    self._owners[circuit.name] = session
                    for name in sorted({*reference.circuits[circuit.name].state_names} - ports):
                        raise InputError(f"{path}: does not fit the bundle; it has no input {name}")
        placed = set() if whole else {partition.name for partition in manifest.snn_partitions}
        self._dense_ends = [circuit.input for circuit in manifest.circuits] + [manifest.output_name]
        computed = {name.removeprefix(_COMPUTED) for name in self._shapes_so_far()}
        needed = {*self._dense_ends, *(each.output for each in manifest.circuits if each.name not in placed)}
        for name in sorted(needed - computed):
            raise InputError(f"{path if whole else bundle.folder}: does not fit the model; it lacks {name}")
        super().__init__((reference.circuits[name] for name in self._owners), tolerance)

    def _shapes_so_far(self) -> Shapes:
        return {name: shape for session in self._sessions.values() for name, shape in session.outputs.items()}

    def step(self, expected: ReferenceStep, frame: FrameRef) -> None:
        tensors = dict(expected.tensors)
        for partition, session in self._sessions.items():
            results = session.step(tensors)
            tensors = results | tensors  # Where the reference has a tensor, it stays.
            for name in self._dense_ends:
                computed = results.get(_COMPUTED + name, results.get(name))
                if computed is not None:
                    check_shapes(session.path, {name: computed.shape}, {name: expected.tensors[name].shape})
                    if not expected.has_tie_in_onnx:
                        self._compare_dense(partition, name, computed, expected.tensors[name], frame)
        for name, session in self._owners.items():
            circuit = self.stats.agreements[name].circuit
            output = tensors[_COMPUTED + circuit.ports.output][0]
            self._compare(name, circuit.spikes_in(session.read_state), output, expected, frame)
        if expected.has_tie_in_onnx:
            self.load_state(expected.state)

    def _compare_dense(
        self, partition: str, name: str, found: np.ndarray, expected: np.ndarray, frame: FrameRef
    ) -> None:
        if self.stats.dense_fault:
            return
        compared = found[0], expected[0], frame, self.stats.tolerance.dense_error
        if name == PREDICTIONS:
            self.stats.dense_fault = compare_predictions(partition, *compared, longest_side=max(self._input_shape[1:]))
        else:
            self.stats.dense_fault = compare_values(partition, name, *compared)

    def load_state(self, state: Tensors) -> bool:
        for session in self._sessions.values():
            for name in session.state_shapes:
                session.write_state(name, state[name])
        return True

    def _reset(self) -> None:
        for session in self._sessions.values():
            session.reset()

    def _restore(self, circuit: TracedCircuit, state: Tensors) -> bool:
        for name in circuit.state_names:
            self._owners[circuit.ports.name].write_state(name, state[name])
        return True


def _split_at_borders(path: Path, borders: Shapes) -> tuple[set[str], bytes]:
    """Split each border that the file both computes and reads into an output `computed.NAME` and an input `NAME`.

    Returns the names of the file's own inputs and outputs, and the changed model.
    """
    with reading(path, "ONNX model"):
        model = ir.load(path)
        graph = model.graph
        ports = {value.name or "" for value in (*graph.inputs, *graph.outputs) if not value.is_initializer()}
        for value in [value for node in graph for value in node.outputs if value.name in borders and value.uses()]:
            fed = ir.val(value.name, ir.DataType.FLOAT, borders[value.name or ""])
            value.name, value.type, value.shape = f"{_COMPUTED}{value.name}", fed.type, fed.shape
            for node, index in value.uses():
                node.replace_input_with(index, fed)
            graph.inputs.append(fed)
            graph.outputs.append(value)
        return ports, ir.to_proto(model).SerializeToString()
