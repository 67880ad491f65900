"""A recording is a stream of time-ordered chunks of events."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hsvt_deploy.errors import InputError
from hsvt_deploy.spec import Size

EVENT_DTYPE = np.dtype([("t", "<i8"), ("x", "<u2"), ("y", "<u2"), ("p", "u1")], align=True)
"""Microseconds, column, row and polarity (1 is ON)."""

Events = NDArray[np.void]

MAX_DISORDER_US = 10_000
"""How late an event may be stored and still be sorted into place."""


def make_events(t_us: np.ndarray, x: np.ndarray, y: np.ndarray, polarity: np.ndarray) -> Events:
    events = np.empty(len(t_us), EVENT_DTYPE)
    events["t"], events["x"], events["y"], events["p"] = t_us, x, y, polarity > 0
    return events


def join_events(parts: list[Events]) -> Events:
    # As plain words, because NumPy joins records field by field, ten times slower.
    return np.concatenate([part.view(np.int64) for part in parts]).view(EVENT_DTYPE)


class Summary(NamedTuple):
    events: int
    on_events: int
    first_us: int
    last_us: int
    extent: Size
    """The smallest sensor that holds every event."""


class Recording(ABC):
    """One file of events. A format supplies `stored_chunks`; everything else reads `chunks`."""

    def __init__(self, path: Path, sensor: Size | None) -> None:
        self.path = path
        self.sensor = sensor
        """None where the file does not state it."""

    @abstractmethod
    def stored_chunks(self, from_us: int | None) -> Iterator[Events]:
        """Events in the file's order. A format that can seek may skip those before `from_us`."""

    def chunks(self, from_us: int | None = None) -> Iterator[Events]:
        """Non-empty chunks of events in time order, from `from_us` or earlier."""
        held = np.empty(0, EVENT_DTYPE)
        for stored in self.stored_chunks(None if from_us is None else from_us - MAX_DISORDER_US):
            if not len(stored):
                continue
            events = join_events([held, stored])
            if np.any(events["t"][1:] < events["t"][:-1]):
                self._check_disorder(events["t"])
                events = events.take(np.argsort(events["t"], kind="stable"))
            settled = np.searchsorted(events["t"], events["t"][-1] - MAX_DISORDER_US)
            held = events[settled:]
            if settled:
                yield events[:settled]
        if len(held):
            yield held

    @cached_property
    def summary(self) -> Summary:
        """Reads the whole file."""
        events = on_events = first_us = last_us = width = height = 0
        for chunk in self.chunks():
            first_us, last_us = first_us if events else int(chunk["t"][0]), int(chunk["t"][-1])
            events, on_events = events + len(chunk), on_events + int(np.count_nonzero(chunk["p"]))
            width, height = max(width, int(chunk["x"].max()) + 1), max(height, int(chunk["y"].max()) + 1)
        if not events:
            raise InputError(f"{self.path}: the recording holds no events")
        if self.sensor and (width > self.sensor.width or height > self.sensor.height):
            raise InputError(
                f"{self.path}: events reach x={width - 1}, y={height - 1}, outside its sensor of {self.sensor}"
            )
        return Summary(events, on_events, first_us, last_us, Size(width, height))

    @cached_property
    def span_us(self) -> tuple[int, int]:
        """The times of the first and the last event."""
        return self.summary.first_us, self.summary.last_us

    def _check_disorder(self, t_us: np.ndarray) -> None:
        lateness = np.maximum.accumulate(t_us) - t_us
        worst = int(lateness.argmax())
        if lateness[worst] > MAX_DISORDER_US:
            raise InputError(
                f"{self.path}: time runs back from {t_us[worst] + lateness[worst]} to {t_us[worst]} us; "
                "the recording is damaged or several were joined"
            )
