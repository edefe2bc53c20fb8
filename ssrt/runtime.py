"""The hardware: device, precision, compilation and processes. The model knows nothing of these."""

import atexit
import ctypes
import os
import platform
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def pick_device(name: str = "auto", tune: bool = True) -> torch.device:
    """`tune` makes settings for the whole process, which a command may and a library should not."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        if tune:
            keep_freed_memory()
        return torch.device("cpu")
    if kind != "cuda" or not (index := index or os.environ.get("LOCAL_RANK", "0")).isdigit():
        raise ValueError(f"--device is auto, cpu, cuda or cuda:N, not {name!r}")
    if int(index) >= torch.cuda.device_count():
        raise ValueError(f"cannot use cuda:{index}: PyTorch sees {torch.cuda.device_count()} GPUs")
    if tune:
        torch.cuda.set_device(int(index))
        torch.backends.cudnn.benchmark = True  # shapes never change
    return torch.device("cuda", int(index))


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, so each step would fault its activations in afresh."""
    if platform.libc_ver()[0] == "glibc":
        libc, trim_threshold, mmap_max = ctypes.CDLL(None), -1, -4
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_max, 0)


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Elsewhere we use float32, not float16, in which RT-DETR's decoder can overflow."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def worth_compiling(device: torch.device, steps: int) -> bool:
    """Compiling takes minutes. A GPU that waits for Python wins them back; a CPU, busy convolving, does not."""
    return device.type == "cuda" and steps >= 5_000


def compiled(function: Callable[..., Any], cuda_graphs: bool = False) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False, mode="reduce-overhead" if cuda_graphs else None)


def join_processes(device: torch.device) -> None:
    """Under torchrun, meet the other processes."""
    if "WORLD_SIZE" in os.environ and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)


def processes() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def total(x: Tensor) -> Tensor:
    """The sum of x over all processes, without gradient. Every process must call it, labels or none."""
    x = x.detach()
    if dist.is_initialized():
        dist.all_reduce(x := x.clone())
    return x
