"""Matches detections with labels through faster-coco-eval, a few frames at a time.

Its public interface holds every box as a dictionary of about 2 KB. Its result for a matched frame is
far smaller, but is reached only through `_evalImgs_cpp` (version 1.8).
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import count
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from faster_coco_eval.core.cocoeval import Params
from faster_coco_eval.faster_eval_api_cpp import COCOevalAccumulate

from hsvt_deploy.analysis.protocols import find_protocol
from hsvt_deploy.events.labels.boxes import CROWD_FIELD, Boxes

IOU_THRESHOLDS = 10
_FRAMES_AT_ONCE = 100


class Matches:
    def __init__(self, recordings: Iterable[tuple[Boxes, Boxes]], protocol: str = "coco") -> None:
        """Each recording is (labels, detections). Boxes with equal times form a frame, if one of its labels counts."""
        self.frames = self.frames_with_detections = 0
        self.frames_by_recording: list[int] = []
        self.labels: Counter[int] = Counter()
        self._evaluations: dict[int, dict[int, Any]] = defaultdict(dict)  # by class and frame
        rules = find_protocol(protocol)
        for labels, detections in recordings:
            labels = rules.select(labels)
            objects = labels[~_is_crowd(labels)]
            times_us = np.unique(objects["t"])
            self.frames_by_recording.append(len(times_us))
            self.labels.update(objects["class_id"].tolist())
            labels, detections = _by_time(labels), _by_time(detections)
            for start in range(0, len(times_us), _FRAMES_AT_ONCE):
                own = times_us[start : start + _FRAMES_AT_ONCE]
                self._match(_at_times(labels, own), rules.select(_at_times(detections, own)), own)

    def extend(self, other: "Matches") -> None:
        """Add the recordings of `other` after these."""
        for class_id, evaluations in other._evaluations.items():
            self._evaluations[class_id] |= {self.frames + frame: each for frame, each in evaluations.items()}
        self.frames += other.frames
        self.frames_with_detections += other.frames_with_detections
        self.frames_by_recording += other.frames_by_recording
        self.labels += other.labels

    def _match(self, labels: Boxes, detections: Boxes, times_us: np.ndarray) -> None:
        frames, class_ids = range(len(times_us)), np.union1d(labels["class_id"], detections["class_id"]).tolist()
        shared = {"images": [{"id": i} for i in frames], "categories": [{"id": i} for i in class_ids]}
        truth, found = (COCO(shared | {"annotations": _annotations(each, times_us)}) for each in (labels, detections))
        evaluation = COCOeval_faster(truth, found, "bbox", separate_eval=True)
        _narrow(evaluation.params)
        evaluation.evaluate()
        results = iter(evaluation._evalImgs_cpp)
        for class_id in class_ids:
            self._evaluations[class_id] |= {self.frames + frame: next(results) for frame in frames}
        self.frames += len(frames)
        self.frames_with_detections += len(np.unique(detections["t"]))

    def labelled_classes(self) -> list[int]:
        return sorted(self.labels)

    def average_precisions(self, class_id: int) -> np.ndarray:
        """Return a class's AP at each IoU threshold."""
        evaluations, params = self._evaluations[class_id], _narrow(Params("bbox"))
        params.imgIds, params.catIds = list(evaluations), [class_id]
        return COCOevalAccumulate(params, list(evaluations.values()))["precision"][:, :, 0, 0, 0].mean(axis=1)

    def ranked(self, class_id: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each detection's frame and bit mask of matched IoUs, best first, and each frame's label count."""
        frames, hits, scores, labels = [], [], [], np.zeros(self.frames, np.int64)
        for frame, evaluation in self._evaluations[class_id].items():
            matched, _, own_scores, own_labels, *_ = evaluation.__getstate__()
            labels[frame] = len(own_labels)
            frames.append(np.full(len(own_scores), frame, np.int32))
            hits.append((1 << np.arange(IOU_THRESHOLDS)) @ np.reshape(matched, (IOU_THRESHOLDS, -1)).astype(bool))
            scores.append(np.array(own_scores))
        order = np.argsort(-np.concatenate(scores), kind="stable")
        return np.concatenate(frames)[order], np.concatenate(hits)[order], labels


def _narrow(params: Any) -> Any:
    """Limit the evaluation to one area range, which holds all sizes, and to 100 detections a frame."""
    params.areaRng, params.areaRngLbl, params.maxDets = params.areaRng[:1], ["all"], params.maxDets[-1:]
    return params


def _is_crowd(boxes: Boxes) -> np.ndarray:
    return boxes[CROWD_FIELD] if CROWD_FIELD in (boxes.dtype.names or ()) else np.zeros(len(boxes), bool)


def _by_time(boxes: Boxes) -> Boxes:
    in_order = (boxes["t"][1:] >= boxes["t"][:-1]).all()
    return boxes if in_order else boxes[np.argsort(boxes["t"], kind="stable")]


def _at_times(boxes: Boxes, times_us: np.ndarray) -> Boxes:
    start, stop = bisect_left(boxes["t"], times_us[0]), bisect_right(boxes["t"], times_us[-1])
    return boxes[start:stop][np.isin(boxes["t"][start:stop], times_us)]


def _annotations(boxes: Boxes, times_us: np.ndarray) -> list[dict[str, Any]]:
    images = np.searchsorted(times_us, boxes["t"]).tolist()
    rows = boxes[["x", "y", "w", "h", "class_id", "class_confidence"]].tolist()
    return [
        {"id": number, "image_id": image, "category_id": class_id, "score": confidence, "iscrowd": int(is_crowd)}
        | {"bbox": [x, y, w, h], "area": w * h}
        # Ids start at 1: COCO takes 0 for "no match".
        for number, image, is_crowd, (x, y, w, h, class_id, confidence) in zip(count(1), images, _is_crowd(boxes), rows)
    ]
