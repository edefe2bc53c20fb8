"""Thresholds that let a set number of pseudo-labels through, for each class, however timid the scores are.

A fixed threshold keeps nothing from a timid teacher, and nothing of a rare class, whose scores run
lowest. The order of a class's detections is trustworthy long before their scores are. So:

    τ(c) = the value that `per_image[c]` detections of class c an image have lately reached

The source says how many to expect. A target may hold fewer, so pair this with a lowest score.
Shapes: B images, n detections, K classes. Values are probabilities, or anything else in 0..1.

>>> quota = Quota(per_image=torch.tensor([2.0, 1.0]))
>>> scores, labels = torch.tensor([[0.9, 0.8, 0.7, 0.04, 0.02]]), torch.tensor([[0, 0, 0, 1, 1]])
>>> scores >= quota(scores, labels, mask=scores > 0)[labels]
tensor([[ True,  True, False,  True, False]])
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class Quota(nn.Module):
    per_image: Tensor  # (K,)
    edges: Tensor  # (bins,): the lowest value of each bin
    histogram: Tensor  # (K, bins): recent detections
    images: Tensor  # (): how many images those came from

    def __init__(
        self,
        per_image: Tensor,
        memory: int = 200,  # images
        all_sum: Callable[[Tensor], Tensor] = lambda x: x,  # sums over processes, if there are several
    ) -> None:
        super().__init__()
        self.memory, self.all_sum = memory, all_sum
        edges = torch.cat([torch.zeros(1), torch.linspace(-8, 8, 1023).sigmoid()])  # finest near 0 and near 1
        self.register_buffer("per_image", per_image.float(), persistent=False)
        self.register_buffer("edges", edges, persistent=False)
        self.register_buffer("histogram", torch.zeros(len(per_image), len(edges)))
        self.register_buffer("images", torch.zeros(()))

    @torch.no_grad()
    def forward(self, values: Tensor, labels: Tensor, mask: Tensor, share: Tensor | float = 1.0) -> Tensor:
        """Counts these detections, each (B, n), and returns the thresholds (K,) for this `share` of the quota."""
        if not values.shape == labels.shape == mask.shape:
            raise ValueError("expected a value, a class and a mask for each detection, each (B, n)")
        bins = (torch.bucketize(values.contiguous(), self.edges, right=True) - 1).clamp(min=0)
        cells = (labels * len(self.edges) + bins).flatten()
        counts = torch.zeros_like(self.histogram).flatten().index_add(0, cells, mask.flatten().float())
        decay = (1 - 1 / self.memory) ** len(values)
        self.histogram.copy_(decay * self.histogram + self.all_sum(counts).view_as(self.histogram))
        self.images.copy_(decay * self.images + self.all_sum(torch.full_like(self.images, len(values))))

        # A bin is shut if the bins above it already fill the quota.
        above = self.histogram.flip(1).cumsum(1).flip(1) - self.histogram  # (K, bins)
        shut = (above >= (share * self.per_image)[:, None] * self.images).sum(1)
        return torch.cat([self.edges, torch.full_like(self.edges[:1], torch.inf)])[shut]
