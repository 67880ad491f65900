"""Co-simulation: every run of a bundle in step over the same frames, judged against the reference."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hsvt_deploy.analysis.agreement import Moment
from hsvt_deploy.analysis.protocols import PROTOCOLS
from hsvt_deploy.analysis.report import Report
from hsvt_deploy.analysis.scoring import Score, score_boxes
from hsvt_deploy.boxes import decode_boxes
from hsvt_deploy.bundle.folder import Bundle, open_bundle
from hsvt_deploy.bundle.manifest import PREDICTIONS
from hsvt_deploy.events.datasets import find_sources
from hsvt_deploy.events.footage import Source
from hsvt_deploy.events.labels import Boxes, box_writer, check_class_ids
from hsvt_deploy.events.prophesee_layout import LABEL_ENDING
from hsvt_deploy.options import gather_options
from hsvt_deploy.outputs import output_folder
from hsvt_deploy.progress import progress_bar
from hsvt_deploy.sims.contenders import ONNX, REFERENCE, Contender, line_up
from hsvt_deploy.sims.devices import Device
from hsvt_deploy.sims.options import CosimOptions
from hsvt_deploy.sims.reference import ReferenceRun
from hsvt_deploy.sims.registry import simulator_kind
from hsvt_deploy.sims.runs import Run
from hsvt_deploy.sims.timing import time_runs
from hsvt_deploy.spec import DetectorSpec

_RECORDED_PACKAGES = ("hsvt-deploy", "torch", "snntorch", "onnxruntime", "nir", "norse", "numba", "lava-nc", "lava-dl")


class _Stretch(NamedTuple):
    """The first frames of a recording, with their labels."""

    source: Source
    frames: int
    labels: Boxes | None


def cosim(bundle: str | Path, data: str | Path, config: str | Path | None = None, **options: Any) -> Report:
    """Run `bundle` over a split or a recording, and write the report and each run's boxes to `out`.

    `options` are the fields of `CosimOptions`, over those in the TOML file `config`. A run beyond
    its tolerance raises nothing: see `Report.passed` and each run's `faults`.
    """
    settings = gather_options(CosimOptions, config, options)
    with output_folder("cosim", settings.out) as staging:
        return cosimulate_into(staging, open_bundle(bundle), Path(data), settings)


def cosimulate_into(folder: Path, bundle: Bundle, data: Path, options: CosimOptions) -> Report:
    spec = bundle.manifest.spec
    bundle.require("onnx", "co-simulation")
    asked = options.sim if options.sim is not None else () if "nir" in bundle.manifest.lacks else ("native",)
    sims = [name for name in dict.fromkeys(asked) if name not in (REFERENCE, ONNX)]
    for name in sims:
        simulator_kind(name).load()
    stretches = _plan(data, spec, options)
    frames = sum(stretch.frames for stretch in stretches)
    reference = ReferenceRun(bundle, Device(options.device).for_torch)
    with ExitStack() as stack:
        contenders = line_up(bundle, reference, sims, options, stack)
        with progress_bar() as progress:
            task = progress.add_task("Co-simulating", total=frames)
            for stretch in stretches:
                _run_in_step(folder, stretch, spec, reference, contenders, lambda: progress.advance(task))
        saturations = {name: contender.run.saturations() for name, contender in contenders.items()}
        longest = max(stretches, key=lambda stretch: stretch.frames)
        runs: dict[str, Run] = {name: contender.run for name, contender in contenders.items()}
        ms = time_runs(runs, longest.source.open(spec), longest.frames, spec)

    scores = {name: _score(folder, name, stretches, options.protocol) for name in contenders}
    baseline, fixed = scores[REFERENCE], options.map_tolerance is not None
    reports = {
        name: contender.report(scores[name], baseline, ms[name], saturations[name], fixed)
        for name, contender in contenders.items()
    }
    report = Report(
        passed=not any(run.faults for run in reports.values()),
        bundle_sha256=bundle.sha256(),
        spec=spec,
        architecture=bundle.manifest.architecture,
        protocol=options.protocol,
        recordings=[stretch.source.name for stretch in stretches],
        frames=frames,
        scored_frames=baseline.frames if baseline else 0,
        scored_labels=baseline.labels if baseline else 0,
        versions=_versions(),
        runs=reports,
    )
    report.write(folder)
    return report


def _plan(data: Path, spec: DetectorSpec, options: CosimOptions) -> list[_Stretch]:
    """Open every recording once, so that a bad one is found before hours are spent on the others."""
    stretches, left = [], options.max_frames
    for source in find_sources(data):
        footage = source.open(spec)
        ends_us, labels = footage.ends_us[:left], footage.labels
        if labels is not None and source.label_path is not None:
            labels = PROTOCOLS[options.protocol].select(labels[labels["t"] <= ends_us[-1]], source.label_path)
            check_class_ids(labels, spec.classes, source.label_path)
        stretches.append(_Stretch(source, len(ends_us), labels))
        if left is not None and not (left := left - len(ends_us)):
            break
    return stretches


def _detections_path(folder: Path, run: str, source: Source) -> Path:
    return folder / "detections" / run / f"{source.name}{LABEL_ENDING}"


def _run_in_step(
    folder: Path,
    stretch: _Stretch,
    spec: DetectorSpec,
    reference: ReferenceRun,
    contenders: dict[str, Contender],
    advance: Callable[[], None],
) -> None:
    """One frame at a time through every run, so that nothing of the reference is kept for longer."""
    footage = stretch.source.open(spec)
    isolations = dict.fromkeys(isolation for contender in contenders.values() for isolation in contender.isolations)
    for isolation in isolations:
        isolation.reset()
    for contender in contenders.values():
        contender.run.reset()
    with ExitStack() as stack:
        writers = {}
        for name in contenders:
            path = _detections_path(folder, name, stretch.source)
            path.parent.mkdir(parents=True, exist_ok=True)
            writers[name] = stack.enter_context(box_writer(path))
        for frame, histogram in enumerate(footage.histograms(0, stretch.frames)):
            moment = Moment(recording=stretch.source.name, frame=frame, t_us=footage.ends_us[frame])
            trace = reference.traced_step(histogram)
            for isolation in isolations:
                isolation.step(trace, moment)
            for name, contender in contenders.items():
                if contender.run is reference:
                    predictions, spikes = trace.tensors[PREDICTIONS][0], trace.spikes
                else:
                    predictions, spikes = contender.run.step(histogram), contender.run.spikes()
                writers[name](decode_boxes(predictions, moment.t_us, spec))
                for circuit, activity in contender.activity.items():
                    activity.add(spikes[circuit], trace.spikes[circuit])
            advance()


def _score(folder: Path, run: str, stretches: list[_Stretch], protocol: str) -> Score | None:
    pairs = (
        (stretch.labels, np.load(_detections_path(folder, run, stretch.source)))
        for stretch in stretches
        if stretch.labels is not None
    )
    return score_boxes(pairs, protocol)


def _versions() -> dict[str, str]:
    versions = {}
    for package in _RECORDED_PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
