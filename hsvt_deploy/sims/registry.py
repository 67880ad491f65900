"""The simulators by name, each with the agreement that a sound run of it reaches."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING

from hsvt_deploy.analysis.tolerance import Tolerance
from hsvt_deploy.errors import InputError

if TYPE_CHECKING:
    from hsvt_deploy.sims.simulator import Simulator


@dataclass(frozen=True)
class SimulatorKind:
    location: str
    """`module:class`. Imported when it is asked for, so that `native` never loads torch."""
    tolerance: Tolerance = field(default_factory=Tolerance)
    in_integers: bool = False
    """Whether it uses `Network.scales`."""
    in_torch: bool = False
    """Whether it takes the name of a torch device as a second argument."""
    own_processes: bool = False
    runs_ann: bool = False
    """Whether, on a CPU, the native engine also takes the ANN partitions."""

    def load(self) -> "Callable[..., Simulator]":
        module, name = self.location.split(":")
        return getattr(import_module(module), name)


SIMULATORS = {
    "native": SimulatorKind("hsvt_deploy.sims.native:NativeSimulator", runs_ann=True),
    "norse": SimulatorKind("hsvt_deploy.sims.norse:NorseSimulator", in_torch=True),
    "lava-dl": SimulatorKind("hsvt_deploy.sims.lava.slayer:SlayerSimulator", in_torch=True),
    "lava": SimulatorKind("hsvt_deploy.sims.lava.client:LavaSimulator", own_processes=True),
    "lava-fixed": SimulatorKind(
        "hsvt_deploy.sims.lava.client:FixedLavaSimulator",
        Tolerance(map=0.01, map_may_rise=True, spike_mismatch=None, count_mismatch=0.03, output_error=0.6),
        in_integers=True,
        own_processes=True,
    ),
}


def simulator_kind(name: str) -> SimulatorKind:
    if name not in SIMULATORS:
        raise InputError(f"option sim: {name!r} is none of {', '.join(SIMULATORS)}")
    return SIMULATORS[name]
