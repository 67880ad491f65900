"""Writers of each format that share no code with the readers: the libraries' own, or bytes laid out by hand."""

import struct
from itertools import groupby

import faery
import h5py
import hdf5plugin
import numpy as np
import pytest
from faery.extension import evt
from rosbags.rosbag1 import Writer
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from hsvt_deploy.events.event_array import make_events
from hsvt_deploy.events.readers.dat import write_dat
from hsvt_deploy.spec import Size

SENSOR = Size(90, 60)


def _random_events(seed, count, first_us=0, mean_gap_us=20):
    rng = np.random.default_rng(seed)
    t_us = first_us + np.cumsum(rng.integers(0, 2 * mean_gap_us + 1, count))
    return make_events(t_us, rng.integers(90, size=count), rng.integers(60, size=count), rng.integers(2, size=count))


def _columns(events, order):
    return np.column_stack([events[field].astype(np.int64) for field in order])


def _for_faery(events):
    converted = np.empty(len(events), faery.EVENTS_DTYPE)
    for field in "txyp":
        converted[field] = events[field]
    return converted


def _raw(version):
    def write(path, events):
        with evt.Encoder(path, version, False, tuple(SENSOR), True) as encoder:
            encoder.write({"events": _for_faery(events)})

    return write


def _aedat(path, events):
    faery.events_stream_from_array(_for_faery(events), tuple(SENSOR)).to_file(path, zero_t0=False)


def _rvt_hdf5(path, events):
    with h5py.File(path, "w") as file:
        for field in "xypt":
            file.create_dataset(f"events/{field}", data=events[field], **hdf5plugin.Blosc("zstd"))
        file["events/width"], file["events/height"] = SENSOR


def _dsec_hdf5(path, events):
    with h5py.File(path, "w") as file:
        for field in "xyp":
            file[f"events/{field}"] = events[field]
        file["t_offset"], file["ms_to_idx"] = events["t"][0], [0]
        file["events/t"] = (events["t"] - events["t"][0]).astype(np.uint32)


def _ecf_run(value, count, word, count_bits):
    full = (1 << count_bits) - 1
    return struct.pack(word, value << count_bits | min(count, full)) + struct.pack("<H", count) * (count >= full)


def _ecf_runs(values, word, count_bits):
    return b"".join(_ecf_run(value, len(list(run)), word, count_bits) for value, run in groupby(values))


def _ecf_packed(values, word, quarter):
    data, values = b"", [*values, 0, 0, 0]
    for a, b, c, d in zip(*[iter(values)] * 4, strict=False):
        words = (a << quarter | b % 2**quarter, b >> quarter << 2 * quarter | c % 4**quarter)
        data += struct.pack(f"<3{word}", *words, c >> 2 * quarter << 3 * quarter | d)
    return data


def _ecf_chunk(events, flags):
    t, x, y, p = (events[field].tolist() for field in "txyp")
    data, now = struct.pack("<Iq", len(t) << 2 | flags, t[0]), t[0]
    for time, run in groupby(t):
        step, now = time - now, time
        if step >= 15:
            data, step = data + bytes(0xF0 | int(digit, 16) for digit in reversed(f"{step:x}")), 0
        data += _ecf_run(step, len(list(run)), "B", 4)
    if flags == 2:
        return data + _ecf_packed(
            [row << 12 | column << 1 | on for row, column, on in zip(y, x, p, strict=True)], "I", 8
        )
    data += _ecf_runs(y, "<H", 5)
    if flags == 1:
        return data + _ecf_packed([column << 1 | on for column, on in zip(x, p, strict=True)], "H", 4)
    words = []
    for previous, column in zip([None, *x], x, strict=False):
        if words and previous < column <= (words[-1] >> 5) + 5:
            words[-1] |= 32 >> column - (words[-1] >> 5)
        else:
            words.append(column << 5)
    return data + struct.pack(f"<{len(words)}H", *words) + _ecf_runs(p, "B", 7)


