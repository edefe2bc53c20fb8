"""Work that is done once and kept on disk, outside the data set: indexes, and decoded pixels."""

import hashlib
import math
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock

from ..system.files import atomic
from .images import in_parallel, read_image, to_pixels


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ssrt")
    folder = Path(os.environ.get("SSRT_CACHE") or default)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]


def stamp(paths: Iterable[str]) -> str:
    """Changes if one of these files or folders is written, replaced, removed or made."""

    def state(path: str) -> tuple[int, int, int] | None:
        try:
            status = os.stat(path)  # noqa: PTH116 (a Path for each of 100,000 files would take longer than this)
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return digest([state(path) for path in paths])


class Pixels:
    """Images decoded and resized once, end to end in one file. A step would otherwise decode eight large PNGs.

    They are read, not mapped, so the process does not grow as it works through them.
    """

    def __init__(self, paths: Sequence[str], size: tuple[int, int]) -> None:
        self.shape, self.count = (*size, 3), len(paths)
        folder, name = cache_folder(), "pixels-" + digest((list(paths), size))
        file = folder / f"{name}-{stamp(paths)}.rgb"
        with FileLock(folder / f"{name}.lock"):  # a second run waits here, then finds the work done
            if not file.exists():
                for outdated in folder.glob(f"{name}-*"):
                    outdated.unlink()
                needed, free = len(paths) * math.prod(self.shape), shutil.disk_usage(folder).free
                if needed > free:
                    raise OSError(
                        f"the image cache needs {needed / 1e9:.1f} GB, but {folder} has {free / 1e9:.1f} GB free: "
                        "make room, or point SSRT_CACHE at another disk"
                    )
                with atomic(file) as stream:
                    for pixels in in_parallel(lambda path: to_pixels(read_image(path), size), paths, "decoding"):
                        stream.write(pixels.data)
            self.file = file.open("rb")

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, i: int) -> np.ndarray:
        """(H, W, 3) uint8"""
        if not 0 <= i < self.count:
            raise IndexError(i)
        pixels = np.empty(self.shape, np.uint8)
        self.file.seek(int(i) * pixels.size)
        self.file.readinto(pixels.data)
        return pixels
