"""One-to-one assignment of queries to boxes, for all layers and images at once."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from .boxes import Targets, iou_giou


@torch.no_grad()
def matching_cost(logits: Tensor, boxes: Tensor, targets: Targets) -> Tensor:
    """(L, B, Q, K), (L, B, Q, 4) -> (L, B, Q, M): 2 focal + 5 L1 + 2 (1 - GIoU)."""
    z = logits.take_along_dim((targets.labels * targets.mask)[None, :, None], -1)  # each box's own class
    # What the focal loss would gain or lose if the query turned from a negative into a positive.
    focal = 0.25 * (1 - z.sigmoid()) ** 2 * F.softplus(-z) - 0.75 * z.sigmoid() ** 2 * F.softplus(z)
    predicted, true = boxes[:, :, :, None], targets.boxes[:, None]
    l1 = sum((predicted[..., i] - true[..., i].contiguous()).abs() for i in range(4))  # never (L, B, Q, M, 4)
    return 2 * focal + 5 * l1 + 2 * (1 - iou_giou(predicted, true)[1])


def hungarian(cost: Tensor, mask: Tensor) -> Tensor:
    """cost (L, B, Q, M), mask (B, M) -> (L, B, M): each box's query, or -1 for padding and for boxes beyond Q.

    This is a training step's only visit to the host.
    """
    # One transfer carries both: a last row marks the real boxes. A diverged cost is the caller's to notice.
    marks = mask[None, :, None].expand(len(cost), -1, -1, -1)
    table = torch.cat([cost.nan_to_num(0, 0, 0), marks], 2).cpu().numpy()
    match = np.full((len(cost), *mask.shape), -1, np.int64)
    for layer, image in np.ndindex(match.shape[:2]):
        real = table[layer, image, -1].nonzero()[0]
        queries, boxes = linear_sum_assignment(table[layer, image, :-1][:, real])
        match[layer, image, real[boxes]] = queries
    return torch.from_numpy(match).to(cost.device, non_blocking=True)


# As an operator of its own, it can sit in the middle of a compiled or captured function.
assign = torch.library.custom_op("rtdetr::assign", hungarian, mutates_args=())


@assign.register_fake
def _(cost: Tensor, mask: Tensor) -> Tensor:
    """What the compiler needs to know: the result's shape."""
    return mask.new_empty((len(cost), *mask.shape), dtype=torch.int64)
