"""Contrastive unpaired translation, CUT (Park et al., ECCV 2020): its networks and losses.

    L_G = (D(G(x)) - 1)² + ½ (PatchNCE(x, G(x)) + PatchNCE(y, G(y)))
    L_D = ½ (D(G(x))² + (D(y) - 1)²)

x is from the domain to translate, y from the other. The discriminator pulls the style across.
PatchNCE keeps the content in place: an output patch must resemble the input patch at its own
position more than those elsewhere in the image. Images are (B, 3, H, W) in -1..1.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def conv(cin: int, cout: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(cin, cout, kernel, stride, kernel // 2, padding_mode="reflect", bias=False)
    return nn.Sequential(layer, nn.GroupNorm(cout, cout), nn.ReLU())  # a group for each channel is instance norm


class Residual(nn.Sequential):
    def __init__(self, dim: int) -> None:
        super().__init__(conv(dim, dim), conv(dim, dim)[:2])

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Generator(nn.Module):
    """Two halvings, nine residual blocks, two doublings. PatchNCE reads five depths of the first half."""

    def __init__(self, w: int = 64) -> None:
        super().__init__()
        self.channels = [3, 2 * w, 4 * w, 4 * w, 4 * w]
        self.encoder = nn.ModuleList(
            [
                nn.Sequential(conv(3, w, 7), conv(w, 2 * w, stride=2)),
                conv(2 * w, 4 * w, stride=2),
                Residual(4 * w),
                nn.Sequential(*(Residual(4 * w) for _ in range(4))),
            ]
        )
        self.decoder = nn.Sequential(
            *(Residual(4 * w) for _ in range(4)),
            *(nn.Sequential(nn.Upsample(scale_factor=2), conv(2 * c, c)) for c in (2 * w, w)),
            nn.Conv2d(w, 3, 7, padding=3, padding_mode="reflect"),
        )

    def encode(self, x: Tensor) -> list[Tensor]:
        features = [x]
        for stage in self.encoder:
            features.append(stage(features[-1]))
        return features

    def forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The translation, and the input's features."""
        features = self.encode(x)
        return self.decoder(features[-1]).float().tanh(), features


def patch_gan(w: int = 64) -> nn.Module:
    """One verdict for each 70 px patch."""
    layers: list[nn.Module] = []
    for i, (cin, cout) in enumerate(pairwise([3, w, 2 * w, 4 * w, 8 * w])):
        norm = nn.GroupNorm(cout, cout) if i else nn.Identity()
        layers += [nn.Conv2d(cin, cout, 4, 2 if i < 3 else 1, 1), norm, nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(8 * w, 1, 4, 1, 1))


def patch_nce(queries: Tensor, keys: Tensor, temperature: float = 0.07) -> Tensor:
    """(B, n, D) each: query i must pick key i out of its own image's n keys."""
    logits = F.normalize(queries.float(), dim=-1) @ F.normalize(keys.detach().float(), dim=-1).mT / temperature
    return -logits.float().log_softmax(-1).diagonal(dim1=1, dim2=2).mean()


class CUT(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.generator, self.discriminator = Generator(width), patch_gan(width)
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(c, 256), nn.ReLU(), nn.Linear(256, 256)) for c in self.generator.channels
        )

    def discriminator_loss(self, fake: Tensor, y: Tensor) -> Tensor:
        on_fake, on_real = self.discriminator(torch.cat([fake.detach(), y])).float().chunk(2)
        return (on_fake.square().mean() + (on_real - 1).square().mean()) / 2

    def generator_loss(self, outputs: Tensor, features: list[Tensor]) -> Tensor:
        """Both are the generator's, on the batch [x, y]: so one mean covers PatchNCE and its identity term."""
        loss = (self.discriminator(outputs.chunk(2)[0]).float() - 1).square().mean()
        for head, before, after in zip(self.heads, features, self.generator.encode(outputs), strict=True):
            places = torch.randperm(before[0, 0].numel(), device=before.device)[:256]
            keys, queries = (head(x.flatten(2)[:, :, places].mT) for x in (before, after))
            loss = loss + patch_nce(queries, keys) / len(self.heads)
        return loss
