"""The mean teacher (Tarvainen and Valpola 2017): an exponential moving average of the student.

    teacher <- μ · teacher + (1 - μ) · student

An average of recent students is better than the last one, and steadier, so its predictions can
serve as labels. It remembers about 1 / (1 - μ) steps. The paper's μ = 0.9996 from the first step
would keep a short run's teacher at its random start, so μ ramps up: see `momentum`.

>>> student = nn.Linear(1, 1)
>>> _ = nn.init.zeros_(student.weight)
>>> ema = EMA(student)
>>> _ = nn.init.ones_(student.weight)
>>> ema.update(mu=0.75)
>>> ema.teacher.weight.item()
0.25
"""

from copy import deepcopy

import torch
from torch import Tensor, nn


def momentum(step: int, mu: float = 0.9996, memory: float = float("inf")) -> float:
    """μ for a teacher that remembers a tenth of the steps so far, and never more than `memory` steps."""
    return min(mu, 1 - 1 / max(1, min(step / 10, memory)))


class EMA[Model: nn.Module]:
    """Make it once the student is on its device and in its precision: it keeps the student's present tensors."""

    def __init__(self, student: Model) -> None:
        self.teacher = deepcopy(student).eval().requires_grad_(False)
        # Buffers too: averaged weights need averaged norm statistics.
        self.ours: list[Tensor] = [t for t in self.teacher.state_dict().values() if t.is_floating_point()]
        self.theirs: list[Tensor] = [t for t in student.state_dict().values() if t.is_floating_point()]

    def update(self, mu: float) -> None:
        if not 0 <= mu <= 1:
            raise ValueError(f"mu is the teacher's own share, in 0..1, not {mu}")
        torch._foreach_lerp_(self.ours, self.theirs, 1 - mu)
