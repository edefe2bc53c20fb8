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
from .threshold import Outcomes

Colour = tuple[int, ...] | str
Mark = tuple[Any, str, Colour]  # xyxy in 0..1, caption, colour
REJECTED = {1: ("unpaired", "red"), 2: ("low q", "orange"), 3: ("duplicate", "violet")}  # by stages passed


def colour(label: float) -> Colour:
    return tuple(int(255 * c) for c in hsv_to_rgb((0.33 + label * 0.618) % 1, 0.7, 1))  # golden steps lie far apart


def annotate(image: Image.Image, marks: Iterable[Mark], title: str = "", width: int | None = None) -> Image.Image:
    """A copy with the marks on it, fitted to `width` if given. A box that its caption would hide gets none."""
    image = ImageOps.contain(image, (width, width)) if width else image
    font_size = max(11, image.width // 80)

    def fits(box: Any, caption: str) -> bool:
        wide, high = (box[2] - box[0]) * image.width, (box[3] - box[1]) * image.height
        return wide >= 0.5 * font_size * len(caption) and min(wide, high) >= 5 * font_size

    marks = [(box, caption * bool(fits(box, caption)), colour) for box, caption, colour in marks]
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
        font_size=font_size,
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


def detection_marks(rows: np.ndarray, classes: Sequence[str], size: Sequence[int]) -> list[Mark]:
    """From detections in the pixels of an image of this (width, height)."""
    return [(r[:4] / [*size, *size], f"{classes[int(r[5])]} {r[4]:.2f}", colour(r[5])) for r in rows[::-1]]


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


def fake_sheet(real: Tensor, fake: Tensor) -> Image.Image:
    """Left, source images. Right, their fake views, which should look like the target and keep every object."""
    titled = (zip(views, ("source", "its fake view"), strict=True) for views in zip(real[:4], fake, strict=False))
    return sheet([annotate(to_image(view), [], title, 640) for pair in titled for view, title in pair], 2)


def truth_marks(data: Dataset, i: int) -> list[Mark]:
    rows = data.rows(i)
    found = zip(data.boxes[rows] / np.tile(data.sizes[i], 2), data.labels[rows], data.ignore[rows], strict=True)
    return [(box, "", "grey") if ignore else (box, data.classes[label], colour(label)) for box, label, ignore in found]


def contact_sheet(data: Dataset, count: int = 12) -> Image.Image:
    """Images from all through the set, with their labels; ignore regions are grey."""
    chosen = data.spread(count)
    return sheet(
        [annotate(read_image(data.paths[i]), truth_marks(data, i), Path(data.paths[i]).name, 512) for i in chosen], 3
    )


def worst_sheet(data: Dataset, seen: Outcomes, count: int = 6) -> Image.Image:
    """Left, the truth, with misses in red. Right, what was detected, with false alarms in red."""
    missed, false = ~data.ignore & ~np.isin(np.arange(len(data.boxes)), seen.found), seen.found < 0
    misses, alarms = (np.bincount(x, minlength=len(data)) for x in (data.image[missed], seen.image[false]))

    def marked(marks: list[Mark], wrong: np.ndarray) -> list[Mark]:
        """Errors last, so that nothing is drawn over them."""
        pairs = sorted(zip(marks, wrong.tolist(), strict=True), key=lambda pair: pair[1])
        return [(box, text, "red" if bad else c if c == "grey" else "lime") for (box, text, c), bad in pairs]

    tiles = []
    for i in np.argsort(-misses - alarms, kind="stable")[:count].tolist():
        image, ours = read_image(data.paths[i]), seen.image == i
        truth = marked(truth_marks(data, i), missed[data.rows(i)])
        found = marked(detection_marks(seen.rows[ours], data.classes, data.sizes[i]), false[ours][::-1])
        tiles.append(annotate(image, truth, f"{Path(data.paths[i]).name}: {misses[i]} missed", 640))
        tiles.append(annotate(image, found, f"detected: {alarms[i]} false alarms", 640))
    return sheet(tiles, 2)
