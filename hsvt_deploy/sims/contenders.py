"""The runs of one co-simulation, each with what is gathered about it."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache

from hsvt_deploy.analysis.energy import Activity, paper_energy_mj
from hsvt_deploy.analysis.report import PartitionReport, RunReport
from hsvt_deploy.analysis.scoring import Score
from hsvt_deploy.analysis.tolerance import Tolerance
from hsvt_deploy.bundle.folder import Bundle
from hsvt_deploy.bundle.manifest import AnnPartition, Manifest, SnnPartition
from hsvt_deploy.sims.devices import Device
from hsvt_deploy.sims.isolation import Isolation, OnnxIsolation, SimulatorIsolation
from hsvt_deploy.sims.options import CosimOptions
from hsvt_deploy.sims.reference import ReferenceRun
from hsvt_deploy.sims.registry import simulator_kind
from hsvt_deploy.sims.runs import HybridRun, Run, SessionMaker, WholeOnnxRun, read_networks, start_simulators

REFERENCE, ONNX = "reference", "onnx"


@dataclass
class Contender:
    manifest: Manifest
    run: Run
    isolations: list[Isolation] = field(default_factory=list)
    """The first holds the run's SNN partitions and its tolerance. The reference has none."""

    def __post_init__(self) -> None:
        self.activity = {p.name: Activity(self.manifest.circuit(p.name)) for p in self.manifest.snn_partitions}

    def report(
        self, score: Score | None, baseline: Score | None, ms: float, saturations: int | None, fixed_map_tolerance: bool
    ) -> RunReport:
        partitions = [self._partition_report(partition) for partition in self.manifest.partitions]
        faults = [fault for isolation in reversed(self.isolations) for fault in isolation.faults()]
        tolerance = self.isolations[0].tolerance if self.isolations else None
        if tolerance and score and baseline:
            if not fixed_map_tolerance:
                tolerance = tolerance.model_copy(update={"map": tolerance.map_allowed(score.labels)})
            faults += tolerance.map_faults(score.map, baseline.map)
        agreements = self.isolations[0].circuits.values() if self.isolations else []
        flips = [a.first_unexplained for a in agreements if a.first_unexplained]
        flips = flips or [a.first_flip for a in agreements if a.first_flip]
        neuron_steps = sum(activity.circuit.spiking_neurons * activity.frames for activity in self.activity.values())
        free_running = sum(a.differing for a in self.activity.values()) / neuron_steps if neuron_steps else None
        return RunReport(
            map=score.map if score else None,
            map50=score.map50 if score else None,
            map_by_class=score.map_by_class if score else {},
            device=self.run.device,
            ms_per_frame=ms,
            spike_mismatch=self.isolations[0].spike_mismatch() if self.isolations else free_running,
            free_running_mismatch=free_running,
            first_flip=min(flips, key=lambda flip: (flip.moment.recording, flip.moment.frame), default=None),
            saturations=saturations,
            energy_mj=sum(partition.energy_mj for partition in partitions),
            partitions=partitions,
            tolerance=tolerance,
            faults=faults,
        )

    def _partition_report(self, partition: AnnPartition | SnnPartition) -> PartitionReport:
        if isinstance(partition, AnnPartition):
            macs = sum(partition.macs.values())
            return PartitionReport(
                name=partition.name, kind="ann", macs=macs, sops=0, energy_mj=paper_energy_mj(macs, 0)
            )
        activity = self.activity[partition.name]
        circuit, neuron_steps = activity.circuit, activity.circuit.spiking_neurons * activity.frames
        # ONNX multiplies by spikes as by any other number.
        macs, sops = (
            (circuit.dense_macs, 0.0) if isinstance(self.run, WholeOnnxRun) else (circuit.graded_macs, activity.sops)
        )
        isolated = self.isolations[0].circuits[partition.name].flipped if self.isolations else 0
        return PartitionReport(
            name=partition.name,
            kind="snn",
            macs=macs,
            sops=sops,
            energy_mj=paper_energy_mj(macs, sops),
            firing_rate=activity.spikes.total() / neuron_steps,
            layer_firing_rates=activity.firing_rates(),
            spike_mismatch=isolated / neuron_steps,
            free_running_mismatch=activity.differing / neuron_steps,
        )


def line_up(
    bundle: Bundle, reference: ReferenceRun, sims: list[str], options: CosimOptions, stack: ExitStack
) -> dict[str, Contender]:
    """`reference`, `onnx`, and a hybrid run for each simulator. `stack` ends their processes."""
    manifest = bundle.manifest
    overrides = {"map": options.map_tolerance, "spike_mismatch": options.spike_tolerance}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    in_float = Tolerance().model_copy(update=overrides)

    device = Device(options.device)

    def isolate_onnx(files: list[str | None], native: bool = False) -> OnnxIsolation:
        return OnnxIsolation(bundle, files, reference.state_shapes, in_float, SessionMaker(device, native))

    @cache
    def ann_partitions(native: bool) -> OnnxIsolation:
        return isolate_onnx([partition.file for partition in manifest.ann_partitions], native)

    contenders = {
        REFERENCE: Contender(manifest, reference),
        ONNX: Contender(manifest, WholeOnnxRun(bundle, device), [isolate_onnx([manifest.whole_model])]),
    }
    networks = read_networks(bundle) if sims else {}

    def isolate_snn(name: str, tolerance: Tolerance) -> SimulatorIsolation:
        return SimulatorIsolation(bundle, start_simulators(name, networks, stack, device), tolerance)

    for name in sims:
        kind = simulator_kind(name)
        run = HybridRun(bundle, start_simulators(name, networks, stack, device), SessionMaker(device, kind.runs_ann))
        isolations = [isolate_snn(name, kind.tolerance.model_copy(update=overrides)), ann_partitions(kind.runs_ann)]
        if kind.in_integers:
            # Rounding would hide a small fault in a NIR file, so the files are held to floating point's tolerance too.
            isolations.append(isolate_snn("native", in_float))
        contenders[name] = Contender(manifest, run, isolations)
    return contenders
