"""How many threads a run may use."""

import os
from functools import cache

import psutil


def thread_count() -> int:
    """The physical cores that this process may use, or OMP_NUM_THREADS, which torch obeys too."""
    stated = os.environ.get("OMP_NUM_THREADS", "")
    if stated.isdigit() and int(stated):
        return int(stated)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(_physical_cores(), allowed or 1)


@cache
def _physical_cores() -> int:
    return psutil.cpu_count(logical=False) or 1
