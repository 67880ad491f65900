"""Finding the recordings of a split, whatever its layout."""

from pathlib import Path

from hsvt_deploy.errors import InputError
from hsvt_deploy.events import pedro_layout, prophesee_layout, rvt_layout
from hsvt_deploy.events.class_names import read_class_names
from hsvt_deploy.events.footage import Source

SPLITS = ("train", "val", "test")

_LAYOUTS = (rvt_layout.find_sources, pedro_layout.find_sources, prophesee_layout.find_sources)


def find_sources(path: Path) -> list[Source]:
    """The recordings in a split folder, or the one recording that `path` is."""
    if not path.exists():
        raise InputError(f"{path}: no such recording or folder")
    if path.is_file():
        return [pedro_layout.single_source(path) or prophesee_layout.single_source(path)]
    for find in _LAYOUTS:
        if sources := find(path):
            return sources
    if splits := [name for name in SPLITS if split_folder(path, name)]:
        raise InputError(f"{path}: holds splits, not recordings; name one, such as {split_folder(path, splits[-1])}")
    raise InputError(
        f"{path}: holds no recordings (expected NAME_td.dat beside NAME_bbox.npy, RVT's preprocessed folders "
        "or PEDRo's samples)"
    )


def split_folder(dataset: Path, split: str) -> Path | None:
    for parent in (dataset, dataset / "numpy"):  # the second is PEDRo's
        if parent.is_dir():
            for path in prophesee_layout.visible_entries(parent):
                if path.name.lower() == split and path.is_dir():
                    return path
    return None


def stated_classes(dataset: Path) -> tuple[str, ...] | None:
    return read_class_names(dataset) or pedro_layout.stated_classes(dataset)
