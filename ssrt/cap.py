"""Class- and prototype-aware pseudo-labels, CAP (SSRT-DETR §3.4-3.5).

The teacher sees each target image twice, as it is and in the source's style. A detection becomes a
label if it is confident, turns up in both views, and looks like its class does on the source:

    1. confident   σ(z) ≥ τ_cls(c) · level, in each view
    2. paired      a fake-view detection's best real-view one of its class has IoU ≥ τ_box(c)
    3. good        q = √(p_real · p_fake) · IoU · σ((s - τ_proto(c)) / κ) ≥ τ_q
                   p = σ(z / T);  s = cos(prototype of c, mean of the two normalised queries)
    4. kept        no better label overlaps it

Each τ(c) is given as (rarest class, commonest class) and is linear between them in
r_c = log(N_c + ε) scaled to 0..1, where N_c counts source boxes.

Departures: τ_cls applies before the temperature, and as a share of `level`, the detector's usual
confidence on true objects. τ_q is 0.3, because q stays under the printed 0.7. Step 4 is ours.

Shapes: B images, Q queries, K classes, D channels, M label slots. Boxes are cxcywh.

>>> view = View(
...     logits=torch.tensor([[[3.0, -4.0], [-4.0, -4.0]]]),  # a sure object of class 0, and background
...     boxes=torch.tensor([[[0.5, 0.5, 0.2, 0.2], [0.1, 0.1, 0.1, 0.1]]]),
...     queries=torch.eye(2)[None],
... )
>>> pseudo = CAP(counts=torch.tensor([100, 10]))(view, view, prototypes=torch.eye(2), slots=2)
>>> pseudo.mask, pseudo.labels[pseudo.mask]
(tensor([[ True, False]]), tensor([0]))
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert, box_iou

STAGES = ("confident", "paired", "good", "kept")


class View(NamedTuple):
    """The teacher's last layer on one view."""

    logits: Tensor  # (B, Q, K)
    boxes: Tensor  # (B, Q, 4)
    queries: Tensor  # (B, Q, D)


class PseudoLabels(NamedTuple):
    boxes: Tensor  # (B, M, 4), best first
    labels: Tensor  # (B, M)
    mask: Tensor  # (B, M)
    quality: Tensor  # (B,): q̄, which is 0 for an image without labels
    passed: Tensor | None = None  # (B, Q): how many STAGES each fake-view detection passed


def relative_frequency(counts: Tensor, eps: float = 1e-6) -> Tensor:
    """r_c, (K,). A class with no boxes counts as the rarest; if all are equally common, all get ½."""
    log = (counts.clamp(min=1) + eps).log()
    present = log[counts > 0]
    return ((log - present.min()) / (present.max() - present.min())).nan_to_num(0.5).clamp(0, 1)


def overlaps(a: Tensor, b: Tensor) -> Tensor:
    """(B, n, 4), (B, m, 4) -> IoU (B, n, m)"""
    return torch.vmap(box_iou)(box_convert(a, "cxcywh", "xyxy"), box_convert(b, "cxcywh", "xyxy")).nan_to_num(0)


class CAP(nn.Module):
    tau: Tensor  # (3, K): τ_cls, τ_box and τ_proto of each class

    def __init__(
        self,
        counts: Tensor,  # (K,): N_c
        tau_cls: tuple[float, float] = (0.8, 0.7),
        tau_box: tuple[float, float] = (0.7, 0.6),
        tau_proto: tuple[float, float] = (0.35, 0.45),
        tau_q: float = 0.3,
        kappa: float = 0.5,
        temperature: float = 2.0,
        duplicate_iou: float = 0.7,
    ) -> None:
        super().__init__()
        self.tau_q, self.kappa, self.temperature, self.duplicate_iou = tau_q, kappa, temperature, duplicate_iou
        r = relative_frequency(counts)
        tau = [rare + r * (common - rare) for rare, common in (tau_cls, tau_box, tau_proto)]
        self.register_buffer("tau", torch.stack(tau), persistent=False)

    @torch.no_grad()
    def forward(
        self, real: View, fake: View, prototypes: Tensor, slots: int, level: Tensor | float = 1.0
    ) -> PseudoLabels:
        """`prototypes` is (K, D), zero for a class not yet seen. At most `slots` labels an image are kept."""
        (z_real, c_real), (z_fake, c) = real.logits.max(-1), fake.logits.max(-1)  # (B, Q)
        tau_cls, tau_box, tau_proto = self.tau[:, c]

        # 1. Confident.
        confident = z_fake.sigmoid() >= tau_cls * level
        confident_real = z_real.sigmoid() >= self.tau[0, c_real] * level

        # 2. Paired. From here on there is one row for each fake-view detection.
        eligible = (c[:, :, None] == c_real[:, None]) & confident_real[:, None]  # (B, Q fake, Q real)
        iou, partner = overlaps(fake.boxes, real.boxes).where(eligible, -1).max(-1)
        paired = confident & (iou >= tau_box)
        boxes = real.boxes.take_along_dim(partner[..., None], 1)  # the student trains on the real view

        # 3. Good.
        query_real = real.queries.take_along_dim(partner[..., None], 1).float()
        query = F.normalize(query_real, dim=-1) + F.normalize(fake.queries.float(), dim=-1)
        s = F.cosine_similarity(query, prototypes[c], dim=-1)
        s = s.where(prototypes.any(-1)[c], tau_proto)  # no prototype, no opinion: the gate is ½
        p_real, p_fake = ((z / self.temperature).sigmoid() for z in (z_real.gather(1, partner), z_fake))
        q = (p_real * p_fake).sqrt() * iou * ((s - tau_proto) / self.kappa).sigmoid()
        good = paired & (q >= self.tau_q)

        # 4. Kept. This also leaves one label where several rows chose the same real-view box.
        q = q.where(good, -1)
        rank = q.argsort(dim=1, descending=True, stable=True).argsort(1)
        beaten = (overlaps(boxes, boxes) > self.duplicate_iou) & (rank[:, None] < rank[:, :, None])
        q, best = q.where(~beaten.any(-1), -1).topk(min(slots, q.shape[1]))
        mask = q >= 0
        kept = torch.zeros_like(good).scatter(1, best, mask)

        quality = (q * mask).sum(1) / mask.sum(1).clamp(min=1)
        passed = torch.stack([confident, paired, good, kept]).sum(0)
        return PseudoLabels(boxes.take_along_dim(best[..., None], 1), c.gather(1, best), mask, quality, passed)
