"""MaxViT's two attentions, without positional embedding."""

from torch import Tensor, nn
from torch.nn import functional

Window = tuple[int, int]
"""Rows and columns of the tokens that attend to each other."""


class DotProductAttention(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Each is (groups, heads, tokens, head width)."""
        return functional.scaled_dot_product_attention(q, k, v)


class _Attention(nn.Module):
    def __init__(self, width: int, head_width: int) -> None:
        super().__init__()
        self.heads = width // head_width
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = DotProductAttention()
        self.proj = nn.Linear(width, width)

    def attend(self, tokens: Tensor) -> Tensor:
        """(groups, tokens, channels). The rows of `qkv` are grouped by head, as RVT's are."""
        q, k, v = self.qkv(tokens).unflatten(-1, (self.heads, 3, -1)).permute(3, 0, 2, 1, 4).unbind()
        return self.proj(self.mix(q, k, v).transpose(1, 2).flatten(2))


class BlockSA(_Attention):
    """Attention among the neighbours in each window."""

    def forward(self, x: Tensor, window: Window) -> Tensor:
        (frames, height, width, channels), (rows, columns) = x.shape, window
        blocks = x.reshape(frames, height // rows, rows, width // columns, columns, channels).transpose(2, 3)
        attended = self.attend(blocks.reshape(-1, rows * columns, channels))
        return attended.reshape(blocks.shape).transpose(2, 3).reshape(x.shape)


class GridSA(_Attention):
    """Attention among tokens spread evenly over the whole map."""

    def forward(self, x: Tensor, window: Window) -> Tensor:
        (frames, height, width, channels), (rows, columns) = x.shape, window
        grids = x.reshape(frames, rows, height // rows, columns, width // columns, channels).permute(0, 2, 4, 1, 3, 5)
        attended = self.attend(grids.reshape(-1, rows * columns, channels))
        return attended.reshape(grids.shape).permute(0, 3, 1, 4, 2, 5).reshape(x.shape)
