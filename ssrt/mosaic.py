"""Shows the student four target images in one frame, for as long as their labels are larger than the source's.

A poor teacher is surest of large objects that stand alone, so those get its labels. A student of only such
labels learns that a target image holds one large object, and loses those in crowds. At half size and four
to a frame, the same labels are small objects with neighbours.

Shapes: B images, M label slots, n slots of labels or of doubts.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rtdetr import Doubts, Targets

from .data.loader import Annotations


def oversize(pseudo: Targets, source: Targets) -> Tensor:
    """(): by how many doublings a pseudo-label's side exceeds that of a source box of its class, on average."""
    ours, theirs = (x.boxes[..., 2:].clamp(min=1e-4).log2().mean(-1).flatten() for x in (pseudo, source))  # (B * M,)
    alike = pseudo.labels.flatten()[:, None] == source.labels.flatten()
    pairs = alike & pseudo.mask.flatten()[:, None] & source.mask.flatten()
    return (pairs * (ours[:, None] - theirs)).sum() / pairs.sum().clamp(min=1)


def with_neighbours[Slots: (Targets, Doubts)](own: Slots, worth: Tensor, tiled: Tensor) -> Slots:
    """The boxes of each `tiled` (B,) image's mosaic. Of its 4 n, the n of most `worth` (B, n) are kept."""
    B, n = worth.shape
    rows, slots = torch.arange(B, device=worth.device)[:, None], torch.arange(n, device=worth.device)
    best = torch.cat([worth.roll(i, 0) for i in range(4)], 1).float().topk(n).indices
    best = best.where(tiled[:, None], slots)  # the first n are the image's own
    quarter = best // n
    boxes, *others = (x[(rows - quarter) % B, best % n] for x in own)
    shrunk = (boxes + F.pad(torch.stack([quarter % 2, quarter // 2], -1), (0, 2))) / 2
    return type(own)(shrunk.where(tiled[:, None, None], boxes), *others)


def mosaic(images: Tensor, known: Annotations, chance: Tensor) -> tuple[Tensor, Annotations]:
    """By this `chance`, an image shares its frame with the three before it in the batch."""
    tiled = torch.rand(len(images), device=images.device) < chance
    small = F.avg_pool2d(images, 2)
    a, b, c, d = (small.roll(i, 0) for i in range(4))
    images = torch.cat([torch.cat([a, b], 3), torch.cat([c, d], 3)], 2).where(tiled[:, None, None, None], images)
    labels, doubts = known
    return images, Annotations(
        with_neighbours(labels, labels.mask, tiled), with_neighbours(doubts, doubts.scores, tiled)
    )
