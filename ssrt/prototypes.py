"""What each class looks like to the decoder, learnt on the labelled source (SSRT-DETR §3.4).

    mean_c = average of the normalised queries matched to class c with confidence ≥ τ_src
    p_c   <- normalise((1 - β) · p_c + β · mean_c)

A prototype is zero until its class has been seen. `level` is our addition: each class's running
mean confidence on true objects, which lets thresholds follow a detector from timid to sure.

Shapes: B images, M box slots, K classes ("no object" is none), D channels. Scores are probabilities.

>>> prototypes = Prototypes(classes=2, dim=2)
>>> queries, labels = torch.tensor([[[3.0, 4.0]]]), torch.tensor([[1]])
>>> prototypes.update(queries, labels, scores=torch.tensor([[0.9]]), mask=torch.tensor([[True]]))
>>> prototypes.vectors
tensor([[0.0000, 0.0000],
        [0.6000, 0.8000]])
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Prototypes(nn.Module):
    vectors: Tensor  # (K, D)
    level: Tensor  # (K,)

    def __init__(self, classes: int, dim: int, beta: float = 0.7, tau_src: float = 0.4) -> None:
        super().__init__()
        self.beta, self.tau_src = beta, tau_src
        self.register_buffer("vectors", torch.zeros(classes, dim))
        self.register_buffer("level", torch.full((classes,), 0.5))

    @torch.no_grad()
    def update(
        self,
        queries: Tensor,  # (B, M, D): the query matched to each true box
        labels: Tensor,  # (B, M)
        scores: Tensor,  # (B, M): that query's confidence in the true class
        mask: Tensor,  # (B, M), False in padding
        all_sum: Callable[[Tensor], Tensor] = lambda x: x,  # sums over processes, if there are several
    ) -> None:
        if not labels.shape == scores.shape == mask.shape or queries.shape != (*mask.shape, self.vectors.shape[1]):
            raise ValueError(f"expected a query of {self.vectors.shape[1]} channels for each box, and each (B, M)")
        member = (mask & (scores >= self.tau_src)).flatten().float()[:, None]  # (B * M, 1)
        unit = F.normalize(queries.flatten(0, 1).float(), dim=-1)  # (B * M, D)
        classes = (labels * mask).flatten()
        sums = all_sum(torch.zeros_like(self.vectors).index_add(0, classes, member * unit))
        count = all_sum(torch.zeros_like(self.vectors[:, :1]).index_add(0, classes, member))  # (K, 1)
        updated = F.normalize((1 - self.beta) * self.vectors + self.beta * sums / count.clamp(min=1), dim=-1)
        self.vectors.copy_(updated.where(count > 0, self.vectors))

        gaps = (scores - self.level[labels * mask]).where(mask, 0).flatten()
        gap = all_sum(torch.zeros_like(self.level).index_add(0, classes, gaps))
        boxes = all_sum(torch.zeros_like(self.level).index_add(0, classes, mask.flatten().float()))
        self.level += 0.05 * gap / boxes.clamp(min=1)
