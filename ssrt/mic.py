"""Masked image consistency, MIC (Hoyer et al., CVPR 2023), and the plain pseudo-labels that it uses.

    L_masked = L_det(student(mask ⊙ x), {teacher's detections on x with score ≥ threshold})

The teacher labels the whole image; the student must find the same objects with half of it hidden,
so it learns to use context. Colour-jitter the student's view before masking it.

Shapes: B images, Q queries, K classes, M label slots. Boxes are cxcywh.

>>> masked = mask_blocks(torch.ones(1, 3, 64, 64), block=32)
>>> set(masked[0, :, :32, :32].flatten().tolist()) in ({0.0}, {1.0})  # a block goes or stays whole
True
>>> logits = torch.tensor([[[-3.0, -3.0], [-3.0, 2.0]]])
>>> boxes, labels, mask = confident_labels(logits, torch.rand(1, 2, 4), threshold=0.5, slots=2)
>>> labels[mask]
tensor([1])
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_convert, box_iou


def mask_blocks(images: Tensor, block: int = 32, ratio: float = 0.5) -> Tensor:
    """(B, C, H, W): blank each square of about `block` pixels with probability `ratio`."""
    B, _, H, W = images.shape
    keep = torch.rand(B, 1, max(1, H // block), max(1, W // block), device=images.device) >= ratio
    return images * F.interpolate(keep.to(images.dtype), (H, W))


def confident_labels(
    logits: Tensor, boxes: Tensor, threshold: Tensor | float, slots: int, duplicate_iou: float = 0.7
) -> tuple[Tensor, Tensor, Tensor]:
    """(B, Q, K), (B, Q, 4) -> the best M detections: boxes (B, M, 4), labels (B, M), and which pass (B, M)."""
    scores, labels = logits.sigmoid().max(-1)
    scores, best = scores.topk(min(slots, scores.shape[1]))
    boxes = boxes.take_along_dim(best[..., None], 1)
    # A DETR avoids duplicates only because its labels have none. Left in, they would breed.
    corners = box_convert(boxes, "cxcywh", "xyxy")
    duplicate = (torch.vmap(box_iou)(corners, corners) > duplicate_iou).tril(-1).any(-1)  # of a better detection
    return boxes, labels.gather(1, best), (scores >= threshold) & ~duplicate
