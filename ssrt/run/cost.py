"""What a run will cost. A few steps of each phase are rehearsed on noise, so a lack of memory shows at once too."""

import math
import shutil
import time
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..config import Config
from ..data.loader import Batch, Loader
from ..system.files import cache_folder
from . import checkpoint

WORTH_IT = 100  # steps; a shorter run would be half rehearsal


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} seconds"


def pace(step: Callable[[Batch, int], Any], batch: Batch, number: int) -> float:
    """Seconds a step. The first ones claim memory, and on a GPU they also tune, compile and record."""
    times = []
    for _ in range(4):
        began = time.perf_counter()
        step(batch, number)
        torch.get_device_module(batch.source.device).synchronize()
        times.append(time.perf_counter() - began)
    return min(times)


def rehearse(
    step: Callable[[Batch, int], Any], state: checkpoint.State, loader: Loader, cfg: Config, start: int
) -> str:
    """Leaves `state` as it found it, and returns the estimate."""
    before = deepcopy(tree_map_only(Tensor, Tensor.cpu, checkpoint.tensors(state)))
    middle = max(start, cfg.burn_in)
    phases = {"of burn-in": range(start, middle), "after it" if middle > start else "to go": range(middle, cfg.steps)}
    paces = {  # the later phase first, since it needs the most memory
        name: pace(step, loader.upload(loader.read(steps[0], noise=True)), steps[0])
        for name, steps in reversed(phases.items())
        if steps
    }
    size = sum(x.nbytes for x in tree_leaves(checkpoint.tensors(state)))
    checkpoint.restore(before, state)

    total = sum(len(phases[name]) * seconds for name, seconds in paces.items())
    lines = [f"this will take about {duration(total)}, besides decoding and scoring:"]
    lines += (
        f"  {len(phases[name]):,} steps {name}, at {seconds:.3g} s: {duration(len(phases[name]) * seconds)}"
        for name, seconds in reversed(paces.items())
    )
    if gpu := torch.device(loader.device).type == "cuda":
        used, there = torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info()[1]
        lines.append(f"  GPU memory: {used / 1e9:.1f} of {there / 1e9:.1f} GB")
    pixels = sum(len(view) for views in loader.paths for view in views) * 3 * math.prod(cfg.shape)
    files = 2 + (start < cfg.burn_in < cfg.steps)  # last.pt, its successor while that is written, and burn-in.pt
    lines.append(f"  disk: {files * size / 1e9:.1f} GB in {cfg.out}, and {pixels / 1e9:.1f} GB in {cache_folder()}")
    out = Path(cfg.out).resolve()
    free = shutil.disk_usage(next(folder for folder in (out, *out.parents) if folder.exists())).free
    if free < size * (files - (out / "last.pt").exists()):
        raise OSError(f"checkpoints need {files * size / 1e9:.1f} GB, but {cfg.out} has {free / 1e9:.1f} GB free")
    if not gpu and total > 86400:
        lines.append(
            f"warning: that is {total / 86400:.1f} days on this CPU. Use a GPU, or --model tiny and fewer --steps"
        )
    return "\n".join(lines)
