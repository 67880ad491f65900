"""Prophesee's folders: `NAME_td.dat` (or `_td.h5`, `_td.dat.h5`) beside `NAME_bbox.npy`."""

import re
from pathlib import Path

from hsvt_deploy.errors import InputError
from hsvt_deploy.events.footage import EventFootage, Footage, Source
from hsvt_deploy.events.formats import READERS, open_recording
from hsvt_deploy.events.labels import Boxes, read_boxes
from hsvt_deploy.spec import DetectorSpec, Size

LABEL_ENDING = "_bbox.npy"


class RawSource(Source):
    def stated_sensor(self) -> Size | None:
        return open_recording(self.path).sensor

    def read_labels(self) -> Boxes | None:
        return None if self.label_path is None else read_boxes(self.label_path)

    def _open(self, spec: DetectorSpec, labels: Boxes | None) -> Footage:
        return EventFootage(open_recording(self.path), spec, labels)


def recording_name(path: Path) -> str:
    return re.sub(r"_td(\.dat)?$", "", path.stem, flags=re.IGNORECASE)


def label_files(folder: Path) -> dict[str, Path]:
    """By recording name."""
    paths = (path for path in visible_entries(folder) if path.name.lower().endswith(LABEL_ENDING))
    return {path.name[: -len(LABEL_ENDING)]: path for path in paths}


def visible_entries(folder: Path) -> list[Path]:
    """Sorted, and without the `._NAME` twins that macOS leaves on other file systems."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def single_source(path: Path) -> Source:
    name = recording_name(path)
    return RawSource(name, path, label_files(path.parent).get(name))


def find_sources(folder: Path) -> list[Source]:
    labels = label_files(folder)
    recordings: dict[str, Path] = {}
    for path in visible_entries(folder):
        name = recording_name(path)
        belongs = name != path.stem or name in labels or path.suffix.lower() == ".dat"
        if belongs and path.suffix.lower() in READERS:
            recordings.setdefault(name, path)  # a .dat and its converted .h5 are one recording
    for name in sorted(labels.keys() - recordings.keys()):
        raise InputError(f"{labels[name]}: labels without a recording; {name}_td.dat is missing")
    return [RawSource(name, path, labels.get(name)) for name, path in recordings.items()]
