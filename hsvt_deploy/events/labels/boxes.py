"""Reads, writes and clips boxes in Prophesee's dtype, which holds labels and detections alike."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hsvt_deploy.errors import InputError, reading
from hsvt_deploy.events.readers.stored_array import open_npy
from hsvt_deploy.events.readers.time_units import check_precision
from hsvt_deploy.spec import MAX_CLASSES, Size

BOX_DTYPE = np.dtype(
    [
        ("t", "<u8"),
        ("x", "<f4"),
        ("y", "<f4"),
        ("w", "<f4"),
        ("h", "<f4"),
        ("class_id", "u1"),
        ("class_confidence", "<f4"),
        ("track_id", "<u4"),
    ]
)
"""A box has its time in microseconds, and its top-left corner and size in pixels."""

Boxes = NDArray[np.void]

CROWD_FIELD = "is_crowd"
"""Labels that are only scored may have this further field. A detection within a crowd is neither true nor false."""

_HEADER_BLOCK_BYTES = 256
_MAX_HEADER_BYTES = 39 * _HEADER_BLOCK_BYTES  # `np.load` refuses a header of over 10,000 bytes
_PREAMBLE_BYTES = np.lib.format.MAGIC_LEN + 2
_COUNT_DIGITS = 19
_CLASSES_COMMENT = " # classes: "
_OLD_FIELD_NAMES = {"ts": "t", "confidence": "class_confidence"}
_REQUIRED_FIELDS = ("t", "x", "y", "w", "h", "class_id")


def read_boxes(path: str | Path) -> Boxes:
    """Read a Prophesee `_bbox.npy`, with old or new field names, and sort it by time."""
    path = Path(path)
    with reading(path, "box file"), open_npy(path) as table:
        return as_boxes(np.asarray(table))


def is_box_table(dtype: np.dtype) -> bool:
    return {"w", "h"} <= set(dtype.names or ())


def as_boxes(table: np.ndarray) -> Boxes:
    """Convert a structured array with Prophesee's field names, and sort it by time."""
    columns = {_OLD_FIELD_NAMES.get(name, name): table[name].ravel() for name in table.dtype.names or ()}
    if missing := [name for name in _REQUIRED_FIELDS if name not in columns]:
        raise ValueError(f"it lacks the fields {', '.join(missing)}")
    boxes = np.zeros(table.size, BOX_DTYPE)
    boxes["class_confidence"] = 1
    for name in columns.keys() & set(BOX_DTYPE.names or ()):
        if not (np.abs(columns[name].astype(float)) <= np.finfo(np.float32).max).all():
            raise ValueError(f"{name} holds a value that is not finite")
        if name in ("t", "w", "h", "class_id") and (columns[name] < 0).any():
            raise ValueError(f"{name} holds a negative value")
        boxes[name] = columns[name]
    if (boxes["t"] != columns["t"]).any() or (boxes["t"] >> 62).any():
        raise ValueError("t must be a whole number of microseconds, not seconds or milliseconds")
    if columns["t"].dtype.kind == "f" and len(boxes):
        check_precision(columns["t"], 1)
    if (boxes["class_id"] != columns["class_id"]).any():
        raise ValueError(f"class_id must be a whole number below {MAX_CLASSES}")
    return boxes[np.argsort(boxes["t"], kind="stable")]


def make_boxes(corner: np.ndarray, size: np.ndarray, **fields: Any) -> Boxes:
    """Make boxes from their top-left corners and sizes, both (N, 2), and the values of any other fields."""
    columns = {"t": 0, "x": corner[:, 0], "y": corner[:, 1], "w": size[:, 0], "h": size[:, 1], "class_id": 0} | fields
    table = np.empty(len(corner), [(name, float) for name in columns])
    for name, values in columns.items():
        table[name] = values
    return as_boxes(table)


@contextmanager
def box_writer(path: Path, classes: tuple[str, ...] | None = None) -> Iterator[Callable[[Boxes], object]]:
    """Yield a function that appends detections to a `.npy` file, so that they need not be held in memory.

    `classes` are the model's. The file keeps them, so that `hsvt score` can match them with the labels' by name.
    """
    with path.open("wb") as file:
        header_bytes = file.write(_header(0, classes))
        yield lambda boxes: file.write(boxes.tobytes())
        count = (file.tell() - header_bytes) // BOX_DTYPE.itemsize
        file.seek(0)
        file.write(_header(count, classes))


def holds_our_detections(path: Path) -> bool:
    """Tell whether `box_writer` wrote the file, and nobody has saved over it since."""
    header = _stored_header(path)
    return header == _header((path.stat().st_size - len(header)) // BOX_DTYPE.itemsize, detection_classes(path))


def detection_classes(path: Path) -> tuple[str, ...] | None:
    """Return the class names that `box_writer` kept in the file, if any."""
    try:
        return tuple(json.loads(_stored_header(path).partition(_CLASSES_COMMENT.encode())[2]))
    except (ValueError, TypeError):
        return None


def _stored_header(path: Path) -> bytes:
    with path.open("rb") as file:
        preamble = file.read(_PREAMBLE_BYTES)
        return preamble + file.read(int.from_bytes(preamble[-2:], "little"))


def _header(count: int, classes: tuple[str, ...] | None) -> bytes:
    """Detections and labels share a dtype, and a `.npy` header takes no further key. So we mark our files by the
    order of its keys, which the format leaves free and NumPy always sorts, and keep class names in a comment."""
    text = repr({"shape": (count,), "fortran_order": False, "descr": BOX_DTYPE.descr})
    text += " " * (_COUNT_DIGITS - len(str(count)))  # the length must not depend on the count
    if classes:
        text += _CLASSES_COMMENT + json.dumps(classes)
    size = ((_PREAMBLE_BYTES + len(text)) // _HEADER_BLOCK_BYTES + 1) * _HEADER_BLOCK_BYTES
    if size > _MAX_HEADER_BYTES:
        return _header(count, None)
    length = size - _PREAMBLE_BYTES
    return np.lib.format.magic(1, 0) + length.to_bytes(2, "little") + f"{text:{length - 1}}\n".encode()


def corners(boxes: Boxes) -> np.ndarray:
    """Return (N, 4): left, top, right and bottom."""
    return np.stack([boxes["x"], boxes["y"], boxes["x"] + boxes["w"], boxes["y"] + boxes["h"]], axis=1)


def clip_boxes(boxes: Boxes, sensor: Size) -> Boxes:
    """Cut boxes at the sensor's edge, and drop those with nothing left."""
    clipped = boxes.copy()
    for start, length, limit in (("x", "w", sensor.width), ("y", "h", sensor.height)):
        end = boxes[start] + boxes[length]
        clipped[start] = boxes[start].clip(0, limit)
        leaves = (boxes[start] < 0) | (end > limit)
        clipped[length] = np.where(leaves, end.clip(0, limit) - clipped[start], boxes[length])
    return clipped[(clipped["w"] > 0) & (clipped["h"] > 0)]


def boxes_at(boxes: Boxes, t_us: int) -> Boxes:
    """Return the boxes of one frame. `boxes` must be in time order."""
    return boxes[bisect_left(boxes["t"], t_us) : bisect_right(boxes["t"], t_us)]


def check_class_ids(boxes: Boxes, classes: tuple[str, ...], source: Path) -> None:
    if len(boxes) and boxes["class_id"].max() >= len(classes):
        raise InputError(
            f"{source}: class id {boxes['class_id'].max()} is out of range for the classes {', '.join(classes)}"
        )
