"""RVT's stacked histogram: the network's view of one window of events."""

import numba
import numpy as np
from numpy.typing import NDArray

from hsvt_deploy.events.event_array import Events
from hsvt_deploy.spec import HISTOGRAM_CHANNELS, TIME_BINS, Size

MAX_COUNT = 10

Histogram = NDArray[np.uint8]
"""(20, height, width); channel = polarity * 10 + time bin."""


def stacked_histogram(events: Events, sensor: Size) -> Histogram:
    """Count events in ten bins that span the first to the last event. Counts stop at ten."""
    histogram = np.zeros((HISTOGRAM_CHANNELS, sensor.height, sensor.width), np.uint8)
    count_into(histogram, events)
    return histogram


def count_into(histogram: Histogram, events: Events) -> None:
    """Raises ValueError for an event outside the histogram."""
    if len(events) and (stray := _count(events["t"], events["x"], events["y"], events["p"], histogram)) >= 0:
        event, sensor = events[stray], Size(histogram.shape[2], histogram.shape[1])
        raise ValueError(f"the event at x={event['x']}, y={event['y']}, t={event['t']} us is outside {sensor}")


def resampled(histogram: Histogram, scale: float, size: Size) -> Histogram:
    """Scaled into the top left of a frame of `size`. Each pixel takes its nearest, so counts stay one pixel's."""
    _, height, width = histogram.shape
    rows, columns = (((np.arange(side) + 0.5) / scale).astype(np.intp) for side in (size.height, size.width))
    rows, columns = rows[rows < height], columns[columns < width]
    frame = np.zeros((HISTOGRAM_CHANNELS, size.height, size.width), np.uint8)
    frame[:, : len(rows), : len(columns)] = histogram.take(rows, axis=1).take(columns, axis=2)
    return frame


def downsampled(histogram: Histogram, factor: int) -> Histogram:
    """The centre pixel of each `factor` x `factor` block, as torch's `nearest-exact` takes it for RVT."""
    _, height, width = histogram.shape
    centres = histogram[:, factor // 2 :: factor, factor // 2 :: factor]
    return np.ascontiguousarray(centres[:, : height // factor, : width // factor])


@numba.njit(cache=True, nogil=True)
def _count(t_us: np.ndarray, x: np.ndarray, y: np.ndarray, polarity: np.ndarray, histogram: np.ndarray) -> int:
    """Returns the index of the first event outside the sensor, or -1."""
    _, height, width = histogram.shape
    first_us = t_us.min()
    duration = np.float32(max(t_us.max() - first_us, 1))
    for i in range(len(t_us)):
        if not (0 <= x[i] < width and 0 <= y[i] < height):
            return i
        # In float32, as RVT computes it: wider arithmetic moves events at the edge of a bin.
        time_bin = min(int(np.float32(t_us[i] - first_us) / duration * np.float32(TIME_BINS)), TIME_BINS - 1)
        channel = time_bin + (TIME_BINS if polarity[i] > 0 else 0)
        if histogram[channel, y[i], x[i]] < MAX_COUNT:
            histogram[channel, y[i], x[i]] += 1
    return -1
