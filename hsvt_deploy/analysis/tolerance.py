"""How far a sound run may be from the reference."""

import math

from hsvt_deploy.spec import Record

LABELS_FOR_FULL_STRICTNESS = 800


class Tolerance(Record):
    """The defaults are those of float32 arithmetic."""

    map: float = 0.005
    """Difference in mAP."""
    map_may_rise: bool = False
    """Whether only a loss counts. Quantised weights are another model, which may be the better one."""
    spike_mismatch: float | None = 1e-5
    """Share of the spikes that differ in isolation, over all partitions."""
    flip_distance: float = 1e-4
    """How near its threshold, as a share of it, a neuron must be for rounding to explain its flip."""
    output_error: float = 1e-3
    """Relative RMS error of a circuit's output in isolation."""
    dense_error: float = 1e-3
    """The same for what ONNX files compute outside circuits."""
    count_mismatch: float | None = None
    """For integer arithmetic, which shifts spikes in time: by how many spikes a frame a neuron's count may be off,
    on average in each layer. Where it is set, single flips are not judged, and outputs are compared as sums over time.
    """

    def for_precision(self, precision: str) -> "Tolerance":
        """Circuits are float32 in every bundle, so only the dense layers get more room."""
        return self.model_copy(update={"dense_error": 0.02}) if precision == "fp16" else self

    def map_allowed(self, labels: int) -> float:
        """Rounding moves the mAP of a few labels further than that of many, as one over the root of their number."""
        return self.map * math.sqrt(max(LABELS_FOR_FULL_STRICTNESS / labels, 1))

    def map_faults(self, found: float, reference: float) -> list[str]:
        if (reference - found if self.map_may_rise else abs(reference - found)) <= self.map:
            return []
        return [f"mAP is {found:.4f} against the reference's {reference:.4f} (allowed difference: {self.map:.4f})"]
