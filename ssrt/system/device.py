"""The hardware: device, precision and compilation. The model knows nothing of these."""

import ctypes
import os
import platform
from collections.abc import Callable
from typing import Any

import torch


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
    """With `cuda_graphs`, what lies on either side of the visit to the host is captured."""
    options: dict[str, Any] = {"triton.cudagraphs": cuda_graphs, "graph_partition": True}
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)
