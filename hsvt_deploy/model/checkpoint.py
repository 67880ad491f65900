"""A checkpoint is one safetensors file: the weights, and everything needed to use them."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save

from hsvt_deploy.errors import InputError, check_format_version, reading
from hsvt_deploy.model.config import ModelConfig
from hsvt_deploy.model.hsvt import HsVT
from hsvt_deploy.outputs import atomic_file
from hsvt_deploy.spec import DetectorSpec

FORMAT_VERSION = 1
SHIPPED_CHECKPOINT = Path(__file__).with_name("shipped.safetensors")

_METADATA_KEY = "hsvt"


@dataclass(frozen=True)
class Checkpoint:
    model: HsVT
    spec: DetectorSpec
    training: dict[str, Any] = field(default_factory=dict)
    """How it came about: the step and the validation scores."""


def save_checkpoint(checkpoint: Checkpoint, path: str | Path, half: bool = False) -> None:
    """With `half`, weight matrices are rounded to float16, which halves the file."""
    tensors = {
        name: (tensor.half() if half and tensor.ndim > 1 else tensor).detach().cpu().contiguous()
        for name, tensor in checkpoint.model.state_dict().items()
    }
    description = {
        "format_version": FORMAT_VERSION,
        "config": checkpoint.model.config.model_dump(),
        "spec": checkpoint.spec.model_dump(),
        "training": checkpoint.training,
    }
    with atomic_file(Path(path)) as scratch:
        scratch.write_bytes(save(tensors, {_METADATA_KEY: json.dumps(description)}))


def load_checkpoint(path: str | Path) -> Checkpoint:
    """The model comes in float32 and in evaluation mode."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path}: is a folder; name the checkpoint in it, such as best.safetensors")
    with reading(path, "checkpoint"), safe_open(path, "pt") as file:
        if _METADATA_KEY not in (file.metadata() or {}):
            raise InputError(f"{path}: a safetensors file, but not an HsVT checkpoint: it carries no config")
        description = json.loads(file.metadata()[_METADATA_KEY])
        check_format_version(path, description.get("format_version"), FORMAT_VERSION)
        spec = DetectorSpec.model_validate(description["spec"])
        config = ModelConfig.model_validate(description["config"])
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    with torch.random.fork_rng(devices=[]):
        model = HsVT(config, len(spec.classes))
    _check_tensors(path, tensors, model.state_dict())
    model.load_state_dict(tensors)
    return Checkpoint(model.eval(), spec, description.get("training", {}))


def _check_tensors(path: Path, found: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> None:
    for name in sorted(found.keys() | expected.keys()):
        if name not in found or name not in expected or found[name].shape != expected[name].shape:
            raise InputError(f"{path}: the weights do not fit the model that its config describes, first at {name}")
        if not found[name].isfinite().all():
            raise InputError(f"{path}: {name} holds values that are not finite")
