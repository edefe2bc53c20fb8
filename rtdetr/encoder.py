"""The hybrid encoder (RT-DETR §4.2): attention within the coarsest scale, convolutions across scales."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import MLP, ConvNorm, RepConv, SelfAttention, cell_grid, to_tokens
from .spec import Spec


def sine_positions(height: int, width: int, dim: int, device: torch.device) -> Tensor:
    """(H * W, dim): [sin y, cos y, sin x, cos x], row by row.

    The authors' code runs down columns, which is the same on squares and scrambled elsewhere.
    """
    frequency = 10000 ** -(torch.arange(dim // 4, device=device) / (dim // 4))
    x, y = (cell_grid(height, width, device)[..., None] * frequency).unbind(1)
    return torch.cat([y.sin(), y.cos(), x.sin(), x.cos()], -1)


class AIFI(nn.Module):
    """Attention-based intra-scale feature interaction: one transformer layer on a feature map."""

    def __init__(self, dim: int, ffn: int, heads: int) -> None:
        super().__init__()
        self.self_attn = SelfAttention(dim, heads)
        self.ffn = MLP(dim, ffn, dim, act=F.gelu)
        self.norm1, self.norm2 = nn.LayerNorm(dim), nn.LayerNorm(dim)

    def forward(self, feature_map: Tensor) -> Tensor:
        _, D, H, W = feature_map.shape
        x = to_tokens(feature_map)  # (B, H * W, D)
        x = self.norm1(x + self.self_attn(x, sine_positions(H, W, D, x.device).to(x.dtype)))
        x = self.norm2(x + self.ffn(x))
        return x.unflatten(1, (H, W)).permute(0, 3, 1, 2)


class Fusion(nn.Module):
    """Merges two maps of one size: a RepVGG path plus a plain one (RT-DETR Fig. 5)."""

    def __init__(self, dim: int, hidden: int, depth: int) -> None:
        super().__init__()
        self.conv1 = ConvNorm(2 * dim, hidden, act=F.silu)
        self.conv2 = ConvNorm(2 * dim, hidden, act=F.silu)
        self.reps = nn.Sequential(*(RepConv(hidden) for _ in range(depth)))
        self.conv3 = ConvNorm(hidden, dim, act=F.silu) if hidden != dim else nn.Identity()

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        x = torch.cat([a, b], 1)
        return self.conv3(self.reps(self.conv1(x)) + self.conv2(x))


class CCFF(nn.Module):
    """CNN-based cross-scale feature fusion: coarse to fine, then fine to coarse."""

    def __init__(self, dim: int, hidden: int, depth: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(ConvNorm(dim, dim, act=F.silu) for _ in range(2))
        self.top_down = nn.ModuleList(Fusion(dim, hidden, depth) for _ in range(2))
        self.downsample = nn.ModuleList(ConvNorm(dim, dim, 3, 2, F.silu) for _ in range(2))
        self.bottom_up = nn.ModuleList(Fusion(dim, hidden, depth) for _ in range(2))

    def forward(self, s3: Tensor, s4: Tensor, f5: Tensor) -> list[Tensor]:
        f5 = self.lateral[0](f5)
        f4 = self.lateral[1](self.top_down[0](F.interpolate(f5, scale_factor=2.0), s4))
        p3 = self.top_down[1](F.interpolate(f4, scale_factor=2.0), s3)
        p4 = self.bottom_up[0](self.downsample[0](p3), f4)
        p5 = self.bottom_up[1](self.downsample[1](p4), f5)
        return [p3, p4, p5]


class HybridEncoder(nn.Module):
    def __init__(self, channels: list[int], spec: Spec) -> None:
        super().__init__()
        dim = spec.encoder_dim
        self.project = nn.ModuleList(ConvNorm(c, dim) for c in channels)
        self.aifi = AIFI(dim, spec.encoder_ffn, spec.heads)
        self.ccff = CCFF(dim, int(dim * spec.expansion), spec.rep_blocks)

    def forward(self, features: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Backbone maps at strides 8, 16 and 32 -> those maps projected to one width, and fused."""
        s3, s4, s5 = (project(x) for project, x in zip(self.project, features, strict=True))
        # 1 * makes the gradient dense: on a slice of a concatenation's, a CPU's BatchNorm is 30 times slower.
        return [s3, s4, s5], self.ccff(1 * s3, 1 * s4, self.aifi(s5))
