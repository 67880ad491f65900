"""Learning from what another model predicts on the same clips."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hsvt_deploy.errors import InputError
from hsvt_deploy.model.checkpoint import load_checkpoint
from hsvt_deploy.model.config import ModelConfig
from hsvt_deploy.model.head import Predictions
from hsvt_deploy.model.hsvt import HsVT
from hsvt_deploy.model.memory import State
from hsvt_deploy.spec import DetectorSpec
from hsvt_deploy.training.acceleration import accelerate
from hsvt_deploy.training.loss import box_iou, iou_loss
from hsvt_deploy.training.warm_start import newly_spiking

_STATE_PREFIX = "teacher/"


class Teacher:
    """A frozen model. Its state travels with the student's, so the two are reset, saved and restored together."""

    def __init__(self, model: HsVT, device: torch.device) -> None:
        accelerate(model, device)
        self._model = model.eval()

    @classmethod
    def read(cls, path: Path, spec: DetectorSpec, device: torch.device) -> "Teacher":
        """Its sensor may be another than that of `spec`."""
        checkpoint = load_checkpoint(path)
        for name, (own, needed) in {
            "classes": (", ".join(each.classes) for each in (checkpoint.spec, spec)),
            "window": (f"{each.window_us / 1000:g} ms" for each in (checkpoint.spec, spec)),
            "downsampling": (each.downsample for each in (checkpoint.spec, spec)),
        }.items():
            if own != needed:
                raise InputError(f"{path}: cannot teach this run; it has the {name} {own}, and the run {needed}")
        return cls(checkpoint.model, device)

    @torch.no_grad()
    def predict(self, histograms: Tensor, state: State, steps: int, wanted: Tensor) -> tuple[Predictions, State]:
        """As `HsVT.forward`, on its own part of `state`."""
        own = {key.removeprefix(_STATE_PREFIX): value for key, value in state.items() if key.startswith(_STATE_PREFIX)}
        predictions, own = self._model(histograms, own, steps, wanted)
        return predictions, {_STATE_PREFIX + key: value for key, value in own.items()}

    @torch.no_grad()
    def endow(self, student: HsVT) -> None:
        """Start every layer that both have from the teacher's weights, thinned to the student's width.

        The channels are taken at even steps, so that gates, heads and concatenations keep their parts in line.
        """
        own = self._model.state_dict()
        fresh = newly_spiking(student, own)
        for name, target in student.state_dict().items():
            source = None if name.startswith(fresh) else own.get(name)
            if source is None or any(have < need for have, need in zip(source.shape, target.shape, strict=True)):
                continue
            for axis, need in enumerate(target.shape):
                source = source.index_select(
                    axis, torch.arange(need, device=source.device) * source.shape[axis] // need
                )
            target.copy_(source)

    def snapshot(self) -> dict[str, Any]:
        """The whole model, so that a resumed run does not depend on a file that may have changed."""
        weights = self._model.state_dict()
        classes = len(weights["head.levels.0.classes.bias"])
        return {"config": self._model.config.model_dump(), "classes": classes, "weights": weights}

    @classmethod
    def restored(cls, snapshot: dict[str, Any], device: torch.device) -> "Teacher":
        with torch.random.fork_rng(devices=[]):
            model = HsVT(ModelConfig(**snapshot["config"]), snapshot["classes"])
        model.load_state_dict(snapshot["weights"])
        return cls(model, device)


def distillation_loss(student: Predictions, teacher: Predictions) -> Tensor:
    """The detection loss with the teacher's anchors for labels, each weighted by its objectness. Zero if both agree."""
    targets = teacher.logits.sigmoid()
    weights = targets[..., 0]
    cross_entropy, entropy = (
        functional.binary_cross_entropy_with_logits(each.logits, targets, reduction="none")
        for each in (student, teacher)
    )
    divergence = cross_entropy - entropy
    of_objects = iou_loss(box_iou(student.boxes, teacher.boxes)) + divergence[..., 1:].sum(-1)
    return (divergence[..., 0] + weights * of_objects).sum() / weights.sum().clamp(min=1)
