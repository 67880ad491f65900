"""How the engine's kernels share the cores: Numba's one pool, and equal, fixed stretches of work.

A thread gets the same stretch of the image in every kernel, so its data stays in that core's cache.
"""

from collections.abc import Callable

import numba
import numpy as np

from hsvt_deploy.sims.cores import thread_count

_ONLY_PRANGE = dict.fromkeys(
    ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"), False
)


def across_threads(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a function whose `prange` runs over threads."""
    return numba.njit(cache=True, nogil=True, error_model="numpy", parallel={"prange": True, **_ONLY_PRANGE})(function)


@numba.njit(forceinline=True)
def stretch(count: int, thread: int, threads: int) -> tuple[int, int]:
    return count * np.int64(thread) // threads, count * (np.int64(thread) + 1) // threads


def engine_threads() -> int:
    """Size the pool for the calling thread, and say how large it is."""
    threads = min(thread_count(), numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    return threads
