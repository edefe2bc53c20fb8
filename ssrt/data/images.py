"""Image files -> upright 8-bit RGB."""

import os
import shlex
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps
from tqdm import tqdm

# Whatever Pillow decodes by itself, bar icons. It opens MPO as JPEG.
NOT_PHOTOS = {"BUFR", "GRIB", "HDF5", "WMF", "EPS", "MPEG", "IPTC", "ICO", "ICNS", "CUR"}
SUFFIXES = tuple(s for s, f in Image.registered_extensions().items() if f in {*Image.OPEN, "MPO"} - NOT_PHOTOS)
UNREAD = tuple(
    {".heic", ".heif", ".avif", ".jxl", ".exr", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw"} - {*SUFFIXES}
)
VIDEOS = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".flv", ".mpg", ".mpeg", ".mts", ".3gp")
SIGNATURE = "drawn by ssrt-detr"  # in the comment of every picture that we write
MAX_PIXELS = 80_000_000


class Frame(NamedTuple):
    width: int  # once upright
    height: int
    orientation: int  # EXIF's; 5 to 8 swap width and height
    name: str
    ours: bool  # one of our own pictures

    def placing(self, width: float, height: float) -> Callable[..., tuple[float, float, float, float]]:
        """For labels that give the image this size: what puts their corners on the upright image."""
        if (width, height) == (self.width, self.height):
            return lambda x1, y1, x2, y2: (x1, y1, x2, y2)
        if self.orientation >= 5 and (height, width) == (self.width, self.height):  # drawn with EXIF ignored
            return self.upright
        raise ValueError(f"{self.name} is {self.width}x{self.height}, but was labelled at {width:g}x{height:g}")

    def upright(self, x1: float, y1: float, x2: float, y2: float) -> tuple[float, float, float, float]:
        """Such a label's box: transposed, then mirrored as the tag says."""
        left, right = (self.width - y2, self.width - y1) if self.orientation in (6, 7) else (y1, y2)
        top, bottom = (self.height - x2, self.height - x1) if self.orientation in (7, 8) else (x1, x2)
        return left, top, right, bottom


def refuse_videos(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.suffix.lower() in VIDEOS:
            video = shlex.quote(str(path.absolute()))
            raise ValueError(
                f"{path} is a video. Make a folder of its frames, here one a second, and give that: "
                f"mkdir frames && ffmpeg -i {video} -vf fps=1 -q:v 2 frames/%06d.jpg"
            )


@contextmanager
def opened(path: str | Path) -> Iterator[Image.Image]:
    refuse_videos([Path(path)])
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path}: {error}") from error


def tail(path: Path, size: int = 1 << 17) -> bytes:
    with path.open("rb") as stream:
        stream.seek(max(0, path.stat().st_size - size))
        return stream.read()


def read_frame(path: Path) -> Frame:
    """Without decoding the pixels."""
    with opened(path) as image:
        # PNG's getexif decodes all pixels to look for a tag behind them; the base class's does not.
        exif = image.getexif() if image.format == "PNG" and b"eXIf" in tail(path) else Image.Image.getexif(image)
        orientation = exif.get(ExifTags.Base.Orientation, 1)
        swapped = orientation in (5, 6, 7, 8) and image.format != "TIFF"  # Pillow gives a TIFF's size upright
        width, height = image.size[::-1] if swapped else image.size
        return Frame(
            width, height, orientation, path.name, image.info.get("comment") in (SIGNATURE, SIGNATURE.encode())
        )


def to_8_bits(counts: np.ndarray) -> np.ndarray:
    """(H, W), scaled by the range that it uses: a thermal camera's may be a few hundred of the 65,536 levels."""
    above, below = (counts[:-1], counts[1:]) if len(counts) > 1 else (counts, counts)
    low, high = float(np.maximum(above, below).min()), float(np.minimum(above, below).max())  # no lone, stuck pixel
    if low >= 0 and high - low > 32767 and high <= 65535:  # it was made to fill the 16 bits
        low, high = 0, 65535
    return ((counts.astype(np.float32) - low) * (255 / max(1, high - low))).round().clip(0, 255).astype(np.uint8)


def to_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip rather than scale
        image = Image.fromarray(to_8_bits(np.asarray(image)))
    elif image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range: save the image with 8 or 16 bits")
    return image.convert("RGB")


def read_image(path: str | Path) -> Image.Image:
    with opened(path) as image:
        return to_rgb(image)


def to_pixels(image: Image.Image, size: tuple[int, int], window: list[int] | None = None) -> np.ndarray:
    """(H, W, 3) uint8: the image, or this xyxy window of it, stretched to `size` (H, W) as RT-DETR expects."""
    if window is not None and window != [0, 0, *image.size]:
        image = image.crop((*window,))  # type: ignore[arg-type]
    return np.array(image.resize(size[::-1], Image.Resampling.BILINEAR))


def in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], title: str
) -> Iterator[Result]:
    """Map in order, on threads (Pillow releases the GIL), never far ahead of the consumer."""
    threads = min(16, os.cpu_count() or 1)
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in tqdm(items, title, delay=2, leave=False, mininterval=0.5, disable=None):
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
