"""Fake views without training: an image's content in the colours of one from the other domain.

    fake = (x - mean(x)) / std(x) · std(reference) + mean(reference)

This is AdaIN (Huang and Belongie 2017) on pixels. The statistics are per channel and local: taken
on a coarse grid and interpolated, since lighting and weather vary across an image. Nothing moves,
so the real view's boxes hold for the fake one. Images are (B, 3, H, W) in 0..1.

>>> stripes = torch.tensor([0.0, 1.0]).repeat(1, 3, 8, 4)
>>> fake = translate(stripes, reference=0.6 + 0.2 * stripes)
>>> fake[0, 0, 0, :2]
tensor([0.6000, 0.8000])
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def local_statistics(images: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """Mean and standard deviation of each cell, (B, 3, cells, cells)."""
    cell = (images.shape[-2] // cells, images.shape[-1] // cells)
    mean = F.avg_pool2d(images, cell)
    return mean, (F.avg_pool2d(images**2, cell) - mean**2).clamp(min=1e-6).sqrt()


def translate(images: Tensor, reference: Tensor, cells: int = 4) -> Tensor:
    """Image i takes the style of reference i. `cells=1` matches whole-image statistics."""
    if images.ndim != 4 or images.shape[:2] != reference.shape[:2]:
        raise ValueError(f"expected two batches (B, 3, H, W), not {tuple(images.shape)} and {tuple(reference.shape)}")
    low, high = torch.cat([images.flatten(), reference.flatten()]).aminmax()
    torch._assert_async((low > -0.01) & (high < 1.01), "translate expects pixels in 0..1: normalise them afterwards")
    mean, std = local_statistics(images, cells)
    new_mean, new_std = local_statistics(reference, cells)
    gain = (new_std / std).clamp(max=4)  # a flat cell, such as sky, has only noise to amplify
    maps = F.interpolate(torch.cat([mean, gain, new_mean], 1), images.shape[-2:], mode="bilinear")
    mean, gain, new_mean = maps.chunk(3, 1)
    return ((images - mean) * gain + new_mean).clamp(0, 1)
