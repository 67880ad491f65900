"""Defines how far a sound run may be from the reference."""

import math
from typing import Literal

from hsvt_deploy.spec import Record

Verdict = Literal["passed", "failed", "inconclusive"]

ENOUGH_LABELS = 800
"""On this many labels, rounding alone moves the mAP by less than the default tolerances."""
ENOUGH_SAMPLES = 50
"""From this many samples on, a run passes although one of them differs. That is two points of accuracy at most."""
_FREE_RUNNING_ERROR = 0.05


def judge_one_sample(samples: int) -> Verdict:
    """Judge a run that differs in one sample, which a single spike flipped by rounding can cause."""
    return "passed" if samples >= ENOUGH_SAMPLES else "inconclusive"


def compares_outputs(labels: int, samples: int) -> bool:
    """Say whether so few samples have a label that a run's outputs are judged, and not only its accuracy."""
    return 2 * labels < samples


class Tolerance(Record):
    """The defaults are those of float32 arithmetic."""

    map: float = 0.005
    """The largest difference in mAP, or in accuracy, with which a run passes."""
    map_may_rise: bool = False
    """If true, only a loss counts. Quantised weights are another model, which may be the better one."""
    spike_mismatch: float | None = 1e-5
    """The share of neuron steps that may differ in isolation, over all partitions."""
    flip_distance: float = 1e-4
    """How near its threshold, as a share of it, a neuron must be for rounding to explain its flip."""
    output_error: float = 1e-3
    """The relative RMS error of a circuit's output in isolation."""
    dense_error: float = 1e-3
    """The relative RMS error of what ONNX files compute outside circuits."""
    count_mismatch: float | None = None
    """By how many spikes a frame a neuron's count may be off, on average in each layer.

    This is for integer arithmetic, which shifts spikes in time. Where it is set, single flips are not judged, and
    outputs are compared as sums over time.
    """
    relative_count_mismatch: float | None = None
    """The same differences in the counts, summed over a layer, as a share of the reference's spikes in that layer."""
    rate_change: float | None = None
    """By what share of the reference's a layer's firing rate may change."""

    @property
    def judges_counts(self) -> bool:
        return (self.count_mismatch, self.relative_count_mismatch, self.rate_change) != (None, None, None)

    @property
    def free_running_error(self) -> float:
        """Return the relative RMS error that a whole run's outputs may have where no labels score them.

        It is wider than the limits in isolation, because one flipped spike causes more.
        """
        return max(_FREE_RUNNING_ERROR, self.output_error)

    def for_precision(self, precision: str) -> "Tolerance":
        """Circuits are float32 in every bundle, so only the dense layers get more room."""
        if precision == "int8":
            return self.model_copy(update={"dense_error": 0.1, "map": max(self.map, 0.01), "map_may_rise": True})
        return self.model_copy(update={"dense_error": 0.02}) if precision == "fp16" else self

    def for_random_inputs(self, precision: str) -> "Tolerance":
        """On these, int8 rounds only its weights, which for HsVT causes up to half of the error allowed."""
        return self.model_copy(update={"dense_error": 0.05}) if precision == "int8" else self.for_precision(precision)

    def judge_map(self, difference: float, labels: int | None, interval: tuple[float, float] | None) -> Verdict:
        """Judge a run's mAP less the reference's. With `labels` None, every difference beyond the tolerance fails.

        Rounding moves the mAP of few labels further, as one over the root of their number. A difference that this
        could explain neither passes nor fails, unless its 95% interval excludes zero.
        """
        excess = -difference if self.map_may_rise else abs(difference)
        if excess <= self.map:
            return "passed"
        within_chance = labels is not None and excess <= self.map * math.sqrt(ENOUGH_LABELS / labels)
        return "inconclusive" if within_chance and (not interval or interval[0] <= 0 <= interval[1]) else "failed"

    def judge_samples(self, gained: int, samples: int, interval: tuple[float, float] | None, exact: bool) -> Verdict:
        """Judge a run that gets `gained` more of the samples right than the reference, as `judge_map` does.

        One sample never fails it, unless the user chose the tolerance (`exact`).
        """
        verdict = self.judge_map(gained / samples, None if exact else samples, interval)
        return judge_one_sample(samples) if verdict != "passed" and abs(gained) == 1 and not exact else verdict
