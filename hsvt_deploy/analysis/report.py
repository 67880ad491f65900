"""`report.json`. Counts, times and energies are per frame."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from hsvt_deploy.analysis.agreement import Flip
from hsvt_deploy.analysis.tolerance import Tolerance
from hsvt_deploy.errors import check_format_version, reading
from hsvt_deploy.spec import DetectorSpec, Record

FORMAT_VERSION = 1
REPORT_FILE = "report.json"


class PartitionReport(Record):
    name: str
    kind: Literal["ann", "snn"]
    macs: int
    """Multiply-accumulates: all dense work, attention included, and synapses whose input is not spikes."""
    sops: float
    """Synaptic operations: the additions that spikes cause."""
    energy_mj: float
    """An estimate, by the paper's cost model."""
    firing_rate: float | None = None
    layer_firing_rates: dict[str, float] = Field(default_factory=dict)
    spike_mismatch: float | None = None
    free_running_mismatch: float | None = None


class RunReport(Record):
    map: float | None
    """None without labels."""
    map50: float | None
    map_by_class: dict[int, float]
    device: str
    """Who computed what, and where."""
    ms_per_frame: float
    """The median, from histogram to boxes, with nothing else running."""
    spike_mismatch: float | None
    """The share of neurons that fire differently when each partition gets the reference's input and state."""
    free_running_mismatch: float | None
    """The same share when the run is left to itself. One flip begets more, so it is never judged."""
    first_flip: Flip | None
    """The first in isolation that rounding does not explain or, if there is none, the first of all."""
    saturations: int | None
    """Values clipped to an integer's width, over the whole run. None in floating point."""
    energy_mj: float
    partitions: list[PartitionReport]
    tolerance: Tolerance | None
    """As applied to this run. None for the reference."""
    faults: list[str]
    """Empty if the run is within its tolerance."""


class Report(Record):
    format_version: int = FORMAT_VERSION
    passed: bool
    bundle_sha256: str
    spec: DetectorSpec
    architecture: dict[str, Any]
    protocol: str
    recordings: list[str]
    frames: int
    scored_frames: int
    scored_labels: int
    versions: dict[str, str]
    runs: dict[str, RunReport]

    def write(self, folder: Path) -> None:
        (folder / REPORT_FILE).write_text(self.model_dump_json(indent=1), encoding="utf-8")


def read_report(path: str | Path) -> Report:
    """From a `report.json`, or the folder that holds one."""
    path = Path(path) / REPORT_FILE if Path(path).is_dir() else Path(path)
    with reading(path, "report"):
        stored = json.loads(path.read_bytes())
        check_format_version(path, stored.get("format_version"), FORMAT_VERSION)
        return Report.model_validate(stored)
