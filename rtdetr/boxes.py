"""Padded targets, and box overlaps that broadcast (torchvision's come all-pairs or as losses)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Targets(NamedTuple):
    """Labels padded to M slots an image, so that no shape depends on the data."""

    boxes: Tensor  # (B, M, 4)
    labels: Tensor  # (B, M) int64
    mask: Tensor  # (B, M) bool, False in padding

    def take(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """(B, n) slot numbers -> their boxes (B, n, 4) and labels (B, n)."""
        return self.boxes.take_along_dim(slots[..., None], 1), self.labels.gather(1, slots)

    def padded(self, slots: int) -> "Targets":
        extra = slots - self.mask.shape[1]
        return Targets(
            F.pad(self.boxes, (0, 0, 0, extra)), F.pad(self.labels, (0, extra)), F.pad(self.mask, (0, extra))
        )


def to_xyxy(cxcywh: Tensor) -> Tensor:
    centre, size = cxcywh.chunk(2, -1)
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def to_cxcywh(xyxy: Tensor) -> Tensor:
    low, high = xyxy.chunk(2, -1)
    return torch.cat([(low + high) / 2, high - low], -1)


def area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]  # not prod(), whose backward pass reads values on the host


def iou_giou(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """(..., 4), (..., 4) -> IoU (...) and generalised IoU (...)."""
    (a_low, a_high), (b_low, b_high) = to_xyxy(a).chunk(2, -1), to_xyxy(b).chunk(2, -1)
    overlap = area((a_high.minimum(b_high) - a_low.maximum(b_low)).clamp(min=0))
    union = (area(a[..., 2:]) + area(b[..., 2:]) - overlap).clamp(min=1e-9)
    hull = area(a_high.maximum(b_high) - a_low.minimum(b_low)).clamp(min=1e-9)
    return overlap / union, overlap / union - (hull - union) / hull


def inverse_sigmoid(x: Tensor) -> Tensor:
    return (x.clamp(min=1e-5) / (1 - x).clamp(min=1e-5)).log()
