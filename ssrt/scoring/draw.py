"""Boxes on images, and sheets of such images."""

from collections.abc import Iterable, Sequence
from colorsys import hsv_to_rgb
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from rtdetr.boxes import to_xyxy

from ..cap import PseudoLabels, View
from ..data.images import read_image
from ..data.records import Dataset

Colour = tuple[int, ...] | str
Mark = tuple[Any, str, Colour]  # xyxy in 0..1, caption, colour
REJECTED = {1: ("unpaired", "red"), 2: ("low q", "orange"), 3: ("duplicate", "violet")}  # by stages passed


def colour(label: float) -> Colour:
    return tuple(int(255 * c) for c in hsv_to_rgb((0.33 + label * 0.618) % 1, 0.7, 1))  # golden steps lie far apart


def annotate(image: Image.Image, marks: Iterable[Mark], title: str = "", width: int | None = None) -> Image.Image:
    """A copy with the marks on it, fitted to `width` if given."""
    image = ImageOps.contain(image, (width, width)) if width else image.copy()
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(max(11, image.width // 80))

    def caption(x: float, y: float, text: str, background: Colour) -> None:
        pen.rectangle(pen.textbbox((x, y), text, font), background)
        pen.text((x, y), text, "black", font)

    for box, text, shade in marks:
        x1, y1, x2, y2 = (float(v) * side for v, side in zip(box, 2 * image.size, strict=True))
        pen.rectangle((x1, y1, x2, y2), outline=shade, width=max(2, image.width // 500))
        if text:
            caption(x1, max(0, y1 - 1.1 * max(11, image.width // 80)), text, shade)
    if title:
        caption(3, 1, title, "white")
    return image


def detection_marks(rows: np.ndarray, classes: Sequence[str], threshold: float = 0.5) -> list[Mark]:
    """From `metrics.detect`'s rows."""
    return [(r[:4], f"{classes[int(r[5])]} {r[4]:.2f}", colour(r[5])) for r in rows[::-1] if r[4] >= threshold]


def sheet(tiles: Sequence[Image.Image], columns: int) -> Image.Image:
    W, H = max(tile.width for tile in tiles) + 4, max(tile.height for tile in tiles) + 4
    page = Image.new("RGB", (W * min(columns, len(tiles)), H * -(-len(tiles) // columns)), "white")
    for i, tile in enumerate(tiles):
        page.paste(tile, (i % columns * W + 2, i // columns * H + 2))
    return page


def to_image(image: Tensor) -> Image.Image:
    return Image.fromarray((image.detach().clamp(0, 1) * 255).byte().permute(1, 2, 0).cpu().numpy())


def teaching_sheet(
    real: Tensor, fake: Tensor, found: View, pseudo: PseudoLabels, classes: Sequence[str]
) -> Image.Image:
    """Left, the real view with the labels kept. Right, with CAP, the fake view with those turned down."""
    tiles = []
    for i in range(min(4, len(real))):
        boxes, labels = to_xyxy(pseudo.boxes[i][pseudo.mask[i]]).tolist(), pseudo.labels[i][pseudo.mask[i]].tolist()
        kept = [(box, classes[label], colour(label)) for box, label in zip(boxes, labels, strict=True)]
        tiles.append(annotate(to_image(real[i]), kept, "real view: kept", 640))
        if pseudo.passed is not None:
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
