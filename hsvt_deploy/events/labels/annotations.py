"""Holds the boxes of a COCO or CVAT file, which labels many images, and tells which frame of which video each is."""

import math
import re
from array import array
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

import numpy as np
from numpy.lib.recfunctions import append_fields

from hsvt_deploy.events.labels.boxes import CROWD_FIELD, Boxes, make_boxes
from hsvt_deploy.spec import MAX_CLASSES, Size

MAX_BOXES = 5_000_000

Rectangle = tuple[float, float, float, float]
"""The values are left, top, width and height."""

_COLUMNS = 9


class Image(NamedTuple):
    video: str
    """The name of its video, or what its own name shares with those of the video's other frames."""
    name: str
    size: Size | None
    number: int | None = None
    """The frame's number, where the file states one apart from the name."""
    from_zero: bool = False
    """Whether `number` is known to count the video's frames from 0."""


class Annotations:
    """A format's reader adds images and boxes to this. Its methods raise ValueError."""

    def __init__(self, label_format: str) -> None:
        self.format = label_format
        self.left_out: Counter[str] = Counter()
        """How many entries of each kind are no object's box."""
        self.images: list[Image] = []
        self.image_ids: list[str] = []
        """COCO's id of each image."""
        self.category_ids: dict[str, int] = {}
        """The class id of each of COCO's category ids."""
        self._class_ids: dict[str, int] = {}
        self._rows = array("d")

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self._class_ids)

    def add_class(self, name: str) -> int:
        if (class_id := self._class_ids.setdefault(name, len(self._class_ids))) >= MAX_CLASSES:
            raise ValueError(f"it has over {MAX_CLASSES} classes")
        return class_id

    def add_image(self, image: Image) -> int:
        self.images.append(image)
        return len(self.images) - 1

    def add_box(
        self, image: int, box: Rectangle, class_name: str, track: int = 0, confidence: float = 1, is_crowd: bool = False
    ) -> None:
        self.check_room(1)
        self._rows.extend((image, *box, self.add_class(class_name), confidence, track, is_crowd))

    def check_room(self, boxes: int) -> None:
        if len(self._rows) // _COLUMNS + boxes > MAX_BOXES:
            raise ValueError(f"it has over {MAX_BOXES:,} boxes")

    def boxes(self) -> Boxes:
        """Return every object's box, with its image's index as `t`."""
        return self._boxes(crowds=False)

    def boxes_and_crowds(self) -> Boxes:
        """Return the objects' boxes and then the crowds', which the further field `CROWD_FIELD` marks."""
        objects, crowds = self._boxes(crowds=False), self._boxes(crowds=True)
        is_crowd = np.repeat([False, True], [len(objects), len(crowds)])
        return np.asarray(append_fields(np.concatenate([objects, crowds]), CROWD_FIELD, is_crowd, usemask=False))

    def _boxes(self, crowds: bool) -> Boxes:
        rows = np.array(self._rows).reshape(-1, _COLUMNS)
        rows = rows[rows[:, 8] == crowds]
        fields = {"t": rows[:, 0], "class_id": rows[:, 5], "class_confidence": rows[:, 6], "track_id": rows[:, 7]}
        return make_boxes(rows[:, 1:3], rows[:, 3:5], **fields)

    def videos(self) -> dict[str, list[int]]:
        """Return the indices of each video's images."""
        found: dict[str, list[int]] = {}
        for index, image in enumerate(self.images):
            found.setdefault(image.video, []).append(index)
        return found

    def on_frames(self, boxes: Boxes, indices: list[int], first_frame: int | None) -> tuple[Boxes, Size | None]:
        """Return those of `boxes` that lie on one video's images, with `t` counting frames from 0, and their size."""
        images = [self.images[index] for index in indices]
        if len(sizes := sorted({image.size for image in images if image.size})) > 1:
            raise ValueError(f"its images are {sizes[0]} and {sizes[1]}, but the frames of a video have one size")
        frames = np.zeros(len(self.images), np.uint64)
        frames[indices] = _frames(images, first_frame)
        own = boxes[np.isin(boxes["t"], indices)]
        own["t"] = frames[own["t"]]
        return own[np.argsort(own["t"], kind="stable")], sizes[0] if sizes else None


