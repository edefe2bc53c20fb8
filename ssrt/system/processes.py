"""Several processes under torchrun. With one, each function here does the obvious thing."""

import atexit
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

PATIENCE = timedelta(hours=6)  # the others wait while the first process scores a large val split


def join_processes(device: torch.device) -> None:
    """Under torchrun, meet the other processes."""
    if "WORLD_SIZE" in os.environ and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
        atexit.register(dist.destroy_process_group)


def processes() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def all_sum(x: Tensor) -> Tensor:
    """The sum of x over all processes, without gradient. Every process must call it, labels or none."""
    x = x.detach()
    if dist.is_initialized():
        dist.all_reduce(x := x.clone())
    return x


def distributed(model: Any, some_idle: bool) -> Any:
    """With gradients averaged over the processes. `some_idle`: if a head gets none in the burn-in."""
    if processes() == 1:
        return model
    return DistributedDataParallel(model, broadcast_buffers=False, find_unused_parameters=some_idle)
