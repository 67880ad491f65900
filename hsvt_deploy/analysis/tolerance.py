"""How far a sound run may be from the reference."""

import math

from hsvt_deploy.spec import Record

LABELS_FOR_FULL_STRICTNESS = 800


class Tolerance(Record):
    """The defaults are those of float32 arithmetic."""

    map: float = 0.005
    """Difference in mAP, either way."""
    spike_mismatch: float = 1e-5
    """Share of the spikes that differ in isolation, over all partitions."""
    flip_distance: float | None = 1e-4
    """How near its threshold, as a share of it, a neuron must be for rounding to explain its flip."""
    output_error: float = 1e-3
    """Relative RMS error of a partition's output in isolation."""

    def map_allowed(self, labels: int) -> float:
        """Rounding moves the mAP of a few labels further than that of many, as one over the root of their number."""
        return self.map * math.sqrt(max(LABELS_FOR_FULL_STRICTNESS / labels, 1))

    def map_faults(self, found: float, reference: float) -> list[str]:
        if abs(found - reference) <= self.map:
            return []
        return [f"mAP is {found:.4f} against the reference's {reference:.4f} (allowed difference: {self.map:.4f})"]
