"""The hardware: device, precision and compilation. The model knows nothing of these."""

import ctypes
import os
import platform
import shutil
import subprocess

import torch

from .console import say


def pick_device(name: str = "auto", tune: bool = True) -> torch.device:
    """`tune` makes settings for the whole process, which a command may and a library should not."""
    if name == "auto":
        if tune:
            check_gpu()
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


def can_compile(device: torch.device) -> bool:
    """It takes a C compiler, Python's headers, and for a GPU Triton and a recent card. So try something small."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(8, device=device))
    except RuntimeError as error:
        say(f"going on without compiling: {str(error).strip().splitlines()[0]}")
        return False
    say("compiling the step, which takes minutes, and again after the burn-in")
    return True


def check_gpu() -> None:
    """An NVIDIA card that this PyTorch cannot use would otherwise mean months on the CPU, or a traceback."""
    try:
        if torch.cuda.is_available():
            torch.ones(1, device=f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}").add_(1)
            return
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if hidden or not shutil.which("nvidia-smi"):
            return
        if not subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout.startswith(b"GPU"):
            return
        cause = "the driver is too old for it" if torch.version.cuda else "it is a build for CPUs"
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
    raise ValueError(
        f"there is an NVIDIA card that PyTorch {torch.__version__} cannot use: {cause}. Install the build for your "
        "card and driver (see nvidia-smi) from https://pytorch.org/get-started, or give --device cpu"
    )
