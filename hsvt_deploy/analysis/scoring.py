"""COCO's mean average precision under the protocols of event-based detection."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from hsvt_deploy.analysis.protocols import find_protocol
from hsvt_deploy.errors import InputError
from hsvt_deploy.events.labels import Boxes, read_boxes
from hsvt_deploy.events.prophesee_layout import LABEL_ENDING, label_files
from hsvt_deploy.spec import Record


class Score(Record):
    map: float
    """Averaged over IoU thresholds 0.50 to 0.95, and over the classes that have labels."""
    map50: float
    map75: float
    map_by_class: dict[int, float]
    frames: int
    """Those with a label left by the protocol. Only they are scored."""
    frames_without_detections: int
    labels: int


def score(labels: str | Path, detections: str | Path, protocol: str = "coco") -> Score:
    """Score a file of detections against a file of labels, or two folders of `NAME_bbox.npy` by name.

    Boxes are taken as given. A detection counts for the labels with exactly its time.
    """
    rules = find_protocol(protocol)
    coincide = []

    def recordings() -> Iterator[tuple[Boxes, Boxes]]:
        for label_path, detection_path in _paired_files(Path(labels), Path(detections)):
            truth, found = read_boxes(label_path), read_boxes(detection_path)
            if len(truth) and len(found):
                coincide.append(np.isin(truth["t"], found["t"]).any())
            yield rules.select(truth, label_path), found

    result = score_boxes(recordings(), protocol)
    if result is None:
        raise InputError(f"{labels}: no label counts under the protocol {protocol}, so there is no mAP")
    if coincide and not any(coincide):
        raise InputError(f"{detections}: no detection has the time of a label in {labels}; they must share their times")
    return result


def _paired_files(labels: Path, detections: Path) -> list[tuple[Path, Path]]:
    if not labels.is_dir() and not detections.is_dir():
        return [(labels, detections)]
    if not (labels.is_dir() and detections.is_dir()):
        raise InputError(f"{labels} and {detections}: give two box files or two folders of them")
    return [(path, detections / f"{name}{LABEL_ENDING}") for name, path in label_files(labels).items()]


def score_boxes(recordings: Iterable[tuple[Boxes, Boxes]], protocol: str = "coco") -> Score | None:
    """Score each recording's (labels, detections), matched by equal times. None if no label counts."""
    rules = find_protocol(protocol)
    truth: list[dict[str, Any]] = []
    found: list[dict[str, Any]] = []
    frames = 0
    for recording in recordings:
        labels, detections = map(rules.select, recording)
        times_us = np.unique(labels["t"])
        _annotate(truth, labels, times_us, frames)
        _annotate(found, detections[np.isin(detections["t"], times_us)], times_us, frames)
        frames += len(times_us)
    if not frames:
        return None
    class_ids = sorted({label["category_id"] for label in truth})
    shared = {"images": [{"id": i} for i in range(frames)], "categories": [{"id": i} for i in class_ids]}
    evaluation = COCOeval_faster(COCO(shared | {"annotations": truth}), COCO(shared | {"annotations": found}), "bbox")
    evaluation.params.areaRng, evaluation.params.areaRngLbl = evaluation.params.areaRng[:1], ["all"]
    evaluation.params.maxDets = evaluation.params.maxDets[-1:]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0, 0].mean(axis=1)  # (IoU thresholds, classes)
    return Score(
        map=precision.mean(),
        map50=precision[0].mean(),
        map75=precision[5].mean(),
        map_by_class=dict(zip(class_ids, precision.mean(axis=0), strict=True)),
        frames=frames,
        labels=len(truth),
        frames_without_detections=frames - len({box["image_id"] for box in found}),
    )


def _annotate(annotations: list[dict[str, Any]], boxes: Boxes, times_us: np.ndarray, first_image: int) -> None:
    images = (first_image + np.searchsorted(times_us, boxes["t"])).tolist()
    rows = boxes[["x", "y", "w", "h", "class_id", "class_confidence"]].tolist()
    for image, (x, y, w, h, class_id, confidence) in zip(images, rows, strict=True):
        annotations.append(
            {
                "id": len(annotations) + 1,  # from 1: COCO takes id 0 for "no match"
                "image_id": image,
                "category_id": class_id,
                "bbox": [x, y, w, h],
                "area": w * h,
                "score": confidence,
                "iscrowd": 0,
            }
        )
