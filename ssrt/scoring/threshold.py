"""Which threshold? Precision, recall and false alarms at each one, counted at IoU 0.5."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rtdetr import RTDETR

from ..data.cache import Pixels
from ..data.records import Dataset
from .inference import assemble, detect, distinct
from .metrics import aligned, evaluate

CANDIDATES = np.arange(1, 100) / 100


class Outcomes(NamedTuple):
    """Of every detection, bar those that an ignore region excuses."""

    rows: np.ndarray  # (n, 6)
    image: np.ndarray  # (n,)
    found: np.ndarray  # (n,): the number of its true box in the data set, or -1 for a false alarm

    def above(self, threshold: float) -> Outcomes:
        return Outcomes(*(x[self.rows[:, 4] >= threshold] for x in self))


def outcomes(detections: list[np.ndarray], data: Dataset) -> Outcomes:
    rows, image = np.concatenate(detections), np.repeat(np.arange(len(data)), [len(x) for x in detections])
    found, counted = np.full(len(rows), -1), np.ones(len(rows), bool)
    for e in filter(None, evaluate(detections, data, only_iou_50=True).evalImgs):  # one for each image and class
        ours = np.array(e["dtIds"], int) - 1
        found[ours], counted[ours] = e["dtMatches"][0] - 1, ~e["dtIgnore"][0].astype(bool)
    return Outcomes(rows[counted], image[counted], found[counted])


def rates(seen: Outcomes, data: Dataset, thresholds: Sequence[float] | np.ndarray) -> np.ndarray:
    """(3, thresholds, K): precision, recall and F1, in percent."""
    K, kept = len(data.classes), map(seen.above, thresholds)
    counts = [[np.bincount(x.rows[:, 5].astype(int), weights, K) for weights in (None, x.found >= 0)] for x in kept]
    said, hits = np.array(counts).transpose(1, 0, 2)
    return 100 * np.stack([hits / said.clip(1), hits / data.counts.clip(1), 2 * hits / (said + data.counts).clip(1)])


def best(f1: np.ndarray) -> int:
    """Of equally good candidates the middle one, which lies furthest from both kinds of error."""
    ties = np.flatnonzero(f1 == f1.max())
    return int(ties[len(ties) // 2])


def choose(model: RTDETR, data: Dataset, pixels: Pixels, images: np.ndarray) -> float:
    """The threshold with the best mean F1 over the classes, on these images of `data`."""
    found, sample = detect(model, (pixels[i] for i in images), fast=True), data.subset(images)
    seen = outcomes([distinct(assemble(found, size, tile=0)) for size in sample.sizes], sample)
    return float(CANDIDATES[best(rates(seen, sample, CANDIDATES)[2].sum(1))])


def report(seen: Outcomes, data: Dataset, threshold: float) -> dict[str, Any]:
    """How each class does at `threshold`, and at its own best one."""
    (precision, recall, f1), every = rates(seen, data, [threshold])[:, 0], rates(seen, data, CANDIDATES)[2]
    empty, kept = np.bincount(data.image, minlength=len(data)) == 0, seen.above(threshold)
    classes = {
        data.classes[c]: {
            "precision": precision[c],
            "recall": recall[c],
            "f1": f1[c],
            "best_threshold": CANDIDATES[best(every[:, c])],
            "best_f1": every[:, c].max(),
        }
        for c in np.flatnonzero(data.counts)
    }
    return {
        "threshold": threshold,
        "best_threshold": CANDIDATES[best(every.sum(1))],
        "classes": classes,
        "empty_images": int(empty.sum()),
        "false_alarms_on_empty_images": int(empty[kept.image].sum()),
    }


def table(report: dict[str, Any]) -> str:
    cells = [[f"at {report['threshold']:.2f}", "precision", "recall", "F1", "best threshold", "its F1"]]
    for name, values in report["classes"].items():
        cells.append([name, *(f"{value:.{1 + (key == 'best_threshold')}f}" for key, value in values.items())])
    lines = [aligned(cells), f"the best threshold for all classes together is {report['best_threshold']:.2f}"]
    if report["empty_images"]:
        lines.append(
            f"{report['false_alarms_on_empty_images']:,} false alarms on the {report['empty_images']:,} empty images"
        )
    return "\n".join(lines)
