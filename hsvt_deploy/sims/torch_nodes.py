"""What the simulators that live in torch have in common. Their tensors are (1, channels, height, width)."""

from abc import abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hsvt_deploy.sims.network import Node
from hsvt_deploy.sims.operations import Convolution, Flatten, Neurons, Scale
from hsvt_deploy.sims.simulator import Layer, NodeByNode


def to_tensor(array: np.ndarray) -> Tensor:
    """A channels-last array as a float32 tensor over the same layout. A single number stays one."""
    tensor = torch.as_tensor(np.asarray(array), dtype=torch.float32)
    return tensor[None].permute(0, 3, 1, 2) if tensor.ndim else tensor


class TorchNodes(NodeByNode[Tensor]):
    @abstractmethod
    def synapses(self, node: Node, convolution: Convolution) -> Callable[[Tensor], Tensor]: ...

    @abstractmethod
    def neurons(self, node: Node, neurons: Neurons) -> Layer[Tensor]: ...

    def build(self, node: Node) -> Callable[[Tensor], Tensor]:
        match operation := node.operation:
            case Convolution():
                return self.synapses(node, operation)
            case Neurons():
                return self.neurons(node, operation)
            case Scale():
                return to_tensor(operation.factor).mul
            case Flatten():
                height, width, channels = node.shape
                return lambda x: x.reshape(1, channels, height, width)
        return lambda x: x

    def step(self, x: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return super().step(x)

    def from_numpy(self, array: np.ndarray) -> Tensor:
        return to_tensor(array)

    def to_numpy(self, array: Tensor) -> np.ndarray:
        return array[0].permute(1, 2, 0).contiguous().numpy()
