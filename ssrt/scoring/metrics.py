"""Average precision, by pycocotools. Detections are, for each image, rows of xyxy in its pixels, score and label."""

import io
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ..data.records import Dataset

ANY_SIZE = (0, 1e10)
SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}  # COCO's, by area in original pixels


class Scores(NamedTuple):
    """In percent. A class without true boxes has no AP, and is left out of the means."""

    map50: float
    map: float
    ap50: dict[str, float]
    precision: dict[str, np.ndarray]  # at IoU 0.5, at recalls 0, 0.01, ..., 1

    def as_json(self) -> dict[str, Any]:
        return {"map50": self.map50, "map": self.map, "ap50": self.ap50}


def xywh(xyxy: Any) -> list[float]:
    x1, y1, x2, y2 = map(float, xyxy)
    return [x1, y1, x2 - x1, y2 - y1]


def as_coco(data: Dataset, boxes: Iterable[tuple[int, list[float], float, dict[str, Any]]]) -> COCO:
    """From (image, xywh, label, other fields). Annotation ids start at 1: pycocotools takes 0 for "unmatched"."""
    coco = COCO()
    coco.dataset = {
        "images": [{"id": i} for i in range(len(data))],
        "categories": [{"id": i} for i in range(len(data.classes))],
        "annotations": [
            {"id": n, "image_id": int(i), "category_id": int(label), "bbox": box, "area": box[2] * box[3], **more}
            for n, (i, box, label, more) in enumerate(boxes, 1)
        ],
    }
    coco.createIndex()
    return coco


def evaluate(
    detections: list[np.ndarray], data: Dataset, only_iou_50: bool, areas: Iterable[Sequence[float]] = (ANY_SIZE,)
) -> COCOeval:
    # A crowd excuses any detection inside it. A box whose area is out of range excuses one match, as VOC's difficult.
    crowd = ({"iscrowd": int(c)} | ({"area": -1} if i else {}) for i, c in zip(data.ignore, data.crowd, strict=True))
    # COCO counts an image's best 100 detections of a class, which is too few where there are more objects than that.
    fullest = np.bincount((data.image * len(data.classes) + data.labels)[~data.ignore], minlength=1).max()
    with redirect_stdout(io.StringIO()):
        truth = as_coco(data, zip(data.image, map(xywh, data.boxes), data.labels, crowd, strict=True))
        found = ((i, xywh(r[:4]), r[5], {"score": r[4]}) for i, rows in enumerate(detections) for r in rows.tolist())
        result = COCOeval(truth, as_coco(data, found), "bbox")
        result.params.areaRng, result.params.maxDets = [*map(list, areas)], [100 if fullest <= 100 else 3 * fullest]
        if only_iou_50:
            result.params.iouThrs = np.array([0.5])
        result.evaluate()
        result.accumulate()
    return result


def score(detections: list[np.ndarray], data: Dataset) -> Scores:
    present = data.counts > 0
    precision = evaluate(detections, data, only_iou_50=False).eval["precision"]
    precision = 100 * precision[:, :, present, 0, 0]  # (IoU thresholds, recalls, classes)
    curves = dict(zip((name for name, p in zip(data.classes, present, strict=True) if p), precision[0].T, strict=True))
    ap50 = {name: float(curve.mean()) for name, curve in curves.items()}
    return Scores(float(precision[0].mean()), float(precision.mean()), ap50, curves)


def by_size(detections: list[np.ndarray], data: Dataset) -> dict[str, float]:
    """mAP@0.5 for each size that some true box has."""
    precision = evaluate(detections, data, True, SIZES.values()).eval["precision"]  # -1 where a class has none
    parts = {name: precision[:, :, :, i] for i, name in enumerate(SIZES)}
    return {name: float(100 * part[part >= 0].mean()) for name, part in parts.items() if (part >= 0).any()}


def aligned(cells: list[list[str]]) -> str:
    cells = [[cell if cell.isprintable() else repr(cell)[1:-1] for cell in row] for row in cells]  # control codes
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([r[0].ljust(widths[0]), *map(str.rjust, r[1:], widths[1:], strict=True)]) for r in cells)


def table(rows: dict[str, Scores]) -> str:
    """The papers' table: AP@0.5 of each class, then the means."""
    classes = list(dict.fromkeys(name for scores in rows.values() for name in scores.ap50))
    cells = [["", *classes, "mAP@0.5", "mAP@0.5:0.95"]]
    for name, scores in rows.items():
        values = [*(scores.ap50.get(c) for c in classes), scores.map50, scores.map]
        cells.append([name, *("-" if value is None else f"{value:.1f}" for value in values)])
    return aligned(cells)