def _metavision_hdf5(compressed):
    def write(path, events):
        kind = np.dtype([("x", "<u2"), ("y", "<u2"), ("p", "<i2"), ("t", "<i8")], align=True)
        with h5py.File(path, "w") as file:
            file.attrs["geometry"] = str(SENSOR)
            if not compressed:
                file["CD/events"] = events[["x", "y", "p", "t"]].astype(kind)
                return
            layout = {"chunks": (500,), "maxshape": (None,), "compression": 0x8ECF, "allow_unknown_filter": True}
            stored = file.create_dataset("CD/events", (len(events),), kind, **layout)
            for number, start in enumerate(range(0, len(events), 500)):
                stored.id.write_direct_chunk((start,), _ecf_chunk(events[start : start + 500], number % 3))

    return write


def _bag(path, events):
    store = get_typestore(Stores.ROS1_NOETIC)
    store.register(get_types_from_msg("uint16 x\nuint16 y\ntime ts\nbool polarity", "dvs_msgs/msg/Event"))
    fields = "Header header\nuint32 height\nuint32 width\ndvs_msgs/Event[] events"
    store.register(get_types_from_msg(fields, "dvs_msgs/msg/EventArray"))
    names = ("dvs_msgs/msg/Event", "dvs_msgs/msg/EventArray", "std_msgs/msg/Header", "builtin_interfaces/msg/Time")
    event, array, header, time = (store.types[name] for name in names)
    with Writer(path) as bag:
        link = bag.add_connection("/cam0/events", names[1], typestore=store)
        for number, part in enumerate(np.array_split(events, 3)):
            items = [event(x, y, time(t // 10**6, t % 10**6 * 1000), bool(p)) for t, x, y, p in part.tolist()]
            message = array(header(number, time(0, 0), "camera"), SENSOR.height, SENSOR.width, items)
            bag.write(link, number + 1, store.serialize_ros1(message, names[1]))


def _atis(path, events):
    path.write_bytes(b"".join(bytes([x, y]) + (p << 23 | t).to_bytes(3) for t, x, y, p in events.tolist()))


def _seconds_text(path, events):
    path.write_text("".join(f"{t // 10**6}.{t % 10**6:06} {x} {y} {p}\n" for t, x, y, p in events.tolist()))


def _tonic_npy(path, events):
    np.save(path, events[["x", "y", "t", "p"]].astype([("x", "i2"), ("y", "i2"), ("t", "i8"), ("p", "?")]))


WRITERS = {
    "a_td.dat": lambda path, events: write_dat(path, [events], SENSOR),
    "evt2.raw": _raw("evt2"),
    "evt3.raw": _raw("evt3"),
    "a.aedat4": _aedat,
    "rvt_td.h5": _rvt_hdf5,
    "dsec.h5": _dsec_hdf5,
    "metavision.hdf5": _metavision_hdf5(compressed=False),
    "ecf.hdf5": _metavision_hdf5(compressed=True),
    "esim.bag": _bag,
    "atis.bin": _atis,
    "tonic.npy": _tonic_npy,
    "pedro.npy": lambda path, events: np.save(path, _columns(events, "txyp")),
    "by_column.npy": lambda path, events: np.save(path, np.asfortranarray(_columns(events, "txyp"), float)),
    "columns.npz": lambda path, events: np.savez_compressed(
        path, t=events["t"], x=events["x"], y=events["y"], p=events["p"].astype(np.int8) * 2 - 1
    ),
    "records.npz": lambda path, events: np.savez(path, arr_0=events),
    "seconds.txt": _seconds_text,
    "header.CSV": lambda path, events: np.savetxt(path, _columns(events, "xypt"), "%d", ",", header="x,y,p,t"),
}


def pytest_generate_tests(metafunc):
    if "file_name" in metafunc.fixturenames:
        metafunc.parametrize("file_name", WRITERS)


@pytest.fixture(scope="session")
def random_events():
    """In time order, on a 90x60 sensor."""
    return _random_events


@pytest.fixture(scope="session")
def ecf_chunk():
    return _ecf_chunk


@pytest.fixture(scope="session")
def write_recording(tmp_path_factory):
    """Write events in the format that a key of `WRITERS` stands for, in a new folder."""

    def write(name, events):
        path = tmp_path_factory.mktemp("recording") / name
        WRITERS[name](path, events)
        return path

    return write
