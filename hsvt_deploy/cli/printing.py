"""Results as text for a terminal."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from hsvt_deploy.analysis.report import Report
    from hsvt_deploy.bundle.folder import Bundle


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
    _print("Isolated and free-running: the share of spikes that differ from the reference's.")
    _print("mJ: estimated from counted operations by the paper's cost model, not measured.")
    _print(f"{'Passed' if report.passed else 'FAILED'}. The report is in {folder}.")
