"""Removes hot pixels and background noise from a window's histogram.

A pixel is hot if it fires through much of the window while its neighbours are quiet. The filter then measures the
window's background rate, and keeps a pixel's events only where its neighbourhood has more of that polarity than the
background explains. It remembers nothing between windows.
"""

import math

import numpy as np

from hsvt_deploy.events.histogram import Histogram
from hsvt_deploy.spec import TIME_BINS, DetectorSpec

TILE = 16
QUIET_SHARE = 0.25
"""At least this share of the tiles is taken to show nothing but background."""
TOLERATED_EVENTS = 0.002
"""The filter lets this much background pass, in events of one polarity a pixel a window."""
HOT_BINS = 5
"""A hot pixel fires in at least this many time bins. With fewer, a real sensor's bursts would count too."""

_NEIGHBOURHOOD = 9


def filtered_for(spec: DetectorSpec, histogram: Histogram) -> Histogram:
    """Apply the filter if the detector was trained with it."""
    return without_noise(histogram) if spec.noise_filter else histogram


def without_noise(histogram: Histogram) -> Histogram:
    """Return a copy of the histogram (20, height, width) without the hot pixels and those that lack support."""
    filtered = np.array(histogram, order="C")
    polarities = filtered.reshape(2, TIME_BINS, *histogram.shape[1:])
    counts = polarities.sum(axis=1, dtype=np.uint16)
    rows, columns = _hot_pixels(polarities, counts[0] + counts[1])
    filtered[:, rows, columns] = counts[:, rows, columns] = 0
    for bins, own in zip(polarities, counts, strict=True):
        if (support := least_support(background_rate(own > 0))) > 1:
            bins *= (_events_nearby(own) >= support).view(np.uint8)
    return filtered


def background_rate(fired: np.ndarray) -> float:
    """Estimate the background's events a pixel from the share of a quiet tile's pixels that `fired`.

    Pixels are counted, and not events, so that a hot pixel weighs no more than any other.
    """
    rows, columns = (side // TILE for side in fired.shape)
    if not rows * columns:
        return 0.0
    in_columns = fired[: rows * TILE].view(np.uint8).reshape(rows, TILE, -1).sum(axis=1, dtype=np.uint8)
    in_tiles = np.sort(in_columns[:, : columns * TILE].reshape(-1, TILE).sum(axis=1))
    return -math.log1p(-min(int(in_tiles[int(QUIET_SHARE * len(in_tiles))]), TILE**2 - 1) / TILE**2)


def least_support(rate: float) -> int:
    """Return the fewest events in 3x3 pixels at which no more than `TOLERATED_EVENTS` of the background pass."""
    # An event of a Poisson process finds a Poisson number of others in its neighbourhood.
    mean, support, passing = _NEIGHBOURHOOD * rate, 1, 1.0
    chance = math.exp(-mean)
    while rate * passing > TOLERATED_EVENTS:
        passing -= chance
        chance *= mean / support
        support += 1
    return support


def _hot_pixels(polarities: np.ndarray, events: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of the pixels that fire in `HOT_BINS` bins, and more than all their neighbours."""
    suspects = np.flatnonzero((events >= HOT_BINS) & (2 * events > _events_nearby(events)))
    rows, columns = np.divmod(suspects, events.shape[1])
    is_hot = polarities[:, :, rows, columns].any(axis=0).sum(axis=0) >= HOT_BINS
    return rows[is_hot], columns[is_hot]


def _events_nearby(counts: np.ndarray) -> np.ndarray:
    """Sum the counts (height, width) of the 3x3 pixels around each pixel."""
    padded = np.pad(counts, 1)
    in_columns = padded[:-2] + padded[1:-1] + padded[2:]
    return in_columns[:, :-2] + in_columns[:, 1:-1] + in_columns[:, 2:]
