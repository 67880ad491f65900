import json
from pathlib import Path

import pytest
import torch

import hsvt_deploy
from hsvt_deploy.model.config import ModelConfig
from hsvt_deploy.model.hsvt import HsVT
from hsvt_deploy.training.rvt_checkpoint import read_rvt_weights
from hsvt_deploy.training.warm_start import Donor


def rvt_tiny():
    """The names and shapes of RVT-Tiny for two classes, written out from its source."""
    shapes = {}

    def affine(name, *shape):
        shapes.update({f"{name}.weight": shape, f"{name}.bias": shape[:1]})

    def unit(name, outputs, inputs, kernel=1):
        shapes[f"{name}.conv.weight"] = (outputs, inputs, kernel, kernel)
        shapes.update({f"{name}.bn.{part}": (outputs,) for part in ("weight", "bias", "running_mean", "running_var")})
        shapes[f"{name}.bn.num_batches_tracked"] = ()

    for number, (inputs, width, kernel) in enumerate([(20, 32, 7), (32, 64, 3), (64, 128, 3), (128, 256, 3)]):
        stage = f"mdl.backbone.stages.{number}"
        shapes[f"{stage}.downsample_cf2cl.conv.weight"] = (width, inputs, kernel, kernel)
        affine(f"{stage}.downsample_cf2cl.norm", width)
        affine(f"{stage}.att_blocks.0.att_grid.norm1", width)
        affine(f"{stage}.lstm.conv1x1", 4 * width, 2 * width, 1, 1)
        for block in (f"{stage}.att_blocks.0.att_window", f"{stage}.att_blocks.0.att_grid"):
            affine(f"{block}.self_attn.qkv", 3 * width, width), affine(f"{block}.self_attn.proj", width, width)
            affine(f"{block}.mlp.net.0.0", 4 * width, width), affine(f"{block}.mlp.net.2", width, 4 * width)
            affine(f"{block}.norm2", width)
            shapes.update({f"{block}.ls1.gamma": (width,), f"{block}.ls2.gamma": (width,)})
    unit("mdl.fpn.lateral_conv0", 128, 256), unit("mdl.fpn.reduce_conv1", 64, 128)
    unit("mdl.fpn.bu_conv2", 64, 64, 3), unit("mdl.fpn.bu_conv1", 128, 128, 3)
    for name, inputs, outputs in [("C3_p4", 256, 128), ("C3_p3", 128, 64), ("C3_n3", 128, 128), ("C3_n4", 256, 256)]:
        layer, half = f"mdl.fpn.{name}", outputs // 2
        (
            unit(f"{layer}.conv1", half, inputs),
            unit(f"{layer}.conv2", half, inputs),
            unit(f"{layer}.conv3", outputs, outputs),
        )
        unit(f"{layer}.m.0.conv1", half, half), unit(f"{layer}.m.0.conv2", half, half, 3)
    for level, inputs in enumerate([64, 128, 256]):
        unit(f"mdl.yolox_head.stems.{level}", 64, inputs)
        for name in ("cls_convs.{}.0", "cls_convs.{}.1", "reg_convs.{}.0", "reg_convs.{}.1"):
            unit("mdl.yolox_head." + name.format(level), 64, 64, 3)
        for name, outputs in [("cls", 2), ("reg", 4), ("obj", 1)]:
            affine(f"mdl.yolox_head.{name}_preds.{level}", outputs, 64, 1, 1)
    return {name: torch.rand(shape) / 50 for name, shape in shapes.items()}


class Touches:
    """Leaves a file behind if it is unpickled in earnest."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def checkpoint(tmp_path):
    torch.save({"state_dict": rvt_tiny(), "hyper_parameters": Touches(tmp_path / "ran")}, tmp_path / "rvt.ckpt")
    return tmp_path / "rvt.ckpt"


def test_every_weight_has_its_place_in_the_rvt_variant_and_no_code_runs(checkpoint):
    model = HsVT(ModelConfig(mlp="plain", temporal="lstm,lstm,lstm,lstm"), 2)
    transfer = Donor.read(checkpoint).give(model, ("car", "pedestrian"))
    assert (transfer.started_afresh, transfer.not_used) == ([], [])
    assert not checkpoint.with_name("ran").exists()
    torch.load(checkpoint, weights_only=False)
    assert checkpoint.with_name("ran").exists()


def test_hsvt_takes_all_but_the_mlps_and_the_last_lstm(checkpoint, scenes, tmp_path):
    hsvt_deploy.train(scenes, init=checkpoint, steps=1, batch=2, out=tmp_path / "run")
    transfer = json.loads((tmp_path / "run/warm_start.json").read_text())
    assert transfer["not_used"] and "stage3.temporal.gates.weight" in transfer["taken"]
    for name in transfer["started_afresh"] + transfer["not_used"]:
        assert ".mlp." in name or name.endswith("mlp_scale") or name.startswith("stage4.temporal.")


def test_other_files_are_refused(tmp_path):
    torch.save({"state_dict": {"fc.weight": torch.zeros(1)}}, tmp_path / "other.ckpt")
    (tmp_path / "text.ckpt").write_text("hello")
    for name in ("other.ckpt", "text.ckpt"):
        with pytest.raises(hsvt_deploy.InputError, match=f"{name}: not a.* RVT checkpoint"):
            read_rvt_weights(tmp_path / name)
