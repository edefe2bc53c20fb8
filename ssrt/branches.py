"""A branch is one kind of image that the student learns from. All branches of a step form one batch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map

from rtdetr import Doubts, Targets

from .data.loader import Annotations
from .system.processes import all_sum, processes


class Branch(NamedTuple):
    images: Tensor  # (B, 3, H, W)
    labels: Targets
    doubts: Doubts
    weight: Tensor  # (B,): of each image's detection loss
    box_weight: Tensor  # (B,): of its box loss and its denoising, within that

    def take(self, rows: slice) -> Branch:
        return tree_map(lambda x: x[rows], self)


def labelled(images: Tensor, known: Annotations) -> Branch:
    """As in RT-DETR, the loss is divided by the branch's number of boxes, which is averaged over the processes."""
    boxes = all_sum(known.labels.mask.sum()).clamp(min=1) / processes()
    ones = images.new_ones(len(images))
    return Branch(images, known.labels, known.doubts.apart_from(known.labels), weight=ones / boxes, box_weight=ones)


def unlabelled(images: Tensor, like: Branch) -> Branch:
    """Images without a detection loss, for a head that reads their features."""
    return tree_map(torch.zeros_like, like)._replace(images=images)


def stack(branches: dict[str, Branch]) -> tuple[Branch, dict[str, slice]]:
    """The branches one after another along the batch, and the rows that each takes up."""

    def join(*parts: Tensor) -> Tensor:
        if parts[0].ndim > 1:  # zeros fill the slots that a branch lacks
            slots = max(x.shape[1] for x in parts)
            parts = tuple(F.pad(x, [0, 0] * (x.ndim - 2) + [0, slots - x.shape[1]]) for x in parts)
        return torch.cat(parts)

    B = len(branches["source"].images)
    rows = {name: slice(i * B, (i + 1) * B) for i, name in enumerate(branches)}
    return tree_map(join, *branches.values()), rows
