"""How far a detector can be believed about each class, measured where the truth is known: on the source.

    trust(c) = the share of true boxes of class c that it finds within as many guesses as the image has such boxes

This is R-precision. It goes by the order of the scores, not their size, so a timid detector is not
doubted for that, and training on its own labels cannot inflate it.

Shapes: B images, Q queries, K classes, M box slots.

>>> trust = Trust(classes=1)
>>> logits = torch.tensor([[[-3.0], [-4.0], [-5.0]]])  # two boxes, so two guesses: queries 0 and 1
>>> query, labels = torch.tensor([[0, 2]]), torch.tensor([[0, 0]])
>>> trust.update(logits, query, labels, iou=torch.tensor([[0.9, 0.9]]), mask=labels == 0)
>>> trust()
tensor([0.5000])
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class Trust(nn.Module):
    counts: Tensor  # (K, 2): recent true boxes, and how many of them were found

    def __init__(self, classes: int, memory: int = 200) -> None:
        """It remembers about `memory` boxes of each class, however rare the class."""
        super().__init__()
        self.memory = memory
        self.register_buffer("counts", torch.zeros(classes, 2))

    def forward(self) -> Tensor:
        """(K,), in 0..1. A class not yet seen has 0."""
        return self.counts[:, 1] / self.counts[:, 0].clamp(min=1)

    @torch.no_grad()
    def update(
        self,
        logits: Tensor,  # (B, Q, K)
        query: Tensor,  # (B, M): the query matched to each true box
        labels: Tensor,  # (B, M)
        iou: Tensor,  # (B, M): of that query's box with the true one
        mask: Tensor,  # (B, M), False in padding
        all_sum: Callable[[Tensor], Tensor] = lambda x: x,  # sums over processes, if there are several
    ) -> None:
        rivals = logits.take_along_dim(labels[:, None], 2)  # (B, Q, M): every query's score for each box's class
        rank = (rivals > rivals.take_along_dim(query[:, None], 1)).sum(1)
        guesses = ((labels[:, :, None] == labels[:, None]) & mask[:, None]).sum(2)
        found = mask & (rank < guesses) & (iou >= 0.5)

        outcomes = torch.stack([mask, found], -1).flatten(0, 1).float()  # (B * M, 2)
        new = all_sum(torch.zeros_like(self.counts).index_add(0, labels.flatten(), outcomes))
        self.counts.copy_(self.counts * (1 - 1 / self.memory) ** new[:, :1] + new)
