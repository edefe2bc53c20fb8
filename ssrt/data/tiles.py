"""--tile: a large frame is cut into overlapping squares, so that small objects keep their pixels.

Training takes each tile for an image. Inference detects in each, and joins what neighbours both saw.
Boxes are xyxy in pixels. Detections are rows of a box, a score and a label.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torchvision.ops import box_iou

from .records import Dataset

OVERLAP = 0.25  # of a tile's side, at least


def check_tile(tile: int) -> None:
    if tile and not 32 <= tile <= 8192:
        raise ValueError(f"--tile is a side of 32 to 8192 pixels, or 0 for whole images, not {tile}")


def windows(size: Iterable[int], tile: int) -> np.ndarray:
    """(lines, columns, 4). A frame smaller than a tile is padded, not enlarged. With no `tile`, it is one window."""
    width, height = size
    if not tile:
        return np.array([[[0, 0, width, height]]])
    spare = max(0, width - tile), max(0, height - tile)
    x, y = np.meshgrid(*(np.linspace(0, n, 1 + math.ceil(n / (tile * (1 - OVERLAP)))).astype(int) for n in spare))
    return np.stack([x, y, x + tile, y + tile], -1)


def clip(boxes: np.ndarray, window: np.ndarray) -> np.ndarray:
    return boxes.clip(window[..., [0, 1, 0, 1]], window[..., [2, 3, 2, 3]])


def area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1)


def seen_through(window: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What a window shows of each box, from the window's corner; and whether that is too little to be a label.

    That is under 30% of the box, as in augmentation, unless the box is so large that it fills a tenth of the window.
    """
    part = clip(boxes, window)
    return part - window[..., [0, 1, 0, 1]], area(part) < np.minimum(0.3 * area(boxes), 0.1 * area(window))


def cut(data: Dataset, tile: int) -> Dataset:
    """Each tile as an image. A sliver of an object is ignored: it is neither a label nor background."""
    if not tile:
        return data
    grids = [windows(size, tile).reshape(-1, 4) for size in data.sizes]
    tiles = data.subset(np.repeat(np.arange(len(data)), [len(grid) for grid in grids]))
    places = np.concatenate(grids)
    boxes, sliver = seen_through(places[tiles.image], tiles.boxes)
    tiles = replace(tiles, boxes=boxes, ignore=tiles.ignore | sliver, sizes=np.full_like(tiles.sizes, tile))
    return replace(tiles, windows=places).with_boxes(area(boxes) > 0)


class Seen(NamedTuple):
    window: np.ndarray  # (4,)
    rows: np.ndarray  # (n, 6), in the frame's pixels


def join(a: Seen, b: Seen) -> Seen:
    """Two neighbours as one, `a` being left of `b` or above it.

    Two detections are one object if they coincide within the strip that both windows show.
    """
    strip = np.concatenate([b.window[:2], a.window[2:]])
    near = [np.flatnonzero(area(clip(x.rows[:, :4], strip)) > 0) for x in (a, b)]
    ours, theirs = a.rows[near[0]], b.rows[near[1]]
    iou = box_iou(*(torch.from_numpy(clip(x[:, :4], strip)) for x in (ours, theirs))).numpy()
    fit = iou * (iou >= 0.5) * np.outer(ours[:, 4], theirs[:, 4]) * (1 + (ours[:, 5, None] == theirs[:, 5]))
    i, j = linear_sum_assignment(fit, maximize=True)
    i, j = i[fit[i, j] > 0], j[fit[i, j] > 0]

    # The surer of the two stands for both. If the object reaches out of the strip, one of them saw only a part.
    joined = np.where(ours[i, 4:5] >= theirs[j, 4:5], ours[i], theirs[j])
    hull = np.hstack([np.minimum(ours[i, :2], theirs[j, :2]), np.maximum(ours[i, 2:4], theirs[j, 2:4])])
    reaches_out = (clip(hull, strip) != hull).any(1)
    joined[reaches_out, :4] = hull[reaches_out]
    rest = np.delete(a.rows, near[0][i], 0), np.delete(b.rows, near[1][j], 0)
    return Seen(np.concatenate([a.window[:2], b.window[2:]]), np.concatenate([joined, *rest]))


def stitch(grid: list[list[Seen]]) -> np.ndarray:
    """The frame's detections, best first: tiles are joined into lines, and lines into the frame."""
    rows = reduce(join, (reduce(join, line) for line in grid)).rows
    return rows[np.argsort(-rows[:, 4], kind="stable")]
