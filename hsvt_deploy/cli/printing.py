"""Results as text for a terminal."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from hsvt_deploy.analysis.chip_fit import ChipFit
    from hsvt_deploy.analysis.report import Report
    from hsvt_deploy.bundle.folder import Bundle
    from hsvt_deploy.bundle.manifest import Manifest, Placement


def _print(item: Any = "") -> None:
    # Never narrower than a table: rich would cut numbers short to fit.
    Console(markup=False, highlight=False, emoji=False, soft_wrap=True, width=200).print(item)


def _table(headings: list[str], rows: list[list[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for number, heading in enumerate(headings):
        table.add_column(heading, justify="right" if number else "left")
    for row in rows:
        table.add_row(*row)
    return table


def _number(value: float | None, style: str) -> str:
    return "-" if value is None else "0" if value == 0 and "e" in style else format(value, style)


def print_facts(facts: dict[str, Any], indent: str = "") -> None:
    for key, value in facts.items():
        if isinstance(value, dict):
            _print(f"{indent}{key}:")
            print_facts(value, indent + "  ")
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            _print(_table(list(value[0]), [[str(cell) for cell in row.values()] for row in value]))
        elif isinstance(value, list):
            _print(f"{indent}{key}: {', '.join(map(str, value)) or '-'}")
        else:
            _print(f"{indent}{key}: {_number(value, '.4g') if value is None or isinstance(value, float) else value}")


def print_bundle(bundle: "Bundle", shipped: bool) -> None:
    manifest = bundle.manifest
    if shipped:
        _print("Exported the shipped model, which knows generated scenes of boxes and discs only.")
    _print(
        f"{bundle.folder}: {len(manifest.ann_partitions)} ANN and {len(manifest.snn_partitions)} SNN partitions for "
        f"{manifest.spec.sensor} and {manifest.spec.window_us / 1000:g} ms windows. It agrees with the checkpoint."
    )
    for part in manifest.lacks:
        _print(f"It lacks its {part.upper()} files; add --{part} to run it on a simulator.")
    if manifest.snn_partitions:
        source = f"{manifest.calibration_frames} frames of data" if manifest.calibration_frames else "the weights"
        _print(f"The integer scales for lava-fixed come from {source}.")
    lacking: dict[tuple[bool, tuple[str, ...]], list[str]] = {}
    for partition in manifest.snn_partitions:
        if partition.netx_lacks:
            lacking.setdefault((partition.netx_file is not None, partition.netx_lacks), []).append(partition.name)
    for (written, lacks), names in lacking.items():
        _print(f"netx: {'wrote' if written else 'could not write'} {', '.join(names)}. It lacks {'; '.join(lacks)}.")
    if manifest.placement:
        _print_placement(manifest, manifest.placement)


def _print_placement(manifest: "Manifest", placement: "Placement") -> None:
    placed = {partition.name for partition in manifest.snn_partitions}
    rows = [
        [
            circuit.name,
            str(placement.cores[circuit.name]),
            f"{(circuit.dense_macs - circuit.graded_macs) / 1e6:.1f}",
            "chip" if circuit.name in placed else "ONNX",
        ]
        for circuit in manifest.circuits
    ]
    _print(_table(["circuit", "cores", "M MACs made spike-driven", "runs in"], rows))
    _print(
        f"An estimated {sum(placement.cores[name] for name in placed)} of the {placement.cores_available} cores of "
        f"{placement.chips} x {placement.chip} are used. No other choice that fits makes more MACs spike-driven."
    )


def print_fits(fits: "list[ChipFit]") -> None:
    headings = ["neurons", "synapses", "weights", "memory, bytes", "cores", "chips", "bytes in", "bytes out"]
    for fit in fits:
        rows = [list(part.model_dump().values()) for part in (*fit.partitions, fit.total)]
        _print(_table([fit.chip.name, *headings], [[name, *(f"{n:,}" for n in rest)] for name, *rest in rows]))
        _print()
    _print("Bytes in and out cross between host and chip every frame. These are estimates: nothing has run on a chip.")


def print_report(report: "Report", folder: Path) -> None:
    for name, run in report.runs.items():
        rows = [
            [
                partition.name,
                partition.kind,
                f"{partition.macs / 1e6:.1f}",
                f"{partition.sops / 1e6:.2f}",
                _number(partition.firing_rate, ".1%"),
                _number(partition.spike_mismatch, ".1e"),
                _number(partition.free_running_mismatch, ".1e"),
                f"{partition.energy_mj:.4f}",
            ]
            for partition in run.partitions
        ]
        _print(_table([name, "kind", "M MACs", "M SOPs", "firing", "isolated", "free-running", "mJ"], rows))
        _print()
    rows = [
        [
            name,
            _number(run.map, ".4f"),
            _number(run.map50, ".4f"),
            _number(run.spike_mismatch, ".1e"),
            _number(run.free_running_mismatch, ".1e"),
            f"{run.energy_mj:.3f}",
            f"{run.ms_per_frame:.1f}",
            "FAILED" if run.faults else "ok" if run.tolerance else "",
        ]
        for name, run in report.runs.items()
    ]
    _print(_table(["run", "mAP", "mAP50", "isolated", "free-running", "mJ", "ms", ""], rows))
    _print()
    scored = (
        f"{report.scored_frames} scored by the {report.protocol} protocol"
        if report.scored_frames
        else "none with a label to score"
    )
    _print(f"{report.frames} frames, {scored}. All figures are per frame.")
    for name, run in report.runs.items():
        if run.saturations is not None:
            _print(f"{name}: {run.saturations:,} values were clipped to fit their integers in the whole run.")
    _print("Isolated and free-running: the share of spikes that differ from the reference's.")
    _print("mJ: estimated from counted operations by the paper's cost model, not measured.")
    _print(f"{'Passed' if report.passed else 'FAILED'}. The report is in {folder}.")
