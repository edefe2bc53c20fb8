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


def set_loss(logits: Tensor, boxes: Tensor, targets: Targets, match: Tensor) -> Tensor:
    """logits (L, B, Q, K), boxes (L, B, Q, 4), match (L, B, M) -> (B,)"""
    matched, query = match >= 0, match.clamp(min=0)
    predicted = boxes.take_along_dim(query[..., None], 2)  # (L, B, M, 4)
    true = targets.boxes.where(targets.mask[..., None], 0.5)
    iou, giou = iou_giou(predicted, true)

    # Varifocal loss (Zhang et al. 2021). A matched query's score for its class should be its IoU, and
    # counts in proportion to it. Every other score should be 0, and counts little once it is low.
    cell = query * logits.shape[-1] + targets.labels * targets.mask  # into the Q * K scores
    z = logits.flatten(2)
    goal = torch.zeros_like(z).scatter_add(2, cell, iou.detach() * matched)
    positive = torch.zeros_like(z).scatter_add(2, cell, matched.float()) > 0
    weight = torch.where(positive, goal, 0.75 * z.detach().sigmoid() ** 2)
    varifocal = weight * F.binary_cross_entropy_with_logits(z, goal, reduction="none")

    l1 = (predicted - true).abs().sum(-1)
    return varifocal.sum((0, 2)) + ((5 * l1 + 2 * (1 - giou)) * matched).sum((0, 2))


def detection_loss(out: Output, targets: Targets, match: Tensor) -> Tensor:
    """(B,): each image's loss, given `assign`'s match (L, B, M)."""
    loss = set_loss(out.layer_logits, out.layer_boxes, targets, match)
    if slots := out.denoised_logits.shape[2] // 2:
        truth, _ = fill_slots(targets, slots)
        own_slot = torch.arange(slots, device=match.device).where(truth.mask, -1)  # no search: slot s is query s
        denoising = set_loss(out.denoised_logits, out.denoised_boxes, truth, own_slot.expand(len(match) - 1, -1, -1))
        loss = loss + denoising * targets.mask.sum(1) / slots  # S slots weigh as much as the image's boxes
    return loss
