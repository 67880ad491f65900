"""Prophesee's `.dat`: a text header, two bytes of type and size, then eight bytes an event.

NumPy decodes it directly. Training seeks to random clips, which no streaming decoder offers.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from hsvt_deploy.errors import InputError, reading
from hsvt_deploy.events.recording import MAX_DISORDER_US, Events, Recording, make_events
from hsvt_deploy.spec import Size, check_size

_RECORD = np.dtype([("t", "<u4"), ("word", "<u4")])  # word: 14 bits of x, 14 of y, 4 of polarity
_CHANGE_DETECTION_TYPES = (0x00, 0x0C)
_BLOCK_EVENTS = 1 << 15
_MAX_HEADER_LINE = 4096


class DatRecording(Recording):
    def __init__(self, path: Path) -> None:
        with reading(path, "recording"), path.open("rb") as file:
            header = {}
            while file.peek(1)[:1] == b"%":
                key, _, value = file.readline(_MAX_HEADER_LINE)[1:].strip().partition(b" ")
                header[key.lower()] = value
            kind = file.read(2)
            if not header or len(kind) < 2 or kind[0] not in _CHANGE_DETECTION_TYPES or kind[1] != _RECORD.itemsize:
                raise InputError(f"{path}: not a Prophesee .dat file of change-detection events")
            stated = b"width" in header and b"height" in header
            sensor = check_size(Size(int(header[b"width"]), int(header[b"height"]))) if stated else None
            self._data_offset = file.tell()
        super().__init__(path, sensor)
        self._count, spare = divmod(path.stat().st_size - self._data_offset, _RECORD.itemsize)
        if spare:
            raise InputError(f"{path}: truncated; the last event has {spare} of its {_RECORD.itemsize} bytes")
        if not self._count:
            raise InputError(f"{path}: the recording holds no events")

    def stored_chunks(self, from_us: int | None) -> Iterator[Events]:
        starts_us = self._block_starts_us
        first = 0 if from_us is None else max(int(np.searchsorted(starts_us, from_us)) - 1, 0)
        with self.path.open("rb") as file:
            file.seek(self._data_offset + first * _BLOCK_EVENTS * _RECORD.itemsize)
            for start_us in starts_us[first:]:
                records = np.frombuffer(file.read(_BLOCK_EVENTS * _RECORD.itemsize), _RECORD)
                word = records["word"]
                yield make_events(_unwrap(records["t"], start_us), word & 0x3FFF, word >> 14 & 0x3FFF, word >> 28)

    @cached_property
    def span_us(self) -> tuple[int, int]:
        *_, last = self.chunks(int(self._block_starts_us[-1]) - MAX_DISORDER_US)
        return int(next(self.chunks())["t"][0]), int(last["t"][-1])

    @cached_property
    def _block_starts_us(self) -> np.ndarray:
        stamps = bytearray()
        with self.path.open("rb", buffering=0) as file:
            for event in range(0, self._count, _BLOCK_EVENTS):
                file.seek(self._data_offset + event * _RECORD.itemsize)
                stamps += file.read(4)
        wrapped = np.frombuffer(stamps, "<u4")
        return _unwrap(wrapped, int(wrapped[0]))


def _unwrap(wrapped_us: np.ndarray, first_us: int) -> np.ndarray:
    """Undo the wrap of the 32-bit clock, which comes every 71.6 minutes."""
    steps = np.diff(wrapped_us, prepend=wrapped_us[:1]).view(np.int32)
    return first_us + np.cumsum(steps, dtype=np.int64)


def write_dat(path: Path, chunks: Iterable[Events], sensor: Size) -> None:
    header = f"% Data file containing CD events.\n% Version 2\n% Height {sensor.height}\n% Width {sensor.width}\n"
    with path.open("wb") as file:
        file.write(header.encode() + bytes([_CHANGE_DETECTION_TYPES[0], _RECORD.itemsize]))
        for events in chunks:
            records = np.empty(len(events), _RECORD)
            x, y, polarity = (events[field].astype(np.uint32) for field in "xyp")
            records["t"], records["word"] = events["t"], x | y << 14 | polarity << 28
            file.write(records.tobytes())
