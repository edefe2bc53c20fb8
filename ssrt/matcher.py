"""Domain-aware matching, DAM (SSRT-DETR §3.3): prefer queries on which student and teacher agree.

    dom(i)     = 1 - cos(student query i, teacher query i)
    cost(i, j) = standard(i, j) + γ · dom(i)
    γ          = ρ · mean(standard) / mean(dom) · ½ (1 + cos πt)        t runs from 0 to 1

Query i must stand for the same object in both models. With learnt queries it does; a two-stage
DETR has to run the teacher's decoder on the tokens that the student selected.

The paper takes mean(standard) over all query-box pairs. Nearly all of those are far apart, so the
term then dwarfs the differences that decide a match. `scale="margin"` averages those differences
instead: for each box, how much more its second-best query costs than its best.

Shapes: L layers, B images, Q queries, M box slots, D channels. L may be 1.

>>> standard = torch.tensor([1.0, 1.1]).view(1, 1, 2, 1)  # query 0 is a little closer to the box,
>>> teacher = torch.tensor([[1.0, 0.0], [1.0, 0.0]]).view(1, 1, 2, 2)
>>> student = torch.tensor([[0.0, 1.0], [1.0, 0.0]]).view(1, 1, 2, 2)  # but the teacher disputes it
>>> mask = torch.ones(1, 1, dtype=torch.bool)
>>> domain_aware_cost(standard, mask, student, teacher, t=torch.tensor(0.0), rho=1.0).flatten()
tensor([1.2000, 1.1000])
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.no_grad()
def domain_aware_cost(
    standard: Tensor,  # (L, B, Q, M), with 1 - GIoU rather than -GIoU
    mask: Tensor,  # (B, M), False in padding
    student: Tensor,  # (L, B, Q, D)
    teacher: Tensor,  # (L, B, Q, D)
    t: Tensor,  # ()
    rho: float = 0.5,
    scale: str = "margin",  # or "all", as printed
    all_sum: Callable[[Tensor], Tensor] = lambda x: x,  # sums over processes, if there are several
) -> Tensor:
    if student.shape != teacher.shape or standard.shape != (*student.shape[:3], mask.shape[1]):
        shapes = ", ".join(str(tuple(x.shape)) for x in (standard, mask, student, teacher))
        raise ValueError(f"expected shapes (L, B, Q, M), (B, M), (L, B, Q, D) and (L, B, Q, D), not {shapes}")
    dom = (1 - F.cosine_similarity(student.float(), teacher.float(), dim=-1)).clamp(min=0)  # (L, B, Q)
    best, second = standard.topk(2, dim=2, largest=False).values.unbind(2)
    per_box = standard.mean(2) if scale == "all" else second - best  # (L, B, M)
    # The focal cost of a confident query is negative, and a negative γ would reward disagreement.
    mean_standard = all_sum(per_box.clamp(min=0).where(mask, 0).sum((1, 2))) / all_sum(mask.sum()).clamp(min=1)
    mean_dom = all_sum(dom.sum((1, 2))) / all_sum(torch.ones_like(dom[0]).sum())
    ratio = torch.where(mean_dom > 1e-6, mean_standard / mean_dom, 0)  # equal models: do not amplify rounding
    gamma = rho * ratio * (1 + torch.cos(math.pi * t)) / 2  # (L,)
    return standard + gamma[:, None, None, None] * dom[..., None]
