"""Our histograms against tonic's `ToFrame`: the same windows of the same events, ten time bins, taking turns.

python benchmarks/histograms.py [RECORDING ...]
"""

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
import tonic

from hsvt_deploy import ToHistograms, open_recording
from hsvt_deploy.events.event_array import Events, join_events
from hsvt_deploy.events.histogram import stacked_histogram
from hsvt_deploy.events.scenes import SCENE_SENSOR, generate_scene
from hsvt_deploy.events.windows import cut_windows, window_ends_us
from hsvt_deploy.spec import TIME_BINS, Size

WINDOW_US = 50_000
MAX_WINDOWS = 40  # tonic's frames for a whole recording are held at once
ROUNDS = 9


def cpu_ms(*contenders: Callable[[], object]) -> list[float]:
    """The median of each, after a round that compiles and warms caches."""
    rounds = []
    for _ in range(ROUNDS + 1):
        marks = [time.process_time()]
        for contender in contenders:
            contender()
            marks.append(time.process_time())
        rounds.append(np.diff(marks) * 1000)
    return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]


def compare(name: str, events: Events, sensor: Size) -> None:
    def for_tonic(part: Events) -> np.ndarray:
        return tonic.io.make_structured_array(*(part[field] for field in "xytp"))

    ends_us = window_ends_us((events["t"][0], events["t"][-1]), WINDOW_US, np.empty(0))[:MAX_WINDOWS]
    windows = [window for window in cut_windows(iter([events]), ends_us, WINDOW_US) if len(window) > TIME_BINS]
    tonic_windows, whole = list(map(for_tonic, windows)), for_tonic(events[events["t"] <= ends_us[-1]])
    to_bins = tonic.transforms.ToFrame((*sensor, 2), n_time_bins=TIME_BINS)
    to_frames = tonic.transforms.ToFrame((*sensor, 2), time_window=WINDOW_US // TIME_BINS, include_incomplete=True)
    ours, theirs, our_transform, their_transform = cpu_ms(
        lambda: [stacked_histogram(window, sensor).shape for window in windows],
        lambda: [to_bins(window).shape for window in tonic_windows],
        lambda: ToHistograms(sensor, WINDOW_US / 1000)(whole),
        lambda: to_frames(whole),
    )
    print(
        f"| {name} | {sensor} | {len(whole) // len(windows):,} | {ours / len(windows):.2f} | "
        f"{theirs / len(windows):.2f} | {theirs / ours:.1f}x | {their_transform / our_transform:.1f}x |"
    )


def main() -> None:
    print("| Recording | Sensor | Events a window | Ours, ms | ToFrame, ms | Speed-up | As a transform |")
    print("|---|---|---|---|---|---|---|")
    compare("generated scene", join_events([events for events, _ in generate_scene(0, MAX_WINDOWS)]), SCENE_SENSOR)
    for recording in map(open_recording, sys.argv[1:]):
        compare(recording.path.name, recording.read(), recording.sensor or recording.summary.extent)


if __name__ == "__main__":
    main()
