"""Masked image consistency, MIC (Hoyer et al., CVPR 2023), and the plain pseudo-labels that it uses.

    L_masked = L_det(student(mask ⊙ x), {teacher's detections on x with score ≥ threshold})

The teacher labels the whole image; the student must find the same objects with half of it hidden,
so it learns to use context. Colour-jitter the student's view before masking it. Drop the label of an
object that hardly shows: a small one may have no context, and the student would learn to imagine it.

Shapes: B images, Q queries, K classes, M label slots. It expects cxcywh boxes and raw logits.

>>> stripes = torch.tensor([0.0, 1.0]).repeat(1, 3, 64, 32)
>>> masked, showing = mask_blocks(stripes, boxes=torch.tensor([[[0.5, 0.5, 0.2, 0.2]]]), ratio=1.0)
>>> masked.unique(), showing
(tensor([0.5000]), tensor([[0.]]))
>>> logits = torch.tensor([[[-3.0, -3.0], [-3.0, 2.0]]])
>>> boxes, labels, mask = confident_labels(logits, torch.rand(1, 2, 4), threshold=0.5, slots=2)
>>> labels[mask]
tensor([1])
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_convert, box_iou


def mask_blocks(images: Tensor, boxes: Tensor, block: int = 32, ratio: float = 0.5) -> tuple[Tensor, Tensor]:
    """Hides each square of about `block` pixels with probability `ratio`.

    (B, C, H, W), (B, M, 4) -> the masked images, and the share of each box that still shows (B, M).
    A square takes the image's mean colour. Black would shift the statistics that BatchNorm keeps for the teacher.
    """
    B, _, H, W = images.shape
    h, w = max(1, H // block), max(1, W // block)
    keep = (torch.rand(B, 1, h, w, device=images.device) >= ratio).float()
    masked = images.where(F.interpolate(keep, (H, W)).bool(), images.mean((2, 3), keepdim=True))

    def shares(centre: Tensor, size: Tensor, n: int) -> Tensor:
        """(B, M, n): how much of each box lies in each of n rows, or columns."""
        edges = torch.linspace(0, 1, n + 1, device=images.device)
        return ((edges - centre) / size.clamp(min=1e-6) + 0.5).clamp(0, 1).diff()

    x, y, width, height = boxes.split(1, -1)
    return masked, (shares(y, height, h)[..., None] * shares(x, width, w)[:, :, None] * keep).sum((2, 3))


def class_logits(logits: Tensor, softmax: bool | None) -> Tensor:
    """Logits whose sigmoid is each class's probability. A softmax DETR's last column, "no object", is dropped."""
    if softmax:
        return logits.float().softmax(-1)[..., :-1].logit(1e-7)
    if softmax is None and logits.shape[-1] > 1 and (logits[..., -1] > 2).float().mean() > 0.5:
        raise ValueError('most queries are sure of the last class. If it is "no object", pass softmax=True')
    return logits


def confident_labels(
    logits: Tensor,  # (B, Q, K), or (B, Q, K + 1) with `softmax`
    boxes: Tensor,  # (B, Q, 4)
    threshold: float | Callable[[Tensor, Tensor, Tensor], Tensor],  # or (scores, labels, mask) -> (K,), as a Quota
    slots: int,
    duplicate_iou: float = 0.7,
    softmax: bool | None = None,  # None expects one sigmoid a class, and checks the values on the host
) -> tuple[Tensor, Tensor, Tensor]:
    """The best M detections: boxes (B, M, 4), labels (B, M), and which of them pass (B, M)."""
    scores, labels = class_logits(logits, softmax).sigmoid().max(-1)
    scores, best = scores.topk(min(slots, scores.shape[1]))
    boxes, labels = boxes.take_along_dim(best[..., None], 1), labels.gather(1, best)
    # A DETR avoids duplicates only because its labels have none. Left in, they would breed.
    corners = box_convert(boxes, "cxcywh", "xyxy")
    duplicate = (torch.vmap(box_iou)(corners, corners) > duplicate_iou).tril(-1).any(-1)  # of a better detection
    lowest = threshold(scores, labels, ~duplicate)[labels] if callable(threshold) else threshold
    return boxes, labels, (scores >= lowest) & ~duplicate
