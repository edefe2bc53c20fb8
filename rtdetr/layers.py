"""Building blocks shared by the backbones, the encoder and the decoder."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Activation = Callable[[Tensor], Tensor]


class ConvNorm(nn.Module):
    """Convolution, BatchNorm, activation. A norm in eval mode is folded into the kernel, in training
    too, wherever a pass over the weights is cheaper than one over the feature map."""

    def __init__(
        self, cin: int, cout: int, kernel: int = 1, stride: int = 1, act: Activation | None = None, groups: int = 1
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(cin, cout, kernel, stride, (kernel - 1) // 2, groups=groups, bias=False)
        self.norm = nn.BatchNorm2d(cout)
        self.act = act

    def folded(self) -> tuple[Tensor, Tensor]:
        """The kernel and bias of the one convolution that equals norm(conv(x))."""
        assert self.norm.running_mean is not None and self.norm.running_var is not None
        scale = self.norm.weight * (self.norm.running_var + self.norm.eps).rsqrt()
        return self.conv.weight * scale[:, None, None, None], self.norm.bias - self.norm.running_mean * scale

    def unfolded(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))

    def fuse(self) -> None:
        """Fold once and for all, for inference."""
        self.conv.weight, self.conv.bias = (nn.Parameter(t.detach()) for t in self.folded())

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        if conv.groups > 1 and x.dtype == torch.bfloat16 and x.is_cpu and x.requires_grad:
            with torch.autocast("cpu", enabled=False):  # where a depthwise backward pass is 3 to 8 times as fast
                return self.forward(x.float()).bfloat16()
        if conv.bias is not None:  # fused
            x = conv(x)
        elif self.norm.training or x.numel() < conv.weight.numel():
            x = self.unfolded(x)
        else:
            x = F.conv2d(x, *self.folded(), conv.stride, conv.padding, groups=conv.groups)
        return self.act(x) if self.act else x


class RepConv(ConvNorm):
    """RepVGG: a 3x3 and a 1x1 branch side by side, which fold into a single 3x3."""

    def __init__(self, dim: int) -> None:
        super().__init__(dim, dim, 3, act=F.silu)
        self.point = ConvNorm(dim, dim)

    def folded(self) -> tuple[Tensor, Tensor]:
        (kernel, bias), (point_kernel, point_bias) = super().folded(), self.point.folded()
        return kernel + F.pad(point_kernel, (1, 1, 1, 1)), bias + point_bias

    def unfolded(self, x: Tensor) -> Tensor:
        return super().unfolded(x) + self.point(x)


class MLP(nn.Module):
    def __init__(self, *dims: int, act: Activation = F.relu) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(dims))
        self.act = act

    def forward(self, x: Tensor) -> Tensor:
        for i, layer in enumerate(self.layers):
            x = layer(self.act(x) if i else x)
        return x


def attend(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None = None) -> Tensor:
    if q.is_cpu and q.dtype == torch.bfloat16:
        with torch.autocast("cpu", enabled=False):  # where the backward pass is up to 3 times as fast
            return attend(q.float(), k.float(), v.float(), allowed).bfloat16()
    return F.scaled_dot_product_attention(q, k, v, allowed)


class SelfAttention(nn.Module):
    """DETR's self-attention: positions are added to queries and keys, not to values."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.out = (nn.Linear(dim, dim) for _ in range(4))

    def forward(self, x: Tensor, position: Tensor | None = None, allowed: Tensor | None = None) -> Tensor:
        """(B, T, D) -> (B, T, D). The first n rows see what `allowed` (B, 1, n, T) says; the rest, each other."""
        placed = x if position is None else x + position
        q, k, v = (
            t.unflatten(-1, (self.heads, -1)).transpose(1, 2)  # (B, heads, T, D / heads)
            for t in (self.q(placed), self.k(placed), self.v(x))
        )
        n = 0 if allowed is None else allowed.shape[2]
        read = attend(q[:, :, n:], k[:, :, n:], v[:, :, n:])
        if n:
            read = torch.cat([attend(q[:, :, :n], k, v, allowed), read], 2)
        return self.out(read.transpose(1, 2).flatten(2))


def cell_grid(height: int, width: int, device: torch.device) -> Tensor:
    """(H * W, 2): the (x, y) of each cell, in the order in which a feature map flattens."""
    x, y = torch.meshgrid(torch.arange(width, device=device), torch.arange(height, device=device), indexing="xy")
    return torch.stack([x, y], -1).flatten(0, 1).float()


def to_tokens(feature_map: Tensor) -> Tensor:
    """(B, D, H, W) -> (B, H * W, D); free in channels-last memory."""
    return feature_map.permute(0, 2, 3, 1).flatten(1, 2)
