"""Contrastive denoising (DINO, Zhang et al. 2022) with a fixed number of slots.

Extra queries start from jittered copies of the true boxes. A positive, jittered a little, must
recover its box; a negative, jittered a lot, must say "nothing". They need no matching, so they
give the decoder a steady signal while the assignment is still erratic.

Each image repeats its own n boxes until S slots are full. One round of them is a group.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .boxes import Targets, to_cxcywh, to_xyxy


class Noised(NamedTuple):
    boxes: Tensor  # (B, 2S, 4): S positives, then S negatives
    labels: Tensor  # (B, 2S)
    allowed: Tensor  # (B, 1, 2S, 2S + Q): what each of them may attend to


def fill_slots(targets: Targets, slots: int) -> tuple[Targets, Tensor]:
    """The true box in each of S slots, and the slot's group (B, S)."""
    count = targets.mask.sum(1, keepdim=True)  # (B, 1)
    real_first = (~targets.mask).int().argsort(dim=1, stable=True)
    slot, n = torch.arange(slots, device=count.device), count.clamp(min=1)
    boxes, labels = targets.take(real_first.gather(1, slot % n))
    mask = (count > 0).expand(-1, slots)
    # An image with no boxes takes the same path, on stand-ins that the loss leaves out.
    return Targets(boxes.where(mask[..., None], 0.5), labels * mask, mask), slot // n


def noised_queries(targets: Targets, slots: int, queries: int, classes: int) -> Noised:
    truth, group = fill_slots(targets, slots)
    boxes, labels, group = truth.boxes.repeat(1, 2, 1), truth.labels.repeat(1, 2), group.repeat(1, 2)

    relabel = torch.rand_like(labels, dtype=torch.float32) < 0.25
    labels = torch.where(relabel, torch.randint_like(labels, classes), labels)

    # Each side moves by 0..1 half-sizes of its box in a positive, and by 1..2 in a negative.
    negative = torch.arange(2 * slots, device=boxes.device)[:, None] >= slots
    shift = (torch.rand_like(boxes) + negative) * torch.where(torch.rand_like(boxes) < 0.5, -1, 1)
    boxes = to_cxcywh((to_xyxy(boxes) + shift * boxes[..., 2:].repeat(1, 1, 2) / 2).clamp(0, 1))

    # A group knows the answers, so it is hidden from all others. It sees itself and the object queries.
    allowed = F.pad(group[:, :, None] == group[:, None, :], (0, queries), value=True)
    return Noised(boxes.clamp(min=0), labels, allowed[:, None])
