"""How long a run takes for a frame, from histogram to boxes."""

import statistics
import time
from collections.abc import Mapping

from hsvt_deploy.boxes import decode_boxes
from hsvt_deploy.events.footage import Footage
from hsvt_deploy.sims.runs import Run
from hsvt_deploy.spec import DetectorSpec

_WARM_UP_FRAMES = 2
_FRAMES_A_TURN = 10
_TURNS = 3


def time_runs(runs: Mapping[str, Run], footage: Footage, frames: int, spec: DetectorSpec) -> dict[str, float]:
    """Median milliseconds over the first frames. Runs take turns, so that a busy moment does not fall on one alone."""
    times_ms: dict[str, list[float]] = {name: [] for name in runs}
    for run in runs.values():
        run.reset()
    turn = _WARM_UP_FRAMES + _FRAMES_A_TURN
    for start in range(0, min(frames, _TURNS * turn), turn):
        for name, run in runs.items():
            turn_ms = []
            for histogram in footage.histograms(start, min(start + turn, frames)):
                began = time.perf_counter()
                decode_boxes(run.step(histogram), 0, spec)
                turn_ms.append(1000 * (time.perf_counter() - began))
            # The first frames of a turn find caches cold and the last run's threads still spinning.
            times_ms[name] += turn_ms[_WARM_UP_FRAMES:] or turn_ms[-1:]
    return {name: statistics.median(values) for name, values in times_ms.items()}
