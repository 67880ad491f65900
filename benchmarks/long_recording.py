"""Peak memory and CPU time of `inspect` and `detect` on a recording, and on one ten times as long. Linux only.

python benchmarks/long_recording.py BUNDLE [--gigabytes 2]
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np

from hsvt_deploy import open_bundle
from hsvt_deploy.events.event_array import Events, make_events
from hsvt_deploy.events.readers.dat import write_dat
from hsvt_deploy.spec import Size

BLOCK_EVENTS = 250_000
BLOCK_US = 50_000  # five million events a second: a busy street
SHARES = {".dat": 1, ".h5": 0.2, ".txt": 0.02}
"""Of the events in the `.dat`, for formats that are slower to write."""

# The child reports its own peak, since `getrusage` would count this process's memory too.
CHILD = """
import re, sys, time
from hsvt_deploy.cli.commands import hsvt
hsvt(sys.argv[1:], standalone_mode=False)
print(time.process_time(), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def noise(blocks: int, sensor: Size) -> Iterator[Events]:
    rng = np.random.default_rng(0)
    t_us, x, y, polarity = (rng.integers(limit, size=BLOCK_EVENTS) for limit in (BLOCK_US, *sensor, 2))
    t_us.sort()
    for block in range(blocks):
        yield make_events(t_us + block * BLOCK_US, x, y, polarity)


def write(path: Path, blocks: int, sensor: Size) -> None:
    if path.suffix == ".dat":
        write_dat(path, noise(blocks, sensor), sensor)
    elif path.suffix == ".txt":
        with path.open("w") as text:
            for events in noise(blocks, sensor):
                text.writelines(f"{t} {x} {y} {p}\n" for t, x, y, p in events.tolist())
    else:
        with h5py.File(path, "w") as file:
            for block, events in enumerate(noise(blocks, sensor)):
                for field in "txyp":
                    shape, kind = (blocks * BLOCK_EVENTS,), events.dtype[field]
                    column = file.require_dataset(
                        f"events/{field}", shape, kind, chunks=(50_000,), **hdf5plugin.Blosc()
                    )
                    column[block * BLOCK_EVENTS : (block + 1) * BLOCK_EVENTS] = events[field]


def measure(*arguments: object) -> str:
    command = [sys.executable, "-c", CHILD, *map(str, arguments)]
    seconds, kilobytes = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-2:]
    return f"{float(seconds):.1f} s, {int(kilobytes) / 1000:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--gigabytes", type=float, default=2, help="of the longer .dat file")
    options = parser.parse_args()
    sensor = open_bundle(options.bundle).manifest.spec.sensor
    print("| Format | Events | File | `inspect` | `detect` |\n|---|---|---|---|---|")
    for suffix, share in SHARES.items():
        shorter = max(round(options.gigabytes * 1e9 / 8 * share / BLOCK_EVENTS / 10), 1)
        for blocks in (shorter, 10 * shorter):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"long{suffix}")
                write(path, blocks, sensor)
                results = measure("inspect", path), measure("detect", options.bundle, path, "--out", f"{path}.npy")
                sizes = f"{blocks * BLOCK_EVENTS / 1e6:g} M | {path.stat().st_size / 1e6:,.0f} MB"
                print(f"| `{suffix}` | {sizes} | {' | '.join(results)} |", flush=True)


if __name__ == "__main__":
    main()
