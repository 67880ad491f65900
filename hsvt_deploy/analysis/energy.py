"""Operations counted in a run, and the energy that a cost model estimates for them."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from hsvt_deploy.bundle.manifest import Circuit, Target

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
    synaptic_operations: int = 0
    """Each spike adds one weight for every synapse that it reaches."""
    differing: int = 0
    """Neurons that did otherwise than in the reference."""

    def add(self, fired: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> None:
        self.frames += 1
        for layer in self.circuit.layers:
            if layer.threshold is not None:
                count = int(np.count_nonzero(spikes := fired[layer.name]))
                self.spikes[layer.name] += count
                self.differing += int(np.count_nonzero(spikes != expected[layer.name]))
                for target in layer.targets:
                    reached = count if target.kernel == target.stride == 1 else _positions_reached(spikes, target)
                    self.synaptic_operations += reached * target.channels

    @property
    def sops(self) -> float:
        """A frame."""
        return self.synaptic_operations / self.frames

    def firing_rates(self) -> dict[str, float]:
        spiking = (layer for layer in self.circuit.layers if layer.threshold is not None)
        return {layer.name: self.spikes[layer.name] / (layer.neurons * self.frames) for layer in spiking}


def _positions_reached(spikes: np.ndarray, target: Target) -> int:
    """Over all spikes. One at an edge, or off the stride's grid, reaches fewer than a whole kernel."""

    def along(side: int) -> np.ndarray:
        return (np.abs(np.arange(side)[:, None] - np.arange(0, side, target.stride)) <= target.kernel // 2).sum(axis=1)

    return int(along(spikes.shape[0]) @ np.count_nonzero(spikes, axis=2) @ along(spikes.shape[1]))
