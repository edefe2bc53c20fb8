"""The update: AdamW with clipping, a learning-rate schedule, and a guard against non-finite steps."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from ..config import Config
from ..system.processes import all_sum, processes


def rate(step: int, cfg: Config) -> float:
    """The share of the full learning rate: warm up, hold through the burn-in, then fall as a cosine.

    So a burn-in does not depend on what follows it, and several runs can share one.
    """
    return min(1, (step + 1) / max(1, cfg.warmup)) * (1 + math.cos(math.pi * cfg.progress(step))) / 2


class Optimizer:
    def __init__(self, model: nn.Module, cfg: Config) -> None:
        self.cfg = cfg
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        groups = defaultdict(list)
        for name, p in self.parameters.items():
            groups[cfg.backbone_lr if ".backbone." in name else cfg.lr, cfg.weight_decay * (p.ndim > 1)].append(p)
        self.adamw = torch.optim.AdamW(
            [{"params": ps, "peak_lr": lr, "weight_decay": decay} for (lr, decay), ps in groups.items()], fused=True
        )
        # A forward pass writes these itself, before anyone knows whether the step is sound.
        live = [m for m in model.modules() if m.training]
        self.buffers = [b.view(-1) for m in live for b in m.buffers(recurse=False) if b.is_floating_point()]

    def begin(self) -> None:
        self.sound_buffers = torch.cat(self.buffers)

    def finish(self, gradients: list[Tensor | None], loss: Tensor, step: int) -> Tensor:
        """Apply the gradients, or undo the whole step if anything is non-finite. Returns whether it held.

        The choice is made on the device, so the host does not wait for it.
        """
        for p, gradient in zip(self.parameters.values(), gradients, strict=True):
            p.grad = gradient
        norm = nn.utils.get_total_norm([gradient for gradient in gradients if gradient is not None], foreach=True)
        buffers = all_sum(torch.cat(self.buffers)) / processes()  # which also keeps processes identical
        sound = (norm + all_sum(loss) + buffers.sum()).isfinite()

        for group in self.adamw.param_groups:
            group["lr"] = group["peak_lr"] * rate(step, self.cfg)
        # Fused AdamW reads these two, as it does for GradScaler: it divides by one and skips on the other.
        vars(self.adamw).update(grad_scale=(norm / self.cfg.clip).clamp(min=1), found_inf=(~sound).float())
        self.adamw.step()
        buffers = buffers.where(sound, self.sound_buffers)
        torch._foreach_copy_(self.buffers, buffers.split([len(b) for b in self.buffers]))
        return sound

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """By parameter name, so that a run may branch off with more parameters than it had."""
        return {name: self.adamw.state[p] for name, p in self.parameters.items() if p in self.adamw.state}

    def load_state_dict(self, state: dict[str, dict[str, Tensor]]) -> None:
        self.adamw.state.clear()
        for name in state.keys() & self.parameters.keys():
            p = self.parameters[name]
            self.adamw.state[p] = {key: value.to(p.device, copy=True) for key, value in state[name].items()}
