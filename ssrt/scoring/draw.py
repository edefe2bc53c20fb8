"""Boxes on images, and sheets of such images."""

import io
from collections.abc import Callable, Iterable, Sequence
from colorsys import hsv_to_rgb
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import Image, ImageFont, ImageOps
from PIL.PngImagePlugin import PngInfo
from torch import Tensor
from torchvision.transforms.v2.functional import pad, pil_to_tensor, to_pil_image
from torchvision.utils import draw_bounding_boxes, make_grid

from rtdetr.boxes import to_xyxy

from ..cap import PseudoLabels, View
from ..data.images import SIGNATURE, read_image
from ..data.records import Dataset
from ..system.files import output

Colour = tuple[int, ...] | str
Mark = tuple[Any, str, Colour]  # xyxy in 0..1, caption, colour
REJECTED = {1: ("unpaired", "red"), 2: ("low q", "orange"), 3: ("duplicate", "violet")}  # by stages passed


def colour(label: float) -> Colour:
    return tuple(int(255 * c) for c in hsv_to_rgb((0.33 + label * 0.618) % 1, 0.7, 1))  # golden steps lie far apart


def annotate(image: Image.Image, marks: Iterable[Mark], title: str = "", width: int | None = None) -> Image.Image:
    """A copy with the marks on it, fitted to `width` if given."""
    image = ImageOps.contain(image, (width, width)) if width else image
    if not (marks := [*marks, *[((0, 0, 0, 0), title, "white")] * bool(title)]):
        return image
    boxes, captions, colours = zip(*marks, strict=True)
    drawn = draw_bounding_boxes(
        pil_to_tensor(image),
        torch.from_numpy(np.array(boxes) * (2 * image.size)),
        [caption or None for caption in captions],
        list(colours),
        width=max(2, image.width // 500),
        font=io.BytesIO(ImageFont.load_default(10).font_bytes),  # type: ignore[union-attr]
        font_size=max(11, image.width // 80),
        fill_labels=True,
    )
    return to_pil_image(drawn)


def save(picture: Image.Image, file: Path, writer: Callable[[Path], AbstractContextManager[BinaryIO]] = output) -> None:
    """Signed, so that it is not taken for data if it lands in a data set's folder."""
    format, text = Image.registered_extensions().get(file.suffix.lower()), PngInfo()
    if format not in Image.SAVE:
        raise ValueError(f"{file} must end in .jpg or .png")
    text.add_text("comment", SIGNATURE)
    with writer(file) as stream:
        picture.save(stream, format, quality=90, comment=SIGNATURE, pnginfo=text)


def detection_marks(rows: np.ndarray, classes: Sequence[str], threshold: float = 0.5) -> list[Mark]:
    """From `metrics.detect`'s rows."""
    return [(r[:4], f"{classes[int(r[5])]} {r[4]:.2f}", colour(r[5])) for r in rows[::-1] if r[4] >= threshold]


def sheet(tiles: Sequence[Image.Image], columns: int) -> Image.Image:
    H, W = max(tile.height for tile in tiles), max(tile.width for tile in tiles)
    padded = [pad(pil_to_tensor(tile), [0, 0, W - tile.width, H - tile.height], 255) for tile in tiles]
    return to_pil_image(make_grid(padded, columns, padding=4, pad_value=255))


def to_image(image: Tensor) -> Image.Image:
    return to_pil_image(image.detach().float().clamp(0, 1))


def teaching_sheet(
    real: Tensor, fake: Tensor, found: View | None, pseudo: PseudoLabels, classes: Sequence[str]
) -> Image.Image:
    """Left, the real view with the labels kept. Right, with CAP, the fake view with those turned down."""
    tiles = []
    for i in range(min(4, len(real))):
        boxes, labels = to_xyxy(pseudo.boxes[i][pseudo.mask[i]]).tolist(), pseudo.labels[i][pseudo.mask[i]].tolist()
        kept = [(box, classes[label], colour(label)) for box, label in zip(boxes, labels, strict=True)]
        tiles.append(annotate(to_image(real[i]), kept, "real view: kept", 640))
        if found and pseudo.passed is not None:
            stages = zip(to_xyxy(found.boxes[i]).tolist(), pseudo.passed[i].tolist(), strict=True)
            rejected = [(box, *REJECTED[passed]) for box, passed in stages if passed in REJECTED]
            tiles.append(annotate(to_image(fake[i]), rejected, "fake view: rejected", 640))
    return sheet(tiles, 2)


def truth_marks(data: Dataset, i: int) -> list[Mark]:
    rows = data.rows(i)
    found = zip(data.boxes[rows] / np.tile(data.sizes[i], 2), data.labels[rows], data.ignore[rows], strict=True)
    return [(box, "", "grey") if ignore else (box, data.classes[label], colour(label)) for box, label, ignore in found]


def contact_sheet(data: Dataset, count: int = 12) -> Image.Image:
    """Images from all through the set, with their labels; ignore regions are grey."""
    chosen = np.unique(np.linspace(0, len(data) - 1, count).astype(int))
    return sheet(
        [annotate(read_image(data.paths[i]), truth_marks(data, i), Path(data.paths[i]).name, 512) for i in chosen], 3
    )


def worst_sheet(data: Dataset, detections: list[np.ndarray], errors: np.ndarray, count: int = 6) -> Image.Image:
    """Left, the truth. Right, what was detected."""
    tiles = []
    for i in np.argsort(-errors, kind="stable")[:count]:
        image, rows = read_image(data.paths[i]), detections[i] / [*data.sizes[i], *data.sizes[i], 1, 1]
        tiles.append(annotate(image, truth_marks(data, i), f"{Path(data.paths[i]).name}: truth", 640))
        tiles.append(annotate(image, detection_marks(rows, data.classes), f"detected: {errors[i]} errors", 640))
    return sheet(tiles, 2)
