"""Feature alignment to a frozen DINOv2, for training only. Part of `--method plus`, after DINO Teacher.

DINOv2's features change little from one domain to another. An encoder from whose map they can be
predicted, on source and target alike, comes to share that. It needs no label, so it also teaches
the objects that every teacher misses. The predicting head is thrown away.

    L_align = weight · mean over patches of (1 - cos(head(our features), DINOv2's - their mean))
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rtdetr.dino import DinoBackbone

PATCHES = 400  # an image; DINOv2 sees a larger one shrunk, to stay a small part of the step


class Align(nn.Module):
    def __init__(self, dim: int, weight: float = 40.0) -> None:
        """`weight` puts the loss on the scale of a branch's. The caller loads `dinov2`'s weights."""
        super().__init__()
        self.weight, self.dinov2 = weight, DinoBackbone("dinov2_small")
        self.head = nn.Sequential(nn.Conv2d(dim, 512, 1), nn.GELU(), nn.Conv2d(512, self.dinov2.channels[1], 1))

    def forward(self, images: Tensor, features: Tensor) -> Tensor:
        """images (B, 3, H, W), and our map of them (B, D, H / 16, W / 16) -> the loss ()."""
        h, w = features.shape[-2:]
        shrink = math.ceil(math.sqrt(h * w / PATCHES))
        h, w = max(2, h // shrink), max(2, w // shrink)
        with torch.no_grad():
            goal = self.dinov2(F.adaptive_avg_pool2d(images, (16 * h, 16 * w)))[1].float()  # (B, C, h, w)
            goal = goal - goal.mean((0, 2, 3), keepdim=True)  # what all patches share would be learnt in a moment
        guess = self.head(F.adaptive_avg_pool2d(features, (h, w))).float()
        return self.weight * (1 - F.cosine_similarity(guess, goal)).mean()
