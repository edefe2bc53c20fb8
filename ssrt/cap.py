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
confidence on true objects of the class. q stays under the printed τ_q of 0.7, so τ_q is 0.3, or
better, follows a quota (quota.py). Step 4 is ours.

Shapes: B images, Q queries, K classes, D channels, M label slots. It expects cxcywh boxes, and raw
logits: K columns if the detector has one sigmoid a class, or K + 1 if it has a softmax that ends in
"no object", as the first DETR does. `counts` has K entries either way.

>>> view = View(
...     logits=torch.tensor([[[3.0, -4.0], [-4.0, -4.0]]]),  # a sure object of class 0, and background
...     boxes=torch.tensor([[[0.5, 0.5, 0.2, 0.2], [0.1, 0.1, 0.1, 0.1]]]),
...     queries=torch.eye(2)[None],
... )
>>> pseudo = CAP(counts=torch.tensor([100, 10]))(view, view, prototypes=torch.eye(2), slots=2)
>>> pseudo.mask, pseudo.labels[pseudo.mask]
(tensor([[ True, False]]), tensor([0]))
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert, box_iou

STAGES = ("confident", "paired", "good", "kept")


class View(NamedTuple):
    """The teacher's last layer on one view."""

    logits: Tensor  # (B, Q, K), or (B, Q, K + 1)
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


def class_logits(logits: Tensor, softmax: bool | None) -> Tensor:
    """Logits whose sigmoid is each class's probability. A softmax DETR's last column, "no object", is dropped."""
    if softmax:
        return logits.float().softmax(-1)[..., :-1].logit(1e-7)
    if softmax is None and logits.shape[-1] > 1 and (logits[..., -1] > 2).float().mean() > 0.5:
        raise ValueError('most queries are sure of the last class. If it is "no object", leave it out of `counts`')
    return logits


class CAP(nn.Module):
    tau: Tensor  # (3, K): τ_cls, τ_box and τ_proto of each class

    def __init__(
        self,
        counts: Tensor,  # (K,): N_c
        tau_cls: tuple[float, float] = (0.8, 0.7),
        tau_box: tuple[float, float] = (0.7, 0.6),
        tau_proto: tuple[float, float] = (0.35, 0.45),
        tau_q: float | Callable[[Tensor, Tensor, Tensor], Tensor] = 0.3,  # or (q, classes, mask) -> (K,), as a Quota
        kappa: float = 0.5,
        temperature: float = 2.0,
        duplicate_iou: float = 0.7,
        softmax: bool | None = None,  # None goes by the logits' width, and checks their values on the host
    ) -> None:
        super().__init__()
        self.softmax = softmax
        self.tau_q, self.kappa, self.temperature, self.duplicate_iou = tau_q, kappa, temperature, duplicate_iou
        r = relative_frequency(counts)
        tau = [rare + r * (common - rare) for rare, common in (tau_cls, tau_box, tau_proto)]
        self.register_buffer("tau", torch.stack(tau), persistent=False)

    @torch.no_grad()
    def forward(
        self, real: View, fake: View, prototypes: Tensor, slots: int, level: Tensor | float = 1.0
    ) -> PseudoLabels:
        """`prototypes` is (K, D), zero for a class not yet seen. At most `slots` labels an image are kept."""
        K, width = self.tau.shape[1], real.logits.shape[-1]
        softmax = True if self.softmax is None and width == K + 1 else self.softmax
        if width != K + bool(softmax) or prototypes.shape != (K, real.queries.shape[-1]):
            raise ValueError(
                f"{K} counts do not fit {width} logits a query and prototypes of {tuple(prototypes.shape)}"
            )
        (z_real, c_real), (z_fake, c) = (class_logits(view.logits, softmax).max(-1) for view in (real, fake))  # (B, Q)
        lowest, (tau_box, tau_proto) = self.tau[0] * level, self.tau[1:, c]  # (K,), and each (B, Q)

        # 1. Confident.
        confident = z_fake.sigmoid() >= lowest[c]
        confident_real = z_real.sigmoid() >= lowest[c_real]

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
        rank = q.where(paired, -1).argsort(dim=1, descending=True, stable=True).argsort(1)
        beaten = ((overlaps(boxes, boxes) > self.duplicate_iou) & (rank[:, None] < rank[:, :, None])).any(-1)
        tau_q = self.tau_q(q, c, paired & ~beaten)[c] if callable(self.tau_q) else self.tau_q
        good = paired & (q >= tau_q)

        # 4. Kept. This also leaves one label where several rows chose the same real-view box.
        q, best = q.where(good & ~beaten, -1).topk(min(slots, q.shape[1]))
        mask = q >= 0
        kept = torch.zeros_like(good).scatter(1, best, mask)

        quality = (q * mask).sum(1) / mask.sum(1).clamp(min=1)
        passed = torch.stack([confident, paired, good, kept]).sum(0)
        return PseudoLabels(boxes.take_along_dim(best[..., None], 1), c.gather(1, best), mask, quality, passed)
