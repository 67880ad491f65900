"""Compares one partition with the reference, frame by frame, on the reference's input."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from hsvt_deploy.analysis.findings import Finding, FrameRef, earliest
from hsvt_deploy.analysis.tolerance import Tolerance
from hsvt_deploy.bundle.manifest import PREDICTION_COLUMNS
from hsvt_deploy.tracing.circuits import TracedCircuit

_CHANCE_DEVIATIONS = 2
"""A count of n spikes gets this many times the root of n + 1 as extra room, which matters only where n is small."""


def compare_values(
    partition: str, layer: str, found: np.ndarray, expected: np.ndarray, frame: FrameRef | None, allowed: float
) -> Finding | None:
    """Return a finding if the RMS of the difference is more than `allowed` of the reference's. Channels come last."""
    with np.errstate(all="ignore"):
        difference = found - expected
        error = math.sqrt(np.square(difference).mean() / max(np.square(expected).mean(), 1e-12))
    if error <= allowed:
        return None
    neuron = _channel_first(int(np.abs(difference).argmax()), difference.shape)
    what = (
        f"the values are off by {error:.2g} of their RMS, most at {neuron}, "
        f"which rounding does not explain (allowed: {allowed:g})"
    )
    return Finding(partition=partition, layer=layer, moment=frame, neuron=neuron, what=what)


def compare_predictions(
    partition: str, found: np.ndarray, expected: np.ndarray, frame: FrameRef | None, allowed: float, longest_side: int
) -> Finding | None:
    """Compare a detector's boxes and probabilities apart, because pixels would hide any error in the probabilities.

    Sizes count up to the frame's `longest_side`. An anchor that never matched a label in training can predict a size
    thousands of times that, which would hide the errors of all other boxes and magnify its own rounding.
    """
    found, expected = found.copy(), expected.copy()
    for sizes in found[:, 2:4], expected[:, 2:4]:
        np.minimum(sizes, longest_side, out=sizes)
    findings = (
        compare_values(partition, part, found[:, columns], expected[:, columns], frame, allowed)
        for part, columns in PREDICTION_COLUMNS.items()
    )
    return next(filter(None, findings), None)


def dump_finding(finding: Finding | None) -> dict[str, Any] | None:
    return None if finding is None else finding.model_dump(mode="json")


def earlier_finding(own: Finding | None, dumped: dict[str, Any] | None) -> Finding | None:
    return earliest([own, None if dumped is None else Finding.model_validate(dumped)])


