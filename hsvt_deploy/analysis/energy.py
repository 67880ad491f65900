"""Operations counted in a run, and the energy that a cost model estimates for them."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from hsvt_deploy.bundle.manifest import Circuit

# The HsVT paper's Appendix A: 32-bit operations in a 45 nm process.
PAPER_MAC_PJ = 4.6
PAPER_SOP_PJ = 0.9


def paper_energy_mj(macs: float, sops: float) -> float:
    return (PAPER_MAC_PJ * macs + PAPER_SOP_PJ * sops) * 1e-9


@dataclass
class Activity:
    """The spikes of one circuit in one free-running run."""

    circuit: Circuit
    frames: int = 0
    spikes: Counter[str] = field(default_factory=Counter)
    differing: int = 0
    """Neurons that did otherwise than in the reference."""

    def add(self, fired: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> None:
        self.frames += 1
        for name, reference in expected.items():
            self.spikes[name] += int(np.count_nonzero(fired[name]))
            self.differing += int(np.count_nonzero(fired[name] != reference))

    @property
    def sops(self) -> float:
        """A frame's synaptic operations: each spike adds one weight for every synapse that it reaches."""
        return sum(self.spikes[layer.name] * layer.fan_out for layer in self.circuit.layers) / self.frames

    def firing_rates(self) -> dict[str, float]:
        spiking = (layer for layer in self.circuit.layers if layer.threshold is not None)
        return {layer.name: self.spikes[layer.name] / (layer.neurons * self.frames) for layer in spiking}
