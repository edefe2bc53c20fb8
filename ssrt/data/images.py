"""Image files -> upright 8-bit RGB."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageOps
from tqdm import tqdm

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
MAX_PIXELS = 80_000_000

Item = TypeVar("Item")
Result = TypeVar("Result")


class Frame(NamedTuple):
    width: int  # once upright
    height: int
    orientation: int  # EXIF's; 5 to 8 swap width and height


@contextmanager
def opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path}: {error}") from error


def read_frame(path: Path) -> Frame:
    """From the header alone."""
    with opened(path) as image:
        # The base class's getexif, because PNG's own decodes all pixels to look for a tag behind them.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        swapped = orientation in (5, 6, 7, 8) and image.format != "TIFF"  # Pillow gives a TIFF's size upright
        width, height = image.size[::-1] if swapped else image.size
        return Frame(width, height, orientation)


def to_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip rather than scale
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range: save the image with 8 or 16 bits")
    return image.convert("RGB")


def read_image(path: str | Path) -> Image.Image:
    with opened(path) as image:
        return to_rgb(image)


def to_pixels(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """(H, W, 3) uint8, stretched to `size` (H, W) as RT-DETR expects."""
    return np.array(image.resize(size[::-1], Image.Resampling.BILINEAR))


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item], title: str) -> Iterator[Result]:
    """Map in order, on threads (Pillow releases the GIL), never far ahead of the consumer."""
    threads = min(16, os.cpu_count() or 1)
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in tqdm(items, title, delay=2, leave=False, mininterval=0.5):
            pending.append(pool.submit(function, item))
            if len(pending) > 4 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
