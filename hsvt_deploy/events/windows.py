"""Cutting a stream of events into the windows that the network steps through."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from hsvt_deploy.events.recording import EVENT_DTYPE, Events, join_events


def window_ends_us(span_us: tuple[int, int], window_us: int, label_times_us: np.ndarray) -> np.ndarray:
    """End times, about a window apart, that cover a recording and fall on its label times.

    Without labels they are the multiples of the window. Of labels that come faster than
    windows, the one nearest to each step is taken.
    """
    first_us, last_us = span_us
    anchors = _thin(np.unique(label_times_us).astype(np.int64), window_us) or [(first_us // window_us + 1) * window_us]
    ends = [np.arange(anchors[0] - window_us, first_us, -window_us)[::-1], np.array(anchors[:1])]
    for previous, anchor in pairwise(anchors):
        count = max(round((anchor - previous) / window_us), 1)
        ends.append(previous + np.arange(1, count + 1) * (anchor - previous) // count)
    ends.append(np.arange(anchors[-1] + window_us, last_us + window_us, window_us))
    return np.concatenate(ends).astype(np.int64)


def _thin(times_us: np.ndarray, window_us: int) -> list[int]:
    kept = [int(t) for t in times_us[:1]]
    while kept:
        earliest = int(np.searchsorted(times_us, kept[-1] + window_us // 2, side="right"))
        if earliest == len(times_us):
            break
        ideal_us = kept[-1] + window_us
        after = int(np.searchsorted(times_us, ideal_us))
        candidates = times_us[max(after - 1, earliest) : after + 1]
        kept.append(int(candidates[np.abs(candidates - ideal_us).argmin()]))
    return kept


def cut_windows(chunks: Iterator[Events], ends_us: Iterable[int], window_us: int) -> Iterator[Events]:
    """For each end time T, the events of [T - window, T]. Both ends are closed, as in RVT."""
    pending = np.empty(0, EVENT_DTYPE)
    for end_us in ends_us:
        start_us = end_us - window_us
        parts = [pending]
        while not len(parts[-1]) or parts[-1]["t"][-1] <= end_us:
            chunk = next(chunks, None)
            if chunk is None:
                break
            if chunk["t"][-1] >= start_us:
                parts.append(chunk)
        pending = join_events(parts) if len(parts) > 1 else pending
        pending = pending[np.searchsorted(pending["t"], start_us) :]
        yield pending[: np.searchsorted(pending["t"], end_us, side="right")]
