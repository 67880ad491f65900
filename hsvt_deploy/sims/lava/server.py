"""The process from which Lava runtimes are forked: `python -m hsvt_deploy.sims.lava.server SOCKET`.

Lava forks a process for each of its own, hangs when one of them dies, and orphans them all when
its parent does. So it never runs in the user's process. Each runtime gets a process here and a
lifeline: a socket that every one of its processes watches, and ends on as soon as it closes.
"""

import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from hsvt_deploy.sims.lava.runtime import RunningPlan, use_anonymous_memory


def serve(control: socket.socket) -> None:
    multiprocessing.set_start_method("fork")
    use_anonymous_memory()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the runtimes
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        if os.fork() == 0:
            control.close()
            _host_runtime(Connection(descriptors[0]), descriptors[1])
        for descriptor in descriptors:
            os.close(descriptor)
    with suppress(ChildProcessError):
        os.wait()  # returns only once every runtime has ended


def _host_runtime(requests: Connection, lifeline: int) -> None:
    """Build the plan that arrives first, then answer each input with a step. Never returns."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # it ends the workers, which this process must outlive to reap

    def in_worker() -> None:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        requests.close()  # or the user's process would not see this host die
        _in_background(lambda: os.read(lifeline, 1), then=lambda: os._exit(0))

    os.register_at_fork(after_in_child=in_worker)
    _in_background(lambda: os.read(lifeline, 1), then=_end_runtime)
    _in_background(_wait_for_a_worker_to_end, then=_end_runtime)
    try:
        plan = RunningPlan(requests.recv())
        while True:
            requests.send(plan.step(requests.recv()))
    except (EOFError, ConnectionError):
        pass
    except Exception:
        requests.send(traceback.format_exc())
    finally:
        _end_runtime()


def _in_background(wait: Callable[[], object], then: Callable[[], object]) -> None:
    def watch() -> None:
        with suppress(OSError):
            wait()
        then()

    threading.Thread(target=watch, daemon=True).start()


def _wait_for_a_worker_to_end() -> None:
    """Workers never end by themselves."""
    while True:
        with suppress(ChildProcessError):
            os.wait()
            return
        time.sleep(0.05)  # there are none yet


def _end_runtime() -> None:
    """Lava's own `stop` hangs before the first step and after any fault, so the workers are simply ended."""
    with suppress(ChildProcessError):
        while True:
            os.killpg(0, signal.SIGHUP)
            os.wait()
    os._exit(0)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