def _channel_first(index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    *position, channel = map(int, np.unravel_index(index, shape))
    return channel, *position


@dataclass
class CircuitAgreement:
    """A flipped spike causes later differences at its position, so only a position's first flip is judged."""

    circuit: TracedCircuit
    tolerance: Tolerance
    compared: int = 0
    flipped: int = 0
    first_flip: Finding | None = None
    first_fault: Finding | None = None

    def __post_init__(self) -> None:
        self.name, self._pointwise = self.circuit.ports.name, self.circuit.network.pointwise
        self.diverged = np.zeros(self.circuit.network.output.shape[:2], bool)
        """The positions whose state is no longer the reference's. Restoring the state clears it."""

    def compare_layer(
        self, layer: str, fired: np.ndarray, expected: np.ndarray, potential: np.ndarray, frame: FrameRef
    ) -> None:
        """`expected` and `potential` are the reference's, before its reset. Layers must come in running order."""
        differs = fired != expected
        self.compared += differs.size
        if count := int(np.count_nonzero(differs)):
            self.flipped += count
            self._judge(layer, differs, potential, frame)

    def _judge(self, layer: str, differs: np.ndarray, potential: np.ndarray, frame: FrameRef) -> None:
        if self._pointwise:
            flips = np.flatnonzero(differs & ~self.diverged[..., None])
            self.diverged |= differs.any(axis=2)
        else:  # A flip spreads to its neighbours.
            flips = np.flatnonzero(differs & ~self.diverged.any())
            self.diverged[...] = True
        if self.first_fault or not len(flips):
            return
        thresholds = self.circuit.thresholds[layer].flat[flips]
        excess = (potential.flat[flips] - thresholds) / np.where(thresholds == 0, 1, np.abs(thresholds))
        worst = np.abs(excess).argmax()
        neuron, distance = _channel_first(flips[worst], potential.shape), float(abs(excess[worst]))
        explained = distance <= self.tolerance.flip_distance
        did, side = ("stayed silent", "above") if excess[worst] > 0 else ("fired", "below")
        flip = Finding(
            partition=self.name,
            layer=layer,
            moment=frame,
            neuron=neuron,
            distance=distance,
            explained_by_rounding=explained,
            what=f"the neuron {neuron} {did} though the reference was {distance:.2g} thresholds {side} its "
            f"threshold, which rounding {'explains' if explained else 'does not explain'}",
        )
        self.first_flip = self.first_flip or flip
        self.first_fault = None if explained else flip

    def compare_output(self, found: np.ndarray, expected: np.ndarray, frame: FrameRef) -> None:
        if self.diverged.any():
            found = np.where(self.diverged[..., None], expected, found)
        self.first_fault = self.first_fault or self._compare_values(found, expected, frame)

    def _compare_values(self, found: np.ndarray, expected: np.ndarray, frame: FrameRef | None) -> Finding | None:
        last_node = self.circuit.network.output.links[0].source
        return compare_values(self.name, last_node, found, expected, frame, self.tolerance.output_error)

    def dump(self) -> dict[str, Any]:
        findings = {"first_flip": dump_finding(self.first_flip), "first_fault": dump_finding(self.first_fault)}
        return {"compared": self.compared, "flipped": self.flipped, **findings}

    def add(self, dumped: dict[str, Any]) -> None:
        """Add what was seen on other recordings."""
        self.compared += dumped["compared"]
        self.flipped += dumped["flipped"]
        self.first_flip = earlier_finding(self.first_flip, dumped["first_flip"])
        self.first_fault = earlier_finding(self.first_fault, dumped["first_fault"])

    def fault(self) -> Finding | None:
        return self.first_fault


@dataclass
class CountAgreement(CircuitAgreement):
    """Integer arithmetic moves spikes by a step here and there but keeps their number, so this compares counts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        network = self.circuit.network
        self._surplus = {node.name: np.zeros(node.shape, np.int32) for node in network.spiking_nodes}
        """Each neuron's spikes less the reference's."""
        self._expected: Counter[str] = Counter()
        self._output_sums = np.zeros((2, *network.output.shape))
        self._frames = 0

    def compare_layer(
        self, layer: str, fired: np.ndarray, expected: np.ndarray, potential: np.ndarray, frame: FrameRef
    ) -> None:
        self._expected[layer] += int(np.count_nonzero(expected))
        super().compare_layer(layer, fired, expected, potential, frame)

    def _judge(self, layer: str, differs: np.ndarray, potential: np.ndarray, frame: FrameRef) -> None:
        flips = np.flatnonzero(differs)
        missed = potential.flat[flips] > self.circuit.thresholds[layer].flat[flips]
        self._surplus[layer].flat[flips] += np.where(missed, -1, 1)

    def compare_output(self, found: np.ndarray, expected: np.ndarray, frame: FrameRef) -> None:
        self._output_sums += (found, expected)
        self._frames += 1

    def dump(self) -> dict[str, Any]:
        sums = {"surplus": self._surplus, "expected": self._expected, "outputs": self._output_sums.astype(np.float32)}
        return super().dump() | sums | {"frames": self._frames}

    def add(self, dumped: dict[str, Any]) -> None:
        super().add(dumped)
        for layer, surplus in self._surplus.items():
            surplus += dumped["surplus"][layer]
        self._expected.update(dumped["expected"])
        self._output_sums += dumped["outputs"]
        self._frames += dumped["frames"]

    def fault(self) -> Finding | None:
        for layer, surplus in self._surplus.items():
            if what := self._count_fault(surplus, self._expected[layer]):
                neuron = _channel_first(int(np.abs(surplus).argmax()), surplus.shape)
                return Finding(partition=self.name, layer=layer, neuron=neuron, what=f"{what}, most at {neuron}")
        return self._compare_values(self._output_sums[0], self._output_sums[1], None)

    def _count_fault(self, surplus: np.ndarray, expected: int) -> str | None:
        tolerance, net, off = self.tolerance, int(surplus.sum()), int(np.abs(surplus).sum())

        def exceeds(count: int, share: float | None) -> bool:
            return share is not None and count > share * expected + _CHANCE_DEVIATIONS * math.sqrt(expected + 1)

        if exceeds(abs(net), tolerance.rate_change):
            allowed = f"allowed: a change of {tolerance.rate_change:.0%}"
            return f"it fires {expected + net:,} times, and the reference {expected:,} ({allowed})"
        if exceeds(off, tolerance.relative_count_mismatch):
            allowed = f"allowed: {tolerance.relative_count_mismatch:.0%}"
            return f"its neurons' spike counts are off by {off:,} of the reference's {expected:,} ({allowed})"
        mean = off / surplus.size / self._frames
        if tolerance.count_mismatch is not None and mean > tolerance.count_mismatch:
            return f"spike counts are off by {mean:.2g} a neuron and frame (allowed: {tolerance.count_mismatch:g})"
        return None


def circuit_agreement(circuit: TracedCircuit, tolerance: Tolerance) -> CircuitAgreement:
    return (CountAgreement if tolerance.judges_counts else CircuitAgreement)(circuit, tolerance)
