"""A branch is one kind of image that the student learns from. All branches of a step form one batch."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from rtdetr import Targets

from .system.processes import all_sum, processes


class Branch(NamedTuple):
    images: Tensor  # (B, 3, H, W)
    labels: Targets
    weight: Tensor  # (B,): of each image's detection loss


def per_box(labels: Targets) -> Tensor:
    """(B,): as in RT-DETR, one over the branch's number of boxes, which is averaged over the processes."""
    boxes = all_sum(labels.mask.sum()).clamp(min=1) / processes()
    return (1 / boxes).expand(len(labels.mask))


def labelled(images: Tensor, truth: Targets) -> Branch:
    return Branch(images, truth, per_box(truth))


def unlabelled(images: Tensor, like: Targets) -> Branch:
    """Images without a detection loss, for a head that reads their features."""
    return Branch(images, like._replace(mask=torch.zeros_like(like.mask)), images.new_zeros(len(images)))


def stack(branches: dict[str, Branch]) -> tuple[Branch, dict[str, slice]]:
    """The branches one after another along the batch, and the rows that each takes up."""
    B = len(branches["source"].images)
    rows = {name: slice(i * B, (i + 1) * B) for i, name in enumerate(branches)}
    return tree_map(lambda *parts: torch.cat(parts), *branches.values()), rows
