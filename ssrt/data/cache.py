"""Decoded pixels, kept on disk outside the data set, and the clearing out of what is no longer used."""

import hashlib
import json
import math
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from ..system.files import atomic, cache_folder, digest, stamp
from .images import in_parallel, read_image, to_pixels

KEEP_DAYS = 30


def evict(paths: Sequence[str], size: tuple[int, int]) -> None:
    """Makes room for these images: out go earlier copies of much the same set, and whatever has lain unused.

    A run that still has such a file open keeps reading it.
    """
    folder, wanted = cache_folder(), set(paths)
    for file in folder.glob("*"):
        with suppress(OSError):  # another process is clearing out too
            stale = time.time() - file.stat().st_mtime > KEEP_DAYS * 86400
            if file.suffix == ".rgb" and file.with_suffix(".json").exists():
                about = json.loads(file.with_suffix(".json").read_bytes())
                kept = [path for path in about["paths"] if path in wanted or not Path(path).exists()]
                stale |= about["size"] == list(size) and 2 * len(kept) >= len(about["paths"])
            if (
                stale
                and file.name.startswith(("pixels-", "index-", "labels-"))
                and file.suffix not in (".json", ".lock")
            ):
                file.unlink()
                file.with_suffix(".json").unlink(missing_ok=True)


class Pixels:
    """Images decoded and resized once, end to end in one file. A step would otherwise decode eight large PNGs.

    They are read, not mapped, so the process does not grow as it works through them.
    `digest` stands for the image files' contents, wherever they lie.
    """

    def __init__(self, paths: Sequence[str], size: tuple[int, int]) -> None:
        self.shape, self.count = (*size, 3), len(paths)
        # A new release may decode differently.
        state = stamp([str(Path(__file__).with_name("images.py")), *paths])
        file = cache_folder() / f"pixels-{digest((list(paths), size, state))}.rgb"
        with FileLock(file.with_suffix(".lock")):  # a second run waits here, then finds the work done
            if not (file.exists() and file.with_suffix(".json").exists()):
                evict(paths, size)
                self.decode(paths, size, file)
            self.file, self.digest = file.open("rb"), json.loads(file.with_suffix(".json").read_bytes())["digest"]
            file.touch()  # it is in use

    def decode(self, paths: Sequence[str], size: tuple[int, int], file: Path) -> None:
        needed, free = len(paths) * math.prod(self.shape), shutil.disk_usage(file.parent).free
        if needed > free:
            raise OSError(
                f"the image cache needs {needed / 1e9:.1f} GB, but {file.parent} has {free / 1e9:.1f} GB free: "
                "make room, or point SSRT_CACHE at another disk"
            )

        def read(path: str) -> tuple[np.ndarray, bytes]:
            return to_pixels(read_image(path), size), hashlib.sha256(Path(path).read_bytes()).digest()

        contents = hashlib.sha256()
        with atomic(file) as stream:
            for pixels, checksum in in_parallel(read, paths, "decoding"):
                stream.write(pixels.data)
                contents.update(checksum)
        with atomic(file.with_suffix(".json")) as stream:
            stream.write(json.dumps({"paths": paths, "size": size, "digest": contents.hexdigest()[:20]}).encode())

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
