"""Detections on a data set, and their COCO scores."""

import io
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tqdm import trange

from rtdetr import RTDETR

from ..data.cache import Pixels
from ..data.records import Dataset
from ..system.device import has_bfloat16


class Scores(NamedTuple):
    """In percent. A class without true boxes has no AP, and is left out of the means."""

    map50: float
    map: float
    ap50: dict[str, float]
    precision: dict[str, np.ndarray]  # at IoU 0.5, at recalls 0, 0.01, ..., 1
    errors: np.ndarray  # (images,): misses plus false alarms, at IoU 0.5 and score 0.5

    def as_json(self) -> dict[str, Any]:
        return {"map50": self.map50, "map": self.map, "ap50": self.ap50}


@torch.no_grad()
def detect(model: RTDETR, pixels: Iterable[np.ndarray], fast: bool = False) -> Iterator[np.ndarray]:
    """(H, W, 3) uint8 images -> for each, (Q, 6) rows of x1, y1, x2, y2 in 0..1, score and label.

    `fast` uses bfloat16 where the hardware has it.
    """
    device, pixels = model.backbone.mean.device, iter(pixels)
    while batch := list(islice(pixels, 16 if device.type == "cuda" else 4)):
        images = torch.from_numpy(np.stack(batch)).to(device).permute(0, 3, 1, 2) / 255
        with torch.autocast(device.type, torch.bfloat16, enabled=fast and has_bfloat16(device)):
            boxes, scores, labels = model.detect(images)
        yield from torch.cat([boxes, scores[..., None], labels[..., None]], -1).cpu().double().numpy()


def detect_all(model: RTDETR, pixels: Pixels, data: Dataset, fast: bool = True) -> list[np.ndarray]:
    """`detect` on a whole data set, with boxes in each image's original pixels."""
    images = (pixels[i] for i in trange(len(data), desc="detecting", delay=2, leave=False, disable=None))
    return [rows * [W, H, W, H, 1, 1] for rows, (W, H) in zip(detect(model, images, fast), data.sizes, strict=True)]


def xywh(xyxy: Any) -> list[float]:
    x1, y1, x2, y2 = map(float, xyxy)
    return [x1, y1, x2 - x1, y2 - y1]


def as_coco(data: Dataset, boxes: Iterable[tuple[int, Any, float, dict[str, Any]]]) -> COCO:
    """From (image, xyxy, label, other fields). Annotation ids start at 1: pycocotools takes 0 for "unmatched"."""
    coco = COCO()
    coco.dataset = {
        "images": [{"id": i} for i in range(len(data))],
        "categories": [{"id": i} for i in range(len(data.classes))],
        "annotations": [
            {"id": n, "image_id": int(i), "category_id": int(label), "bbox": xywh(box), "area": 1, **more}
            for n, (i, box, label, more) in enumerate(boxes, 1)
        ],
    }
    coco.createIndex()
    return coco


def score(detections: list[np.ndarray], data: Dataset) -> Scores:
    """`detections`: for each image, rows of x1, y1, x2, y2 in original pixels, score and label."""
    # A crowd excuses any detection inside it. A box whose area is out of range excuses one match, as VOC's difficult.
    crowd = ({"iscrowd": int(c), "area": -1 if i else 1} for i, c in zip(data.ignore, data.crowd, strict=True))
    # COCO counts an image's best 100 detections of a class, which is too few where there are more objects than that.
    fullest = np.bincount((data.image * len(data.classes) + data.labels)[~data.ignore], minlength=1).max()
    cap = 100 if fullest <= 100 else max(100, *map(len, detections))
    with redirect_stdout(io.StringIO()):
        truth = as_coco(data, zip(data.image, data.boxes, data.labels, crowd, strict=True))
        found = as_coco(
            data, ((i, r[:4], r[5], {"score": r[4]}) for i, rows in enumerate(detections) for r in rows.tolist())
        )
        result = COCOeval(truth, found, "bbox")
        # We report no AP by size, and skipping it saves three quarters of the time.
        result.params.areaRng, result.params.areaRngLbl, result.params.maxDets = [[0, 1e10]], ["all"], [cap]
        result.evaluate()
        result.accumulate()

    errors = np.zeros(len(data), int)
    for e in filter(None, result.evalImgs):  # one for each image and class
        sure = (np.array(e["dtScores"]) >= 0.5) & ~e["dtIgnore"][0].astype(bool)
        hits = (sure & (e["dtMatches"][0] > 0)).sum()
        errors[e["image_id"]] += (sure.sum() - hits) + ((e["gtIgnore"] == 0).sum() - hits)

    present = data.counts > 0
    precision = 100 * result.eval["precision"][:, :, present, 0, 0]  # (IoU thresholds, recalls, classes)
    curves = dict(zip((name for name, p in zip(data.classes, present, strict=True) if p), precision[0].T, strict=True))
    ap50 = {name: float(curve.mean()) for name, curve in curves.items()}
    return Scores(float(precision[0].mean()), float(precision.mean()), ap50, curves, errors)


def table(rows: dict[str, Scores]) -> str:
    """The papers' table: AP@0.5 of each class, then the means."""
    classes = list(dict.fromkeys(name for scores in rows.values() for name in scores.ap50))
    cells = [["", *(repr(name)[1:-1] for name in classes), "mAP@0.5", "mAP@0.5:0.95"]]  # repr escapes control codes
    for name, scores in rows.items():
        values = [*(scores.ap50.get(c) for c in classes), scores.map50, scores.map]
        cells.append([name, *("-" if value is None else f"{value:.1f}" for value in values)])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([r[0].ljust(widths[0]), *map(str.rjust, r[1:], widths[1:])]) for r in cells)
