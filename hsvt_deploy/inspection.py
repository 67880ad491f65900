"""Plain facts about a file or an architecture."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hsvt_deploy.errors import InputError
from hsvt_deploy.options import gather_options
from hsvt_deploy.spec import DetectorSpec, Size

if TYPE_CHECKING:
    from hsvt_deploy.model.hsvt import HsVT

GEN1_SENSOR = Size(304, 240)
GEN1_CLASSES = 2

# Imports stand inside the functions: only a model needs torch, which takes seconds to load.


def inspect(path: str | Path) -> dict[str, Any]:
    """Describe a recording, a label file, a checkpoint or a bundle. The key `kind` says which it is."""
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if path.is_dir() or path.name == "manifest.json":
        return _bundle(path if path.is_dir() else path.parent)
    if path.suffix.lower() == ".safetensors":
        return _checkpoint(path)
    return _labels(path) if path.suffix.lower() == ".npy" else _recording(path)


def inspect_architecture(size: str = "tiny", **config: Any) -> dict[str, Any]:
    """Describe an HsVT at GEN1's 304x240 and two classes. `config` takes the other fields of `ModelConfig`."""
    from hsvt_deploy.model.config import ModelConfig
    from hsvt_deploy.model.hsvt import HsVT

    model = HsVT(gather_options(ModelConfig, None, config | {"size": size}), GEN1_CLASSES).eval()
    return {"kind": "architecture", **_model(model, GEN1_SENSOR)}


def _model(model: "HsVT", size: Size) -> dict[str, Any]:
    from hsvt_deploy.model.survey import survey_model

    return {
        "config": model.config.model_dump(mode="json"),
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "macs": survey_model(model, size).macs(),
    }


def _spec(spec: DetectorSpec) -> dict[str, Any]:
    extras = {"window_ms": spec.window_us / 1000, "downsample": spec.downsample, "classes": list(spec.classes)}
    return spec.sensor._asdict() | extras


def _checkpoint(path: Path) -> dict[str, Any]:
    from hsvt_deploy.model.checkpoint import load_checkpoint

    checkpoint = load_checkpoint(path)
    model = _model(checkpoint.model, checkpoint.spec.input_size)
    return {"kind": "checkpoint", **_spec(checkpoint.spec), **model, "training": checkpoint.training}


def _bundle(folder: Path) -> dict[str, Any]:
    from hsvt_deploy.bundle.folder import open_bundle

    manifest = open_bundle(folder).manifest
    return {
        "kind": "bundle",
        **_spec(manifest.spec),
        "config": manifest.architecture,
        "lacks": list(manifest.lacks),
        "spiking_neurons": sum(circuit.spiking_neurons for circuit in manifest.circuits),
        "partitions": [partition.model_dump(include={"name", "kind", "file"}) for partition in manifest.partitions],
    }


def _labels(path: Path) -> dict[str, Any]:
    from hsvt_deploy.events.labels import read_boxes

    boxes = read_boxes(path)
    class_ids, counts = np.unique(boxes["class_id"], return_counts=True)
    return {
        "kind": "labels",
        "boxes": len(boxes),
        "frames": len(np.unique(boxes["t"])),
        "t_first_us": int(boxes["t"][0]) if len(boxes) else None,
        "t_last_us": int(boxes["t"][-1]) if len(boxes) else None,
        "boxes_by_class": dict(zip(map(str, class_ids), counts.tolist(), strict=True)),
    }


def _recording(path: Path) -> dict[str, Any]:
    from hsvt_deploy.events.formats import open_recording

    recording = open_recording(path)
    summary = recording.summary
    return {
        "kind": "recording",
        "events": summary.events,
        "on_events": summary.on_events,
        "t_first_us": summary.first_us,
        "t_last_us": summary.last_us,
        **(recording.sensor or summary.extent)._asdict(),
        "size_from": "the file" if recording.sensor else "the events' extent; the file states no sensor",
    }
