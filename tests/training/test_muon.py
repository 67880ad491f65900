import pytest
import torch

from hsvt_deploy.training.muon import Muon


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(24, 40), (40, 24), (20, 4, 3, 3)])
def test_it_moves_weights_as_torchs_muon_does(shape, dtype):
    torch.manual_seed(0)

    def channels_last(tensor):
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

    start = torch.randn(shape)
    ours, theirs = torch.nn.Parameter(channels_last(start.clone())), torch.nn.Parameter(start.flatten(1).clone())
    optimizers = Muon([ours], 0.1, dtype), torch.optim.Muon([theirs], weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for gradient in torch.randn(3, *shape):
        ours.grad, theirs.grad = channels_last(gradient.clone()), gradient.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.1
            optimizer.step()
    assert (ours.flatten(1) - theirs).norm() < 0.05 * (theirs - start.flatten(1)).norm()
