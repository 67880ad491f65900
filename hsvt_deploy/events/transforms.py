"""Our histograms as a transform for tonic's datasets and `Compose`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hsvt_deploy.errors import InputError
from hsvt_deploy.events.event_array import NO_EVENTS
from hsvt_deploy.events.formats import checked_read_options, open_recording
from hsvt_deploy.events.histogram import count_into, stacked_histogram
from hsvt_deploy.events.readers.tables import checking_events
from hsvt_deploy.events.windows import cut_windows, window_ends_us
from hsvt_deploy.spec import HISTOGRAM_CHANNELS


@dataclass(frozen=True)
class ToHistograms:
    """Events to uint8 (windows, 20, height, width): the frames that the detector sees.

    Windows follow the clock, so silent ones are there too. `sensor_size` is tonic's (width, height, 2).
    """

    sensor_size: Any
    window_ms: float = 50

    def __call__(self, events: np.ndarray) -> np.ndarray:
        sensor, window_us = checked_read_options(self.sensor_size).sensor, round(self.window_ms * 1000)
        if sensor is None or window_us < 1:
            raise InputError("ToHistograms needs a sensor_size and a window_ms above zero")
        if not len(events):  # tonic's filters can leave none
            return stacked_histogram(NO_EVENTS, sensor)[None]
        # tonic's times are microseconds, also where a transform has made them fractions.
        chunks = list(open_recording(events, sensor, "us").chunks())
        ends_us = window_ends_us((int(chunks[0]["t"][0]), int(chunks[-1]["t"][-1])), window_us, np.empty(0))
        frames = np.zeros((len(ends_us), HISTOGRAM_CHANNELS, sensor.height, sensor.width), np.uint8)
        with checking_events():
            for frame, window in zip(frames, cut_windows(iter(chunks), ends_us, window_us), strict=True):
                count_into(frame, window)
        return frames
