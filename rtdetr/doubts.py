"""Places that have no label, but that may not be background either.

A detector learns "nothing here" from every query that it fails to match. That is wrong inside a
crowd that nobody outlined, and on an object that a teacher was too unsure of to label. A doubt
allows the queries on it some score: the background loss then acts only on what exceeds that.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .boxes import Targets, area, edges, intersection, iou_giou


class Doubts(NamedTuple):
    """n slots an image. Padding has a score of 0, which allows nothing."""

    boxes: Tensor  # (B, n, 4)
    labels: Tensor  # (B, n) int64
    scores: Tensor  # (B, n): 1 for an ignore region; for a detection, its score
    crowd: Tensor  # (B, n) bool: a region that holds objects, rather than one object

    def apart_from(self, targets: Targets) -> Doubts:
        """Without those on an object that has a label: there, a second query is a duplicate."""
        iou, _ = iou_giou(self.boxes[:, :, None], targets.boxes[:, None])  # (B, n, M)
        labelled = ((iou >= 0.5) & targets.mask[:, None]).any(-1) & ~self.crowd
        return self._replace(scores=self.scores * ~labelled)


@torch.no_grad()
def allowance(boxes: Tensor, doubts: Doubts, classes: int) -> Tensor:
    """Predicted boxes (L, B, Q, 4) -> (L, B, Q, K): the score that each may have without being taken for wrong.

    As in COCO's scoring, a box is on an object from IoU ½, and in a crowd if half of it lies inside.
    """
    ours, theirs = boxes[:, :, :, None], doubts.boxes[:, None]
    shared, our_area = intersection(edges(ours), edges(theirs)), area(ours[..., 2:])  # (L, B, Q, n), (L, B, Q, 1)
    # An IoU of ½ is a third of the two areas together.
    on = shared >= torch.where(doubts.crowd[:, None], our_area / 2, our_area / 3 + area(theirs[..., 2:]) / 3)
    labels = doubts.labels[:, None].expand_as(on)
    return boxes.new_zeros(*boxes.shape[:-1], classes).scatter_reduce(-1, labels, on * doubts.scores[:, None], "amax")
