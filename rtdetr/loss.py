"""RT-DETR's loss: varifocal + 5 L1 + 2 GIoU, on every layer and on the denoising queries.

It is returned per image and not yet divided by the number of boxes, so that a caller can weight
images, or treat slices of one batch as separate branches.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .boxes import Targets, iou_giou
from .decoder import Output
from .denoising import fill_slots
from .doubts import Doubts, allowance


def varifocal(z: Tensor, iou: Tensor, positive: Tensor, allowed: Tensor | float = 0) -> Tensor:
    """Zhang et al. 2021. A match counts in proportion to its IoU; any other score counts little once it is low."""
    excess = (z.detach().sigmoid() - allowed).clamp(min=0)
    weight = torch.where(positive, iou, 0.75 * excess**2)
    return weight * F.binary_cross_entropy_with_logits(z, iou, reduction="none")


def matchability_aware(
    z: Tensor, iou: Tensor, positive: Tensor, allowed: Tensor | float = 0, gamma: float = 1.5
) -> Tensor:
    """MAL (DEIM, Huang et al. 2025). A poor match counts in full too, which early on is most of them."""
    excess = (z.detach().sigmoid() - allowed).clamp(min=0)
    weight = torch.where(positive, 1, excess**gamma)
    return weight * F.binary_cross_entropy_with_logits(z, iou**gamma, reduction="none")


def set_loss(
    logits: Tensor, boxes: Tensor, targets: Targets, match: Tensor, mal: bool = False, doubts: Doubts | None = None
) -> tuple[Tensor, Tensor]:
    """logits (L, B, Q, K), boxes (L, B, Q, 4), match (L, B, M) -> the class loss (B,) and the box loss (B,)"""
    matched, query = match >= 0, match.clamp(min=0)
    predicted = boxes.take_along_dim(query[..., None], 2)  # (L, B, M, 4)
    true = targets.boxes.where(targets.mask[..., None], 0.5)
    iou, giou = iou_giou(predicted, true)

    # A matched query's score for its class should be its IoU. Every other score should be 0, or at most
    # what a doubt allows.
    cell = query * logits.shape[-1] + targets.labels * targets.mask  # into the Q * K scores
    z = logits.flatten(2)
    goal = torch.zeros_like(z).scatter_add(2, cell, iou.detach() * matched)
    positive = torch.zeros_like(z).scatter_add(2, cell, matched.float()) > 0
    allowed = allowance(boxes, doubts, logits.shape[-1]).flatten(2) if doubts else 0
    class_loss = (matchability_aware if mal else varifocal)(z, goal, positive, allowed)

    l1 = (predicted - true).abs().sum(-1)
    return class_loss.sum((0, 2)), ((5 * l1 + 2 * (1 - giou)) * matched).sum((0, 2))


def detection_loss(
    out: Output,
    targets: Targets,
    match: Tensor,
    mal: bool = False,
    doubts: Doubts | None = None,
    box_weight: Tensor | float = 1,
) -> Tensor:
    """(B,): each image's loss, given `assign`'s match (L, B, M). `mal` swaps the class loss for DEIM's.

    `box_weight` (B,) scales the box loss and the denoising, for images whose boxes are less sure than their classes.
    """
    class_loss, box_loss = set_loss(out.layer_logits, out.layer_boxes, targets, match, mal, doubts)
    loss = class_loss + box_weight * box_loss
    if slots := out.denoised_logits.shape[2] // 2:
        truth, _ = fill_slots(targets, slots)
        own_slot = torch.arange(slots, device=match.device).where(truth.mask, -1)  # no search: slot s is query s
        own_slot = own_slot.expand(len(match) - 1, -1, -1)
        denoising = sum(set_loss(out.denoised_logits, out.denoised_boxes, truth, own_slot, mal))
        loss = loss + box_weight * denoising * targets.mask.sum(1) / slots  # S slots weigh as much as its boxes
    return loss
