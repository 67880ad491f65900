"""Assigns the labels in a file to the videos, the samples or the times that they belong to."""

from pathlib import Path, PureWindowsPath

import numpy as np

from hsvt_deploy.errors import InputError
from hsvt_deploy.events.labels.annotations import Annotations, match_videos
from hsvt_deploy.events.labels.boxes import boxes_at, check_class_ids
from hsvt_deploy.events.labels.cvat import ROOT_TAG
from hsvt_deploy.events.labels.frame_labels import (
    FrameLabels,
    read_annotations,
    read_frame_labels,
    read_label_folder,
    reading_labels,
)
from hsvt_deploy.spec import MAX_CLASSES

_LEFT_OUT = {
    "crowd_boxes": "boxes of crowds and ignored regions",
    "outside_boxes": "boxes marked as outside",
    "other_shapes": "shapes that enclose no object",
}


def read_video_labels(
    path: Path, videos: list[Path], label_format: str | None = None, first_frame: int | None = None
) -> list[FrameLabels | None]:
    """Return the labels of each video from one file or folder.

    Only a COCO or CVAT file can label several videos. Those that it does not name get None, and it must name one.
    """
    if path.is_dir():
        labels = read_label_folder(path, first_frame)
        if labels.classes:
            check_class_ids(labels.boxes, labels.classes, path)
        return [labels] * len(videos)
    with reading_labels(path):
        if found := read_annotations(path):
            _remark_left_out(found, path)
            return _each_video(found, videos, first_frame)
    labels = read_frame_labels(path, label_format)
    if not labels.numbered:
        raise InputError(f"{path}: labels one image; give the folder that holds such a file for each frame")
    return [labels] * len(videos)


def _each_video(found: Annotations, videos: list[Path], first_frame: int | None) -> list[FrameLabels | None]:
    boxes, images = found.boxes(), found.videos()
    if not images:
        raise ValueError("it labels no frame")

    def labels_of(name: str) -> FrameLabels:
        own, size = found.on_frames(boxes, images[name], first_frame)
        return FrameLabels(found.format, own, found.classes, size, found.left_out)

    return [None if name is None else labels_of(name) for name in match_videos(videos, list(images))]


def read_labels_by_image(path: Path) -> dict[str, FrameLabels]:
    """Return the labels of each image in a COCO or CVAT file, by the image's name without folders and ending."""
    with reading_labels(path):
        if not (found := read_annotations(path)):
            raise ValueError(f"CVAT's labels begin with <{ROOT_TAG}>")
        _remark_left_out(found, path)
        boxes, by_name = found.boxes(), {}
        for index, image in enumerate(found.images):
            if (name := PureWindowsPath(image.name).stem) in by_name:
                raise ValueError(f"two of its images are named {name!r}")
            own = boxes_at(boxes, index)
            by_name[name] = FrameLabels(found.format, own, found.classes, image.size, found.left_out, numbered=False)
    return by_name


def read_timed_labels(path: Path) -> FrameLabels:
    """Read COCO labels for scoring, with their crowds.

    They have the ids of our COCO results: `image_id` is the time, and `category_id` the class id + 1.
    """
    with reading_labels(path):
        found = read_annotations(path)
        if not found or not found.image_ids or not all(key.isdecimal() for key in found.image_ids):
            raise InputError(
                f"{path}: its frames have no times; `hsvt convert` gives them those of their video, and COCO's image "
                "ids may be times in microseconds"
            )
        del found.left_out["crowd_boxes"]
        _remark_left_out(found, path)
        boxes, classes = found.boxes_and_crowds(), found.classes
        boxes["t"] = np.array([int(key) for key in found.image_ids], np.int64)[boxes["t"]]
        labels = FrameLabels(found.format, boxes[np.argsort(boxes["t"], kind="stable")], classes, numbered=False)
    names = {key: classes[class_id] for key, class_id in found.category_ids.items()}
    if not all(key.isdecimal() and 1 <= int(key) <= MAX_CLASSES for key in names):
        return labels
    return labels.among(tuple(names.get(str(i + 1), f"class{i}") for i in range(max(map(int, names), default=0))))


def _remark_left_out(found: Annotations, path: Path) -> None:
    if found.left_out:
        from hsvt_deploy.progress import console  # rich is slow to load

        kinds = ", ".join(f"{_LEFT_OUT[kind]} ({count:,})" for kind, count in found.left_out.items())
        console.print(f"{path}: left out are {kinds}.")