def enclosing(xs: Sequence[float], ys: Sequence[float]) -> Rectangle:
    if not all(map(math.isfinite, (*xs, *ys))):
        raise ValueError("a shape has a coordinate that is not finite")
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def rotated(box: Rectangle, degrees: float, ellipse: bool = False) -> Rectangle:
    """Return the upright box around a rectangle, or the ellipse in it, that is turned about its centre."""
    if not degrees:
        return box
    left, top, width, height = box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    sides = [(width * cos, height * sin), (width * sin, height * cos)]
    new_width, new_height = (math.hypot(*side) if ellipse else sum(side) for side in sides)
    return left + (width - new_width) / 2, top + (height - new_height) / 2, new_width, new_height


def stated_size(width: object, height: object) -> Size | None:
    size = Size(*(int(float(str(side or 0))) for side in (width, height)))
    return size if min(size) > 0 else None


def split_image_name(name: str) -> tuple[str, int | None]:
    """Split `clip/frame_0012.jpg` into `clip/frame_` and 12."""
    name = PureWindowsPath(name).as_posix()
    # Roboflow adds a hash. It numbers the images that it samples from a video, which are not all of its frames.
    stem = re.sub(r"(_[a-z]+\.rf\.\w+)?\.[a-z]\w{1,4}$", "", name, flags=re.IGNORECASE)
    is_sample = ".rf." in name and re.search(r"_(mp4|mov|avi|mkv|webm)-\d+$", stem, re.IGNORECASE)
    if not is_sample and (match := re.search(r"(?<!\d)\d{1,12}$", stem)):
        return stem[: match.start()], int(match[0])
    return str(PurePosixPath(name).parent), None


def frame_origin(lowest: int, first_frame: int | None, what: str) -> int:
    """Return the number of a video's first frame. `what` names the things whose numbers start at `lowest`."""
    if (first_frame is None and lowest > 1) or (first_frame or 0) > lowest:
        raise ValueError(f"its {what} start at {lowest}; say with --first-frame if frames count from 0 or 1")
    return lowest if first_frame is None else first_frame


def match_videos(videos: list[Path], names: list[str]) -> list[str | None]:
    """Return the one of a file's `names` that stands for each video, or else for the video's folder."""
    if len(videos) == len(names) == 1:
        return [*names]
    by_spelling: dict[str, list[str]] = {}
    for name in names:
        for spelling in _spellings(name):
            by_spelling.setdefault(spelling, []).append(name)
    folders = Counter(video.parent for video in videos)
    matched: dict[str, Path] = {}
    for video in videos:
        by_stem = by_spelling.get(video.stem.casefold(), [])
        by_folder = by_spelling.get(video.absolute().parent.name.casefold(), [])
        found = [name for name in by_stem if name in by_folder] or by_stem or by_folder * (folders[video.parent] == 1)
        if len(found) > 1:
            raise ValueError(f"both its videos {found[0]!r} and {found[1]!r} are named like {video}")
        if found and matched.setdefault(found[0], video) != video:
            raise ValueError(f"its video {found[0]!r} is named like both {matched[found[0]]} and {video}")
    if not matched:
        listed = ", ".join(map(repr, names[:8])) + f" and {len(names) - 8:,} more" * (len(names) > 8)
        raise ValueError(f"none of its videos is named like {videos[0].name}; it has {listed}")
    by_video = {video: name for name, video in matched.items()}
    return [by_video.get(video) for video in videos]


def _spellings(name: str) -> set[str]:
    parts = PureWindowsPath(name.casefold()).parts
    bare = [re.sub(r"([\s_.-]+(frame|img|image))?[\s_.-]*$", "", part) for part in parts]
    return {*parts, *bare, *(PurePosixPath(part).stem for part in (*parts, *bare))}


def _frames(images: list[Image], first_frame: int | None) -> list[int]:
    """Names go before COCO's `frame_id`, which converters count anew in each part of a video."""
    is_known = all(image.from_zero for image in images)
    numbers = [] if is_known else [split_image_name(image.name)[1] for image in images]
    if is_known or (None in numbers and all(image.number is not None for image in images)):
        numbers = [image.number for image in images]
    named: dict[int, str] = {}
    for image, number in zip(images, numbers, strict=True):
        if number is None or number < 0:
            raise ValueError(f"its image {image.name!r} has no frame number, as frame_0001.jpg has")
        if number in named:
            raise ValueError(f"its images {named[number]!r} and {image.name!r} have the same frame number")
        named[number] = image.name
    origin = 0 if is_known else frame_origin(min(named), first_frame, "images")
    return [number - origin for number in named]
