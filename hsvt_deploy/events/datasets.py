"""Finding the recordings of a split, whatever its layout."""

import json
from pathlib import Path

from hsvt_deploy.errors import InputError, reading
from hsvt_deploy.events import prophesee_layout
from hsvt_deploy.events.footage import Source

CLASS_NAMES_FILE = "label_map_dictionary.json"
"""Prophesee's `{"0": "pedestrian", ...}`, in the dataset's top folder."""

_LAYOUTS = (prophesee_layout.find_sources,)


def find_sources(path: Path) -> list[Source]:
    """The recordings in a split folder, or the one recording that `path` is."""
    if not path.exists():
        raise InputError(f"{path}: no such recording or folder")
    if path.is_file():
        return [prophesee_layout.single_source(path)]
    for find in _LAYOUTS:
        if sources := find(path):
            return sources
    if splits := [name for name in ("train", "val", "test") if split_folder(path, name)]:
        raise InputError(f"{path}: holds splits, not recordings; name one, such as {split_folder(path, splits[-1])}")
    raise InputError(f"{path}: holds no recordings (expected NAME_td.dat beside NAME_bbox.npy)")


def split_folder(dataset: Path, split: str) -> Path | None:
    for parent in (dataset, dataset / "numpy"):  # the second is PEDRo's
        if parent.is_dir():
            for path in prophesee_layout.visible_entries(parent):
                if path.name.lower() == split and path.is_dir():
                    return path
    return None


def stated_classes(dataset: Path) -> tuple[str, ...] | None:
    path = dataset / CLASS_NAMES_FILE
    if not path.exists():
        return None
    with reading(path, "map from class ids 0, 1, ... to names"):
        names = json.loads(path.read_bytes())
        return tuple(str(names[str(class_id)]) for class_id in range(len(names)))
