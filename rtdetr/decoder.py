"""Query selection (RT-DETR §4.3) and the deformable decoder, which refines its boxes layer by layer."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .boxes import Targets, inverse_sigmoid
from .denoising import noised_queries
from .layers import MLP, ConvNorm, SelfAttention, cell_grid, to_tokens
from .spec import Spec

LEVELS, POINTS = 3, 4


class Output(NamedTuple):
    logits: Tensor  # (B, Q, K): one sigmoid a class, and no background class
    boxes: Tensor  # (B, Q, 4)
    # The rest is for training. Layer 0 is the encoder head, and the last layer is the prediction above.
    layer_logits: Tensor  # (L, B, Q, K)
    layer_boxes: Tensor  # (L, B, Q, 4)
    queries: Tensor  # (L - 1, B, Q, D): the object queries after each decoder layer
    selected: Tensor  # (B, Q): the encoder token that each query started from
    denoised_logits: Tensor  # (L - 1, B, 2S, K); S is 0 without targets
    denoised_boxes: Tensor  # (L - 1, B, 2S, 4)


class DeformableAttention(nn.Module):
    """Each head of each query reads a few points around the query's box, on every level (Zhu et al. 2021)."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.sampling_offsets = nn.Linear(dim, heads * LEVELS * POINTS * 2)
        self.attention_weights = nn.Linear(dim, heads * LEVELS * POINTS)
        self.value_proj, self.output_proj = nn.Linear(dim, dim), nn.Linear(dim, dim)

        # At first every head looks along its own ray, from the box's centre to its edge, evenly.
        angle = torch.arange(heads) * 2 * math.pi / heads
        ray = F.normalize(torch.stack([angle.cos(), angle.sin()], -1), p=math.inf)  # (heads, 2)
        points = ray[:, None, None] * torch.arange(1, POINTS + 1)[:, None]  # (heads, 1, POINTS, 2)
        self.sampling_offsets.bias = nn.Parameter(points.repeat(1, LEVELS, 1, 1).flatten())
        for zero in (self.sampling_offsets.weight, *self.attention_weights.parameters()):
            nn.init.zeros_(zero)

    def forward(self, x: Tensor, boxes: Tensor, memory: list[Tensor]) -> Tensor:
        """x (B, T, D), boxes (B, T, 4), memory 3 x (B, H, W, D) -> (B, T, D)"""
        B, T, D = x.shape
        offsets = self.sampling_offsets(x).float().view(B, T, self.heads, -1, 2)
        centre, size = boxes[:, :, None, None].chunk(2, -1)
        grid = 2 * (centre + offsets / POINTS * size / 2) - 1  # grid_sample spans -1..1
        weights = self.attention_weights(x).float().view(B, T, self.heads, -1).softmax(-1)
        # Heads join the batch, and queries go last so that the sums below run over whole rows.
        grid = grid.movedim(1, 3).reshape(-1, LEVELS, POINTS, T, 2)
        weights = weights.movedim(1, 3).contiguous().view(-1, LEVELS, POINTS, T)

        read = []
        for features, where, weight in zip(memory, grid.unbind(1), weights.unbind(1), strict=True):
            value = self.value_proj(features).unflatten(-1, (self.heads, -1))  # (B, H, W, heads, d)
            value = value.movedim(3, 1).to(torch.float32, memory_format=torch.contiguous_format)
            value = value.flatten(0, 1).movedim(3, 1)  # (B * heads, d, H, W), channels last
            sampled = F.grid_sample(value, where, align_corners=False)  # (B * heads, d, POINTS, T)
            read.append((sampled * weight[:, None]).sum(2))
        return self.output_proj(torch.stack(read).sum(0).view(B, D, T).transpose(1, 2))


class DecoderLayer(nn.Module):
    def __init__(self, dim: int, ffn: int, heads: int) -> None:
        super().__init__()
        self.self_attn = SelfAttention(dim, heads)
        self.cross_attn = DeformableAttention(dim, heads)
        self.ffn = MLP(dim, ffn, dim)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(dim) for _ in range(3))

    def forward(
        self, x: Tensor, position: Tensor, boxes: Tensor, memory: list[Tensor], allowed: Tensor | None
    ) -> Tensor:
        x = self.norm1(x + self.self_attn(x, position, allowed))
        x = self.norm2(x + self.cross_attn(x + position, boxes, memory))
        return self.norm3(x + self.ffn(x))


