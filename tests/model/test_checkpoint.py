import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from hsvt_deploy import InputError, load_checkpoint, save_checkpoint
from hsvt_deploy.model.checkpoint import SHIPPED_CHECKPOINT, Checkpoint
from hsvt_deploy.model.config import ModelConfig
from hsvt_deploy.model.hsvt import HsVT
from hsvt_deploy.spec import DetectorSpec


def test_a_checkpoint_carries_everything(tmp_path):
    config = ModelConfig(neuron="if", surrogate="sigmoid", temporal="stfe,lstm,lstm,plainnet")
    spec = DetectorSpec(sensor="346x260", window_us=40_000, classes=("Fußgänger", "car"))
    model = HsVT(config, 2)
    save_checkpoint(Checkpoint(model, spec), tmp_path / "a.safetensors")
    loaded = load_checkpoint(tmp_path / "a.safetensors")
    assert (loaded.spec, loaded.model.config) == (spec, config)
    torch.testing.assert_close(loaded.model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_the_shipped_model_is_small():
    assert SHIPPED_CHECKPOINT.stat().st_size < 10_000_000


def rewrite(path, change):
    tensors = load_file(SHIPPED_CHECKPOINT)
    with safe_open(SHIPPED_CHECKPOINT, "pt") as file:
        description = json.loads(file.metadata()["hsvt"])
    change(tensors, description)
    save_file(tensors, path, {"hsvt": json.dumps(description)})


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "no such checkpoint"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_bytes(SHIPPED_CHECKPOINT.read_bytes()[:-100]), "not a readable checkpoint"),
        (lambda path: torch.save({"a": 1}, path), "not a readable checkpoint"),
        (lambda path: save_file({"a": torch.zeros(1)}, path), "carries no config"),
        (lambda path: rewrite(path, lambda t, d: d.update(format_version=99)), "format version 99"),
        (lambda path: rewrite(path, lambda t, d: d["config"].update(size="base")), "do not fit"),
        (lambda path: rewrite(path, lambda t, d: t["stage1.norm.bias"].fill_(torch.nan)), "stage1.norm.bias"),
    ],
)
def test_a_bad_checkpoint_is_named_with_its_cause(tmp_path, make, cause):
    path = tmp_path / "bad.safetensors"
    make(path)
    with pytest.raises(InputError, match=f"bad.safetensors: .*{cause}"):
        load_checkpoint(path)
