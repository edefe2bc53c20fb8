"""Padded targets, and box overlaps that broadcast (torchvision's come all-pairs or as losses)."""

from typing import NamedTuple

import torch
from torch import Tensor


class Targets(NamedTuple):
    """Labels padded to M slots an image, so that no shape depends on the data."""

    boxes: Tensor  # (B, M, 4)
    labels: Tensor  # (B, M) int64
    mask: Tensor  # (B, M) bool, False in padding

    def take(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """(B, n) slot numbers -> their boxes (B, n, 4) and labels (B, n)."""
        return self.boxes.take_along_dim(slots[..., None], 1), self.labels.gather(1, slots)


def to_xyxy(cxcywh: Tensor) -> Tensor:
    centre, size = cxcywh.chunk(2, -1)
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def to_cxcywh(xyxy: Tensor) -> Tensor:
    low, high = xyxy.chunk(2, -1)
    return torch.cat([(low + high) / 2, high - low], -1)


def area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]  # not prod(), whose backward pass reads values on the host


def edges(cxcywh: Tensor) -> Tensor:
    """(..., 4) -> (4, ...): x1, y1, x2, y2, each in one piece of memory, where a CPU's vector units can reach it."""
    return to_xyxy(cxcywh).movedim(-1, 0).contiguous()


def intersection(a: Tensor, b: Tensor) -> Tensor:
    """`edges` of two sets of boxes -> the area (...) that they share."""
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = a, b
    return (ax2.minimum(bx2) - ax1.maximum(bx1)).clamp(min=0) * (ay2.minimum(by2) - ay1.maximum(by1)).clamp(min=0)


def iou_giou(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """(..., 4), (..., 4) -> IoU (...) and generalised IoU (...)."""
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = both = edges(a), edges(b)
    overlap = intersection(*both)
    hull = ((ax2.maximum(bx2) - ax1.minimum(bx1)) * (ay2.maximum(by2) - ay1.minimum(by1))).clamp(min=1e-9)
    union = (area(a[..., 2:]) + area(b[..., 2:]) - overlap).clamp(min=1e-9)
    iou = overlap / union
    return iou, iou - (hull - union) / hull


def repeats(boxes: Tensor, iou: float = 0.7) -> Tensor:
    """(..., n, 4), best first -> (..., n): those that all but coincide with a better one, of whatever class."""
    return (iou_giou(boxes[..., :, None, :], boxes[..., None, :, :])[0].tril(-1) > iou).any(-1)


def inverse_sigmoid(x: Tensor) -> Tensor:
    return (x.clamp(min=1e-5) / (1 - x).clamp(min=1e-5)).log()