def anchor_boxes(maps: list[Tensor]) -> Tensor:
    """(N, 4): a box on the centre of every cell, twice as large on each coarser level."""
    anchors = []
    for level, x in enumerate(maps):
        H, W = x.shape[-2:]
        cx, cy = (cell_grid(H, W, x.device) + 0.5).unbind(1)
        size = torch.full_like(cx, 0.05 * 2**level)
        anchors.append(torch.stack([cx / W, cy / H, size, size], 1))
    return torch.cat(anchors)


class Decoder(nn.Module):
    def __init__(self, spec: Spec, classes: int) -> None:
        super().__init__()
        self.spec, self.classes, D = spec, classes, spec.dim
        self.project = nn.ModuleList(ConvNorm(spec.encoder_dim, D) for _ in range(LEVELS))
        self.propose = nn.Sequential(nn.Linear(D, D), nn.LayerNorm(D))
        self.label_embedding = nn.Embedding(classes, D)
        self.box_embedding = MLP(4, 2 * D, D)
        self.layers = nn.ModuleList(DecoderLayer(D, spec.ffn, spec.heads) for _ in range(spec.layers))
        self.class_heads = nn.ModuleList(nn.Linear(D, classes) for _ in range(1 + spec.layers))
        self.box_heads = nn.ModuleList(MLP(D, D, D, 4) for _ in range(1 + spec.layers))
        for name, parameter in self.named_parameters():
            if name.startswith("class_heads") and name.endswith("bias"):
                nn.init.constant_(parameter, -math.log(99))  # every score starts at 1%
            elif name.startswith("box_heads") and ".layers.2." in name:
                nn.init.zeros_(parameter)  # every box starts as its anchor

    def select(self, pyramid: list[Tensor], selected: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The Q tokens that score highest: their numbers (B, Q), features (B, Q, D) and anchors (B, Q, 4).

        The choice is IoU-aware because the loss trains these scores to predict IoU.
        """
        anchors = anchor_boxes(pyramid)
        inside = ((anchors > 0.01) & (anchors < 0.99)).all(-1, keepdim=True)  # (N, 1)
        tokens = torch.cat([to_tokens(x) for x in pyramid], 1) * inside  # (B, N, D)
        if selected is None:
            # Only the winners need gradients, so they are projected again below. Not under no_grad():
            # there, some PyTorch versions' autocast caches these weights without their gradient.
            scores = self.class_heads[0](self.propose(tokens)).detach().amax(-1)
            selected = scores.topk(min(self.spec.queries, len(anchors))).indices  # a very small image has fewer
        features = self.propose(tokens.gather(1, selected[..., None].expand(-1, -1, self.spec.dim)))
        return selected, features, anchors.where(inside, 1.0)[selected]

    def forward(self, pyramid: list[Tensor], targets: Targets | None = None, selected: Tensor | None = None) -> Output:
        """`targets` add denoising queries. `selected` (B, Q) imposes another model's choice of tokens."""
        pyramid = [project(x) for project, x in zip(self.project, pyramid, strict=True)]
        memory = [x.permute(0, 2, 3, 1) for x in pyramid]
        selected, x, anchors = self.select(pyramid, selected)
        proposal_logits = self.class_heads[0](x).float()
        proposals = (self.box_heads[0](x).float() + inverse_sigmoid(anchors)).sigmoid()

        x, box, allowed, Q = x.detach(), proposals.detach(), None, selected.shape[1]
        if targets is not None:
            noised = noised_queries(targets, self.spec.denoising, Q, self.classes)
            x = torch.cat([self.label_embedding(noised.labels).to(x.dtype), x], 1)  # (B, 2S + Q, D)
            box, allowed = torch.cat([noised.boxes, box], 1), noised.allowed

        queries, logits, boxes = [], [], []
        for i, layer in enumerate(self.layers, 1):
            x = layer(x, self.box_embedding(box.detach()), box.detach(), memory, allowed)
            correction = self.box_heads[i](x).float()
            queries.append(x)
            logits.append(self.class_heads[i](x).float())
            # "Look forward twice" (DINO): a box's loss reaches the layer before it too, and no further.
            boxes.append((correction + inverse_sigmoid(box)).sigmoid())
            box = (correction + inverse_sigmoid(box.detach())).sigmoid()

        n = x.shape[1] - Q  # denoising queries come first
        all_logits, all_boxes = torch.stack(logits), torch.stack(boxes)
        return Output(
            logits=logits[-1][:, n:],
            boxes=boxes[-1][:, n:],
            layer_logits=torch.cat([proposal_logits[None], all_logits[:, :, n:]]),
            layer_boxes=torch.cat([proposals[None], all_boxes[:, :, n:]]),
            queries=torch.stack(queries)[:, :, n:],
            selected=selected,
            denoised_logits=all_logits[:, :, :n],
            denoised_boxes=all_boxes[:, :, :n],
        )
