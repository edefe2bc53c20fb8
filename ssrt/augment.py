"""Augmentation, batched on the device, with a separate draw for each image. Images are (B, C, H, W) in 0..1."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rtdetr.boxes import area, to_cxcywh, to_xyxy

IN_VIEW = 0.3  # an object of which no more than this share shows has no label


def uniform(low: float, high: float, like: Tensor, channels: int = 1) -> Tensor:
    """(B, channels, 1, 1)"""
    return low + (high - low) * torch.rand(len(like), channels, 1, 1, device=like.device)


def draw_geometry(images: Tensor, zoom: float = 1.5) -> tuple[Tensor, Tensor]:
    """A flip, zoom and shift as x' = scale · x + shift, each (B, 2), where an image spans -1..1."""
    size = uniform(-math.log(zoom), math.log(zoom), images).exp().flatten(1)
    flip = torch.where(uniform(0, 1, images) < 0.5, -1, 1).flatten(1)
    return torch.cat([flip * size, size], 1), (size - 1) * uniform(-1, 1, images, 2).flatten(1)


def warp(images: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Views stacked along C share one geometry."""
    H, W = images.shape[-2:]
    x, y = (
        ((torch.arange(n, device=images.device) * 2 + 1) / n - 1 - shift[:, i, None]) / scale[:, i, None]
        for i, n in enumerate((W, H))
    )
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), -1)  # (B, H, W, 2): where to read
    return F.grid_sample(images, grid, align_corners=False)


def warp_boxes(boxes: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """(B, n, 4) -> what stays in view of each box (B, n, 4), and whether that is enough of it (B, n)."""
    centre, size = boxes.chunk(2, -1)
    centre, size = ((2 * centre - 1) * scale[:, None] + shift[:, None] + 1) / 2, size * scale[:, None].abs()
    visible = to_cxcywh(to_xyxy(torch.cat([centre, size], -1)).clamp(0, 1))
    return visible, area(visible[..., 2:]) > IN_VIEW * area(size)


def sometimes(chance: float, changed: Tensor, images: Tensor) -> Tensor:
    return changed.where(uniform(0, 1, images) < chance, images)


def colour_jitter(images: Tensor) -> Tensor:
    """Brightness, tint, saturation and contrast."""
    x = images * uniform(0.6, 1.4, images) * uniform(0.9, 1.1, images, 3)
    grey = x.mean(1, keepdim=True)
    x = grey.lerp(x, uniform(0.4, 1.4, images))
    return grey.mean((2, 3), keepdim=True).lerp(x, uniform(0.5, 1.4, images)).clamp(0, 1)


def strong(images: Tensor) -> Tensor:
    """Colour jitter, greying, blur and noise, as is usual in self-training. No box moves."""
    x = sometimes(0.8, colour_jitter(images), images)
    x = sometimes(0.1, x.mean(1, keepdim=True), x)
    x = sometimes(0.3, F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), x)
    return (x + torch.randn_like(x[:, :1]) * uniform(-0.04, 0.04, x).clamp(min=0)).clamp(0, 1)


def draw_wider_geometry(images: Tensor, zoom: float) -> tuple[Tensor, Tensor]:
    """`draw_geometry`'s flip, zoom and shift, with a stretch and a further shift."""
    scale, shift = draw_geometry(images, zoom)
    stretch = uniform(-0.2, 0.2, images).exp().flatten(1)  # (B, 1): wider by this, and lower by as much
    return scale * torch.cat([stretch, 1 / stretch], 1), shift + uniform(-0.3, 0.3, images, 2).flatten(1)
