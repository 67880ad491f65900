"""Indexes a dataset before training: finds the detector's spec and the labelled frames, and names every fault."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hsvt_deploy.analysis.protocols import PROTOCOLS
from hsvt_deploy.errors import InputError
from hsvt_deploy.events.labels.dropped import describe_dropped
from hsvt_deploy.events.layouts.datasets import find_sources, split_folder, stated_classes, unused_parts
from hsvt_deploy.events.layouts.source import Source
from hsvt_deploy.spec import DetectorSpec
from hsvt_deploy.training.fingerprint import RecordingFingerprint, fingerprint_recordings, hash_labels
from hsvt_deploy.training.label_selection import select_frames
from hsvt_deploy.training.options import DEFAULT_WINDOW_MS, TrainOptions

_MAX_GAP_SHARE = 0.1  # Windows that follow each other may overlap or lie apart by this share, since label times jitter.


@dataclass(frozen=True)
class IndexedSource:
    source: Source
    frames: int
    labelled: np.ndarray
    """The indices of the frames whose labels are used."""
    labels_sha256: str = ""
    reversible: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """The labelled frames at whose time the next window starts. Played backwards, that window ends on them."""


@dataclass(frozen=True)
class TrainingData:
    spec: DetectorSpec
    train: list[IndexedSource]
    val: list[IndexedSource]
    """This is empty if the dataset has no `val` split."""
    fingerprint: list[RecordingFingerprint]
    remarks: list[str]
    """These tell the user which labels and folders are left out."""

    def inferred_options(self) -> dict[str, Any]:
        """Return the options that may have been taken from the data. A run stores them, so that they stay fixed."""
        spec = self.spec
        return {
            "window_ms": spec.window_us / 1000,
            "sensor": spec.sensor,
            "downsample": spec.downsample,
            "classes": spec.classes,
        }


def index_dataset(dataset: Path, options: TrainOptions, start: DetectorSpec | None = None) -> TrainingData:
    """Open every file. `start`, the spec of a checkpoint to fine-tune, fills in what neither options nor data state."""
    train_folder, val_folder = split_folder(dataset, "train") or dataset, split_folder(dataset, "val")
    train = find_sources(train_folder, options.time_unit)
    val = find_sources(val_folder, options.time_unit) if val_folder else []
    for source in train + val:
        if source.label_path is None:
            raise InputError(f"{source.path}: has no label file, such as {source.name}_bbox.npy, beside it")
    first = train[0]
    sensor = options.sensor or first.stated_sensor() or (start and start.sensor)
    if not sensor:
        raise InputError(f"{first.path}: does not state its sensor size; give it with --sensor WIDTHxHEIGHT")
    window_us = options.window_ms and round(options.window_ms * 1000)
    spec = DetectorSpec(
        sensor=sensor,
        window_us=window_us or first.stored_window_us() or (start.window_us if start else DEFAULT_WINDOW_MS * 1000),
        downsample=options.downsample or first.stored_downsample() or (start.downsample if start else 1),
        classes=options.classes or stated_classes(dataset) or _numbered_classes(train, start),
        noise_filter=options.noise_filter,
    )
    indexed_train, remarks = _index_split(train_folder, train, spec, options, training=True)
    if options.reverse_time and not any(len(each.reversible) for each in indexed_train):
        remarks.append(f"{train_folder}: no clip is played backwards, because no window starts at a label's time.")
    indexed_val, val_remarks = _index_split(val_folder, val, spec, options, training=False) if val_folder else ([], [])
    splits = {"train": indexed_train, "val": indexed_val}
    fingerprint = fingerprint_recordings(
        [(split, each.source, each.labels_sha256) for split, indexed in splits.items() for each in indexed]
    )
    remarks += val_remarks + unused_parts(dataset, "train") + unused_parts(dataset, "val")
    return TrainingData(spec, indexed_train, indexed_val, fingerprint, remarks)


def _numbered_classes(sources: list[Source], start: DetectorSpec | None) -> tuple[str, ...]:
    all_labels = (source.read_labels() for source in sources)
    count = 1 + max(int(labels["class_id"].max(initial=0)) for labels in all_labels if labels is not None)
    if start and len(start.classes) == count:
        return start.classes
    return tuple(f"class{class_id}" for class_id in range(count))


def _followed_without_gap(frames: np.ndarray, ends_us: np.ndarray, window_us: int) -> np.ndarray:
    gaps_us = np.diff(ends_us) - window_us
    return np.intersect1d(frames, np.flatnonzero(np.abs(gaps_us) <= _MAX_GAP_SHARE * window_us))


def _index_split(
    folder: Path, sources: list[Source], spec: DetectorSpec, options: TrainOptions, training: bool
) -> tuple[list[IndexedSource], list[str]]:
    """Return the split's recordings that have usable labels, and remarks on the labels that are left out."""
    indexed, counts, dropped, usable = [], [], Counter[str](), 0
    for source in sources:
        sequence = source.open(spec)
        assert sequence.labels is not None and source.label_path is not None
        if not options.drop_other_classes:
            source.check_classes(sequence.labels, spec.classes)
        PROTOCOLS[options.protocol].select(sequence.labels, source.label_path)
        labelled, left_out = select_frames(sequence, spec, options, training)
        counts.append(sequence.label_counts)
        dropped += left_out
        usable += len(sequence.labels) - left_out.total()
        if len(labelled):
            next(sequence.histograms(int(labelled[-1])))  # A damaged file most often fails at its end.
            reversible = _followed_without_gap(labelled, sequence.ends_us, spec.window_us)
            indexed.append(IndexedSource(source, len(sequence), labelled, hash_labels(sequence), reversible))
    remarks = describe_dropped(counts)
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
    if not (usable if training else indexed):
        cause = f"no usable labels; it has {reasons}" if dropped else "no labels inside the sensor"
        raise InputError(f"{folder}: the split has {cause}")
    if dropped:
        remarks.append(f"{folder}: {usable:,} boxes are used. Left out are {reasons}.")
    return indexed, remarks
