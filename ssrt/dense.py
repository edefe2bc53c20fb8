"""A one-to-many head on the encoder, for training only. Part of `--method plus`, after Co-DETR and RT-DETRv3.

A DETR gives each box to one query, so few of the encoder's N tokens ever hear of it. This head
predicts a box from every token and gives each true box its k cheapest, as a YOLO would. The
encoder learns faster from that denser signal, and the head is thrown away.

    L_dense = weight / k · L_det(the head's predictions, each true box k times)
"""

import math

import torch
from torch import Tensor, nn

from rtdetr import Doubts, Targets
from rtdetr.assign import matching_cost
from rtdetr.boxes import inverse_sigmoid
from rtdetr.decoder import anchor_boxes
from rtdetr.layers import to_tokens
from rtdetr.loss import set_loss


def cheapest_tokens(cost: Tensor, mask: Tensor, k: int) -> Tensor:
    """cost (B, N, M), mask (B, M) -> (B, k, M): each box's tokens, or -1 where another box has a better claim."""
    cost = cost.where(mask[:, None], math.inf)
    tokens = cost.topk(k, 1, largest=False).indices
    owner = cost.argmin(2, keepdim=True).take_along_dim(tokens, 1)
    return tokens.where(mask[:, None] & (owner == torch.arange(mask.shape[1], device=mask.device)), -1)


class DenseHead(nn.Module):
    def __init__(self, dim: int, classes: int, k: int = 6, weight: float = 3.0, mal: bool = False) -> None:
        super().__init__()
        self.k, self.weight, self.mal = k, weight, mal
        self.hidden, self.box_head, self.class_head = nn.Linear(dim, dim), nn.Linear(dim, 4), nn.Linear(dim, classes)
        nn.init.constant_(self.class_head.bias, -math.log(99))  # every score starts at 1%,
        for zero in self.box_head.parameters():
            nn.init.zeros_(zero)  # and every box as its anchor

    def forward(self, pyramid: list[Tensor], labels: Targets, doubts: Doubts | None = None) -> Tensor:
        """The encoder's maps -> each image's loss (B,), on the scale of `detection_loss`."""
        x = self.hidden(torch.cat([to_tokens(level) for level in pyramid], 1)).relu()[None]  # one layer: (1, B, N, D)
        logits, (shift, growth) = self.class_head(x).float(), self.box_head(x).float().chunk(2, -1)
        centre, size = anchor_boxes(pyramid).chunk(2, -1)
        boxes = torch.cat([centre + shift * size, (inverse_sigmoid(size) + growth).sigmoid()], -1)

        match = cheapest_tokens(matching_cost(logits, boxes, labels)[0], labels.mask, self.k)
        repeated = Targets(*(torch.cat([t] * self.k, 1) for t in labels))  # k * M slots
        class_loss, box_loss = set_loss(logits, boxes, repeated, match.flatten(1)[None], self.mal, doubts)
        return self.weight / self.k * (class_loss + box_loss)
