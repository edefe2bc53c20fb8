"""From a checkpoint and images to detections: rows of x1, y1, x2, y2, score and label, best first."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from rtdetr import RTDETR
from rtdetr.boxes import repeats, to_cxcywh
from rtdetr.weights import Weights

from ..data import tiles
from ..data.cache import Pixels
from ..data.images import to_pixels
from ..data.records import Dataset, relabelling
from ..system.device import has_bfloat16

FAINTEST = 0.01  # a tile's detections below this score are dropped, since a frame may have thousands of tiles


def load_model(checkpoint: str | Path | Weights, device: torch.device, tile: int | None = None) -> RTDETR:
    """A checkpoint's teacher, ready for inference. `tile` replaces its own."""
    tiles.check_tile(tile or 0)
    model = RTDETR.from_weights(checkpoint) if isinstance(checkpoint, Weights) else RTDETR.from_pretrained(checkpoint)
    model.tile = model.tile if tile is None else tile
    return model.fuse().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


@torch.no_grad()
def detect(model: RTDETR, pixels: Iterable[np.ndarray], fast: bool = False) -> Iterator[np.ndarray]:
    """(H, W, 3) uint8 inputs -> for each, (Q, 6) with boxes in 0..1. `fast` uses bfloat16 where the hardware has it."""
    device, pixels = model.backbone.mean.device, iter(pixels)
    while batch := list(islice(pixels, 16 if device.type == "cuda" else 4)):
        images = torch.from_numpy(np.stack(batch)).to(device).permute(0, 3, 1, 2) / 255
        with torch.autocast(device.type, torch.bfloat16, enabled=fast and has_bfloat16(device)):
            boxes, scores, labels = model.detect(images)
        yield from torch.cat([boxes, scores[..., None], labels[..., None]], -1).cpu().double().numpy()


def distinct(rows: np.ndarray) -> np.ndarray:
    """One detection for each object."""
    return rows[~repeats(to_cxcywh(torch.from_numpy(rows[:, :4]).float())).numpy()]


def reported(model: RTDETR, rows: np.ndarray, threshold: float) -> np.ndarray:
    """What a user is shown of an image's detections. mAP counts all of them, as is usual for a DETR."""
    rows = rows[rows[:, 4] >= threshold]
    return rows if model.tile else distinct(rows)  # `assemble` has seen to each tile


def inputs(model: RTDETR, image: Image.Image) -> list[np.ndarray]:
    """The image, or its tiles, at the model's size."""
    windows = tiles.windows(image.size, model.tile).reshape(-1, 4).tolist()
    return [to_pixels(image, model.size, window) for window in windows]


def assemble(found: Iterator[np.ndarray], size: Iterable[int], tile: int) -> np.ndarray:
    """An image's detections, in its own pixels. It takes one of `detect`'s results for each of the image's inputs."""
    width, height = size
    if not tile:
        return next(found) * [width, height, width, height, 1, 1]

    def seen(window: np.ndarray) -> tiles.Seen:
        rows = next(found)
        rows = distinct(rows[rows[:, 4] >= FAINTEST])
        rows[:, :4] = tiles.clip(rows[:, :4] * tile + window[[0, 1, 0, 1]], np.array([0, 0, width, height]))
        return tiles.Seen(window, rows[tiles.area(rows[:, :4]) > 0])

    return tiles.stitch([[*map(seen, line)] for line in tiles.windows(size, tile)])


def cached_inputs(model: RTDETR, data: Dataset) -> Pixels:
    cut = tiles.cut(data, model.tile)
    return Pixels(cut.paths, model.size, cut.windows)


def detect_all(model: RTDETR, data: Dataset, fast: bool = True, pixels: Pixels | None = None) -> list[np.ndarray]:
    """Each image's detections, in its own pixels."""
    cached = pixels or cached_inputs(model, data)
    found = detect(model, (cached[i] for i in range(len(cached))), fast)
    return [
        assemble(found, size, model.tile) for size in tqdm(data.sizes, "detecting", delay=2, leave=False, disable=None)
    ]


def regroup(found: list[np.ndarray], classes: list[str], groups: dict[str, list[str]]) -> list[np.ndarray]:
    """Detections whose labels number `classes` -> those of a class in `groups`, with labels that number these."""
    new_label = relabelling(classes, groups)
    relabelled = (np.column_stack([rows[:, :5], new_label[rows[:, 5].astype(int)]]) for rows in found)
    return [rows[rows[:, 5] >= 0] for rows in relabelled]
