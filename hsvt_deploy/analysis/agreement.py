"""Comparing one partition with the reference, frame by frame, on the reference's input."""

import math
from dataclasses import dataclass, field

import numpy as np

from hsvt_deploy.analysis.tolerance import Tolerance
from hsvt_deploy.bundle.manifest import Circuit, Layer
from hsvt_deploy.spec import Record

OUTPUT = "output"


class Moment(Record):
    recording: str
    frame: int
    t_us: int

    def __str__(self) -> str:
        return f"frame {self.frame} of {self.recording}"


class Flip(Record):
    """A neuron that fired in one run and not in the other."""

    moment: Moment
    partition: str
    layer: str
    neuron: tuple[int, int, int]
    """Channel, row and column."""
    fired_in_reference: bool
    distance: float
    """Of the reference's potential from the threshold, as a share of the threshold."""
    explained_by_rounding: bool

    def __str__(self) -> str:
        return (
            f"{self.partition}, layer {self.layer}: at {self.moment}, the neuron {self.neuron} "
            f"{'stayed silent' if self.fired_in_reference else 'fired'} though the reference was {self.distance:.2g} "
            f"thresholds {'above' if self.fired_in_reference else 'below'} its threshold, which rounding "
            f"{'explains' if self.explained_by_rounding else 'does not explain'}"
        )


@dataclass
class ValueAgreement:
    """The RMS of the difference over the RMS of the reference, in the worst frame."""

    error: float = 0.0
    worst_moment: Moment | None = None

    def compare(self, found: np.ndarray, expected: np.ndarray, moment: Moment) -> None:
        if expected.size:
            error = _rms(found - expected) / max(_rms(expected), 1e-6)
            error = error if math.isfinite(error) else math.inf
            if error > self.error:
                self.error, self.worst_moment = error, moment

    def faults(self, where: str, tolerance: Tolerance) -> list[str]:
        if self.error <= tolerance.output_error:
            return []
        return [
            f"{where}: off by {self.error:.2g} of its RMS at {self.worst_moment} (allowed: {tolerance.output_error:g})"
        ]


def _rms(values: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return math.sqrt(np.square(values).mean())


@dataclass
class CircuitAgreement:
    """A flip is the cause of later differences at its position, so only a position's first flip is judged."""

    circuit: Circuit
    tolerance: Tolerance
    compared: int = 0
    flipped: int = 0
    first_flip: Flip | None = None
    first_unexplained: Flip | None = None
    output: ValueAgreement = field(default_factory=ValueAgreement)

    def __post_init__(self) -> None:
        self.diverged = np.zeros(self.circuit.output_shape[:2], bool)
        """The positions whose state is no longer the reference's. Whoever restores the state clears it."""

    def compare_layer(self, layer: Layer, fired: np.ndarray, potential: np.ndarray, moment: Moment) -> None:
        """`potential` is the reference's, before its reset. Layers must come in running order."""
        assert layer.threshold is not None
        differs = fired != (potential > np.float32(layer.threshold))
        self.compared += differs.size
        if count := int(np.count_nonzero(differs)):
            self.flipped += count
            self._judge(layer, differs, potential, moment)

    def _judge(self, layer: Layer, differs: np.ndarray, potential: np.ndarray, moment: Moment) -> None:
        assert layer.threshold is not None
        if self.circuit.pointwise:
            flips = np.flatnonzero(differs & ~self.diverged[..., None])
            self.diverged |= differs.any(axis=2)
        else:  # a flip spreads to its neighbours
            flips = np.flatnonzero(differs & ~self.diverged.any())
            self.diverged[...] = True
        if self.first_unexplained or not len(flips):
            return
        excess = potential.flat[flips] / layer.threshold - 1
        worst = np.abs(excess).argmax()
        row, column, channel = map(int, np.unravel_index(flips[worst], potential.shape))
        flip = Flip(
            moment=moment,
            partition=self.circuit.name,
            layer=layer.name,
            neuron=(channel, row, column),
            fired_in_reference=bool(excess[worst] > 0),
            distance=abs(excess[worst]),
            explained_by_rounding=bool(abs(excess[worst]) <= self.tolerance.flip_distance),
        )
        self.first_flip = self.first_flip or flip
        self.first_unexplained = None if flip.explained_by_rounding else flip

    def compare_output(self, found: np.ndarray, expected: np.ndarray, moment: Moment) -> None:
        intact = ~self.diverged if self.diverged.any() else slice(None)
        self.output.compare(found[intact], expected[intact], moment)

    def faults(self) -> list[str]:
        if self.first_unexplained:
            return [str(self.first_unexplained)]
        return self.output.faults(f"{self.circuit.name}, layer {OUTPUT}", self.tolerance)


@dataclass
class CountAgreement(CircuitAgreement):
    """For integer arithmetic. Rounded weights move spikes by a step here and there, but keep their number."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._surplus = {layer.name: np.zeros(layer.shape, np.int32) for layer in self.circuit.layers}
        self._found, self._expected = np.zeros((2, *self.circuit.output_shape))
        self._frames = 0

    def _judge(self, layer: Layer, differs: np.ndarray, potential: np.ndarray, moment: Moment) -> None:
        flips = np.flatnonzero(differs)
        self._surplus[layer.name].flat[flips] += np.where(potential.flat[flips] > layer.threshold, -1, 1)

    def compare_output(self, found: np.ndarray, expected: np.ndarray, moment: Moment) -> None:
        self._found += found
        self._expected += expected
        self._frames += 1
        self._last_moment = moment

    def faults(self) -> list[str]:
        allowed = self.tolerance.count_mismatch
        for layer, surplus in self._surplus.items():
            off = float(np.abs(surplus).mean()) / self._frames
            if allowed is not None and off > allowed:
                where = f"{self.circuit.name}, layer {layer}"
                return [f"{where}: spike counts are off by {off:.2g} a neuron and frame (allowed: {allowed:g})"]
        self.output.compare(self._found, self._expected, self._last_moment)
        return super().faults()


def circuit_agreement(circuit: Circuit, tolerance: Tolerance) -> CircuitAgreement:
    return (CircuitAgreement if tolerance.count_mismatch is None else CountAgreement)(circuit, tolerance)


def spike_mismatch(agreements: list[CircuitAgreement]) -> float | None:
    """None for a model without spiking neurons."""
    compared = sum(agreement.compared for agreement in agreements)
    return sum(agreement.flipped for agreement in agreements) / compared if compared else None
