"""YOLOX's PAFPN over the last three stages. Maps are (frames, channels, height, width)."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class ConvUnit(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(self.norm(self.conv(x)))


class Merge(nn.Module):
    """A cross-stage partial layer over two maps of one resolution."""

    def __init__(self, inputs: int, outputs: int, bottlenecks: int) -> None:
        super().__init__()
        half = outputs // 2
        self.enter = ConvUnit(inputs, half)
        self.bottlenecks = nn.Sequential(
            *(nn.Sequential(ConvUnit(half, half), ConvUnit(half, half, 3)) for _ in range(bottlenecks))
        )
        self.bypass = ConvUnit(inputs, half)
        self.leave = ConvUnit(outputs, outputs)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        x = torch.cat([first, second], dim=1)
        return self.leave(torch.cat([self.bottlenecks(self.enter(x)), self.bypass(x)], dim=1))


class PAFPN(nn.Module):
    """Layers are named for the stride at which they work."""

    def __init__(self, widths: tuple[int, ...], bottlenecks: int) -> None:
        super().__init__()
        width8, width16, width32 = widths
        self.reduce32 = ConvUnit(width32, width16)
        self.top_down16 = Merge(2 * width16, width16, bottlenecks)
        self.reduce16 = ConvUnit(width16, width8)
        self.top_down8 = Merge(2 * width8, width8, bottlenecks)
        self.shrink8 = ConvUnit(width8, width8, 3, stride=2)
        self.bottom_up16 = Merge(2 * width8, width16, bottlenecks)
        self.shrink16 = ConvUnit(width16, width16, 3, stride=2)
        self.bottom_up32 = Merge(2 * width16, width32, bottlenecks)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        in8, in16, in32 = features
        side32 = self.reduce32(in32)
        side16 = self.reduce16(self.top_down16(functional.interpolate(side32, scale_factor=2), in16))
        out8 = self.top_down8(functional.interpolate(side16, scale_factor=2), in8)
        out16 = self.bottom_up16(self.shrink8(out8), side16)
        return [out8, out16, self.bottom_up32(self.shrink16(out16), side32)]
