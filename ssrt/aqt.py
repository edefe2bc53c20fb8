"""Adversarial query transformers, AQT (Huang et al., IJCAI 2022).

A learnt domain query attends to the detector's tokens, finding those that most give the domain
away, and a discriminator guesses source (0) or target (1) from it. The tokens' gradient is
reversed, so the detector learns to hide what the discriminator learns to find.

    query <- LayerNorm(query + Attention(query, reverse(tokens)));  query <- LayerNorm(query + Linear(query))
    L      = Σ_kind weight · mean((1 - p_t)^γ · BCE(discriminator(query), domain))

    space      reads every position of every level    judged after each encoder stage
    channel    reads channels, each pooled to 16x16   judged on each level, after each stage
    instance   reads the object queries               judged after the last decoder layer
    pixel      no query: each position of the first stage is judged on its own

The detector never reads these queries, so they are computed afterwards and are gone at inference.
Shapes: B images, Q queries, C encoder channels, D decoder channels. Give both domains the same
augmentation, or the discriminators will find that instead.

>>> aqt = AQT(encoder_dim=16, decoder_dim=8, stages=1, layers=2)
>>> maps, queries = [[torch.randn(2, 16, 4, 6)]], torch.randn(2, 2, 5, 8)
>>> loss, accuracy = aqt(maps, queries, domain=torch.tensor([0.0, 1.0]))
>>> loss.shape, list(accuracy)
(torch.Size([]), ['space', 'channel', 'instance', 'pixel'])
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

KINDS = ("space", "channel", "instance", "pixel")
POOL = 16


def reverse_gradient(x: Tensor) -> Tensor:
    """x going forward, -1 times the gradient going back."""
    return 2 * x.detach() - x


def discriminator(dim: int) -> nn.Module:
    return nn.Sequential(nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, 1))


class DomainAttention(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.attention, self.linear = nn.MultiheadAttention(dim, 8, batch_first=True), nn.Linear(dim, dim)
        self.norm1, self.norm2 = nn.LayerNorm(dim), nn.LayerNorm(dim)

    def forward(self, query: Tensor, tokens: Tensor) -> Tensor:
        """(B, 1, dim), (B, n, dim) -> (B, 1, dim)"""
        query = self.norm1(query + self.attention(query, tokens, tokens, need_weights=False)[0])
        return self.norm2(query + self.linear(query))


class AQT(nn.Module):
    def __init__(
        self,
        encoder_dim: int,
        decoder_dim: int,
        stages: int,
        layers: int,
        weights: tuple[float, float, float, float] = (0.1, 1e-5, 1e-4, 0.1),  # of KINDS
        gamma: float = 2.0,
    ) -> None:
        super().__init__()
        self.weights, self.gamma = dict(zip(KINDS, weights, strict=True)), gamma
        self.space_query = nn.Parameter(torch.randn(1, 1, encoder_dim))
        self.channel_query = nn.Linear(encoder_dim, 1)  # a mix of the channels
        self.instance_query = nn.Parameter(torch.randn(1, 1, decoder_dim))
        self.space = nn.ModuleList(DomainAttention(encoder_dim) for _ in range(stages))
        self.channel = nn.ModuleList(DomainAttention(POOL**2) for _ in range(stages))
        self.instance = nn.ModuleList(DomainAttention(decoder_dim) for _ in range(layers))
        dims = zip(KINDS, (encoder_dim, POOL**2, decoder_dim, encoder_dim), strict=True)
        self.judges = nn.ModuleDict({kind: discriminator(dim) for kind, dim in dims if self.weights[kind]})

    def forward(self, stages: list[list[Tensor]], queries: Tensor, domain: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Each stage's maps (B, C, H, W), queries (layers, B, Q, D), domain (B,) -> loss, accuracy of each kind."""
        B = len(domain)
        if (len(stages), len(queries), queries.shape[1]) != (len(self.space), len(self.instance), B):
            raise ValueError(f"expected {len(self.space)} stages, and queries ({len(self.instance)}, {B}, Q, D)")
        stages = [[reverse_gradient(x) for x in maps] for maps in stages]
        positions = [torch.cat([x.flatten(2) for x in maps], 2).transpose(1, 2) for maps in stages]  # (B, N, C)
        # Levels join the batch: (B * levels, C, 16 * 16).
        channels = [
            torch.stack([F.adaptive_avg_pool2d(x, POOL).flatten(2) for x in m], 1).flatten(0, 1) for m in stages
        ]

        def read(layers: nn.ModuleList, query: Tensor, inputs: list[Tensor]) -> Tensor:
            after = [query := layer(query, tokens) for layer, tokens in zip(layers, inputs, strict=True)]
            return torch.cat(after, 1).view(B, -1, query.shape[-1])

        instance = read(self.instance, self.instance_query.expand(B, 1, -1), list(reverse_gradient(queries)))
        evidence = {
            "space": read(self.space, self.space_query.expand(B, 1, -1), positions),
            "channel": read(self.channel, self.channel_query(channels[0].transpose(1, 2)).transpose(1, 2), channels),
            "instance": instance[:, -1:],
            "pixel": positions[0],
        }
        loss, accuracy = domain.new_zeros(()), {}
        for kind, judge in self.judges.items():
            z = judge(evidence[kind]).float().flatten(1) * (2 * domain[:, None] - 1)  # the true domain's logit
            focus = (self.gamma * F.logsigmoid(-z)).exp()  # (1 - p_t)^γ
            loss = loss - self.weights[kind] * (focus * F.logsigmoid(z)).mean()
            accuracy[kind] = (z > 0).float().mean()
        return loss, accuracy
