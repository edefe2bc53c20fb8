"""DINOv2 (Oquab et al. 2024), a self-supervised ViT, as a frozen backbone.

Its features change little from photographs to paintings or to fog, and since the source never
trains them, they stay that way. So a detector on them is slow, but labels a new domain well.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import MLP, SelfAttention, to_tokens

VITS = {"dinov2_small": (384, 12), "dinov2_base": (768, 12), "dinov2_large": (1024, 24)}  # width and blocks
PATCH, GRID = 14, 37  # it was trained on 37 x 37 patches of 14 px


class Block(nn.Module):
    """A pre-norm transformer layer, with a learnt scale on each residual."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.attention, self.mlp = SelfAttention(dim, dim // 64), MLP(dim, 4 * dim, dim, act=F.gelu)
        self.norm1, self.norm2 = nn.LayerNorm(dim, 1e-6), nn.LayerNorm(dim, 1e-6)
        self.scale1, self.scale2 = nn.Parameter(torch.ones(dim)), nn.Parameter(torch.ones(dim))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.scale1 * self.attention(self.norm1(x))
        return x + self.scale2 * self.mlp(self.norm2(x))


class ViT(nn.Module):
    def __init__(self, dim: int, depth: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, dim, PATCH, PATCH)
        self.class_token = nn.Parameter(torch.zeros(1, 1, dim))
        self.positions = nn.Parameter(torch.zeros(1, 1 + GRID**2, dim))  # the class token's, then row by row
        self.blocks = nn.ModuleList(Block(dim) for _ in range(depth))
        self.norm = nn.LayerNorm(dim, 1e-6)

    def forward(self, images: Tensor) -> Tensor:
        """(B, 3, 14 h, 14 w) -> (B, 2 dim, h, w): the patches three quarters of the way through, and at the end."""
        patches = self.patches(images)
        B, dim, h, w = patches.shape
        grid = self.positions[:, 1:].reshape(1, GRID, GRID, dim).permute(0, 3, 1, 2)
        patches = patches + F.interpolate(grid, (h, w), mode="bicubic")
        class_token = (self.class_token + self.positions[:, :1]).expand(B, 1, dim)

        x, kept = torch.cat([class_token, to_tokens(patches)], 1), []  # (B, 1 + h w, dim)
        for i, block in enumerate(self.blocks, 1):
            x = block(x)
            if i in (len(self.blocks) * 3 // 4, len(self.blocks)):
                kept.append(self.norm(x[:, 1:]))
        return torch.cat(kept, -1).unflatten(1, (h, w)).permute(0, 3, 1, 2)


class DinoBackbone(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        dim, depth = VITS[name]
        self.vit, self.channels = ViT(dim, depth).requires_grad_(False), [2 * dim] * 3
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("std", torch.ones(3))

    def forward(self, images: Tensor) -> list[Tensor]:
        """(B, 3, H, W) -> feature maps at strides 8, 16 and 32. Images shrink by 14/16, so a patch covers 16 px."""
        H, W = images.shape[-2:]
        x = F.interpolate(images, (H // 16 * PATCH, W // 16 * PATCH), mode="bilinear")
        x = self.vit((x - self.mean[:, None, None]) / self.std[:, None, None])
        return [F.interpolate(x, scale_factor=2.0, mode="bilinear"), x, F.avg_pool2d(x, 2)]
