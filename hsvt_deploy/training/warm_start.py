"""Starting a model from the weights of another."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from hsvt_deploy.errors import InputError
from hsvt_deploy.model.checkpoint import load_checkpoint
from hsvt_deploy.model.circuits import SpikeDriven
from hsvt_deploy.model.config import SIZES, ModelConfig
from hsvt_deploy.model.hsvt import HsVT
from hsvt_deploy.spec import DetectorSpec, Record
from hsvt_deploy.training.rvt_checkpoint import read_rvt_weights


def newly_spiking(model: HsVT, weights: dict[str, Tensor]) -> tuple[str, ...]:
    """The layers that spikes drive in `model` and not in `weights`, as prefixes of their tensors' names.

    Their BatchNorm has the name and shape of the dense layer's, but comes before the synapses and not after.
    """
    prefixes = (f"{path}." for path, module in model.named_modules() if isinstance(module, SpikeDriven))
    return tuple(prefix for prefix in prefixes if f"{prefix}circuit.synapses1.linear.weight" not in weights)


class Transfer(Record):
    """Names of tensors."""

    taken: list[str]
    started_afresh: list[str]
    not_used: list[str]


@dataclass(frozen=True)
class Donor:
    path: Path
    weights: dict[str, Tensor]
    architecture: dict[str, object]
    """What the checkpoint says of `ModelConfig`. It fills in the options that the user leaves open."""
    spec: DetectorSpec | None

    @classmethod
    def read(cls, path: Path) -> "Donor":
        if path.suffix.lower() == ".safetensors" or path.is_dir():
            checkpoint = load_checkpoint(path)
            return cls(path, checkpoint.model.state_dict(), checkpoint.model.config.model_dump(), checkpoint.spec)
        weights = read_rvt_weights(path)
        width = len(weights.get("stage1.downsample.weight", ()))
        sizes = {size.stage_widths[0]: name for name, size in SIZES.items()}
        return cls(path, weights, {"size": sizes.get(width)}, None)

    def give(self, model: HsVT, classes: tuple[str, ...]) -> Transfer:
        """Copy every tensor that fits. The class layers start afresh if the classes are others."""
        own, fresh = model.state_dict(), newly_spiking(model, self.weights)
        other_classes = self.spec is not None and self.spec.classes != classes
        taken = {
            name: tensor
            for name, tensor in self.weights.items()
            if name in own
            and own[name].shape == tensor.shape
            and not name.startswith(fresh)
            and not (other_classes and ".classes." in name)
            # A scale that was learnt for one kind of MLP would amplify the noise of a fresh one.
            and not (name.endswith("mlp_scale") and not self._has_same_mlp(model.config))
        }
        if "stage1.downsample.weight" not in taken:
            raise InputError(f"{self.path}: its weights do not fit a model of the size {model.config.size}")
        for name, tensor in taken.items():
            if not tensor.isfinite().all():
                raise InputError(f"{self.path}: {name} holds values that are not finite")
        model.load_state_dict(taken, strict=False)
        return Transfer(
            taken=sorted(taken),
            started_afresh=sorted(own.keys() - taken.keys()),
            not_used=sorted(self.weights.keys() - taken.keys()),
        )

    def _has_same_mlp(self, config: ModelConfig) -> bool:
        return self.architecture.get("mlp", "plain") == config.mlp
