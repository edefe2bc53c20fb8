"""Decoded pixels, kept on disk outside the data set, and the clearing out of what is no longer used."""

import hashlib
import json
import math
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from ..system.files import atomic, cache_folder, digest, stamp
from .images import in_parallel, read_image, to_pixels

KEEP_DAYS = 30


def evict(paths: Sequence[str], size: tuple[int, int], tiled: bool) -> None:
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
                alike = about["size"] == list(size) and about.get("tiled", False) == tiled
                stale |= alike and 2 * len(kept) >= len(about["paths"])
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
    `digest` stands for the image files' contents, wherever they lie. `windows` (images, 4) are those of tiles.
    """

    def __init__(self, paths: Sequence[str], size: tuple[int, int], windows: np.ndarray | None = None) -> None:
        self.shape, self.count, self.tiled = (*size, 3), len(paths), windows is not None
        places = [None] * len(paths) if windows is None else windows.tolist()
        # A new release may decode differently.
        state = stamp([str(Path(__file__).with_name("images.py")), *paths])
        file = cache_folder() / f"pixels-{digest((list(paths), places, size, state))}.rgb"
        with FileLock(file.with_suffix(".lock")):  # a second run waits here, then finds the work done
            if not (file.exists() and file.with_suffix(".json").exists()):
                evict(paths, size, self.tiled)
                self.decode(paths, places, size, file)
            self.file, self.digest = file.open("rb"), json.loads(file.with_suffix(".json").read_bytes())["digest"]
            file.touch()  # it is in use

    def decode(self, paths: Sequence[str], places: list[Any], size: tuple[int, int], file: Path) -> None:
        needed, free = len(paths) * math.prod(self.shape), shutil.disk_usage(file.parent).free
        if needed > free:
            raise OSError(
                f"the image cache needs {needed / 1e9:.1f} GB, but {file.parent} has {free / 1e9:.1f} GB free: "
                "make room, or point SSRT_CACHE at another disk"
            )

        def read(job: tuple[str, list[Any]]) -> tuple[np.ndarray, bytes]:
            path, windows = job
            image, checksum = read_image(path), hashlib.sha256(Path(path).read_bytes()).digest()
            return np.stack([to_pixels(image, size, window) for window in windows]), checksum * len(windows)

        by_file = groupby(zip(paths, places, strict=True), itemgetter(0))  # a frame is decoded once for all its tiles
        jobs, contents = [(path, [place for _, place in group]) for path, group in by_file], hashlib.sha256()
        with atomic(file) as stream:
            for pixels, checksum in in_parallel(read, jobs, "decoding"):
                stream.write(pixels.data)
                contents.update(checksum)
        about = {"paths": paths, "size": size, "tiled": self.tiled, "digest": contents.hexdigest()[:20]}
        with atomic(file.with_suffix(".json")) as stream:
            stream.write(json.dumps(about).encode())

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
