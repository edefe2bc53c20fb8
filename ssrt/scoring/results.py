"""COCO results files. Ids are a COCO data set's own; elsewhere, file stems and class numbers from 1."""

import json
import math
from pathlib import Path

import numpy as np

from ..data.records import Dataset, reading
from ..system.files import write_json
from .metrics import xywh


def image_numbers(data: Dataset) -> dict[str, int]:
    numbers = {str(id): i for i, id in enumerate(data.ids)}
    if len(numbers) < len(data):
        raise ValueError(f"two images of {data.name} have the same file stem, so a results file cannot tell them apart")
    return numbers


def write(file: Path, detections: list[np.ndarray], data: Dataset) -> None:
    """Classes that the data set does not have are left out."""
    rows = [
        {"image_id": data.ids[i], "category_id": data.class_ids[int(r[5])], "bbox": xywh(r[:4]), "score": r[4]}
        for i in image_numbers(data).values()
        for r in detections[i].tolist()
        if data.class_ids[int(r[5])] is not None
    ]
    write_json(file, rows, indent=None)


def read(file: Path, data: Dataset) -> list[np.ndarray]:
    """Each image's rows of x1, y1, x2, y2, score and label."""
    images = image_numbers(data)
    # Ultralytics writes a stem of digits as a number.
    numbers = {str(int(id)): i for id, i in images.items() if id.isdecimal()}
    if len(numbers) == sum(map(str.isdecimal, images)):
        images = numbers | images
    found: list[list[list[float]]] = [[] for _ in data.ids]
    labels = {str(id): label for label, id in enumerate(data.class_ids)}
    with reading(file):
        rows = json.loads(file.read_bytes())
        if not isinstance(rows, list):
            raise ValueError("a COCO results file is a list of {image_id, category_id, bbox, score}")
        for row in rows:
            image, category = str(row["image_id"]), str(row["category_id"])
            if image not in images or category not in labels:
                raise ValueError(f"{data.name} has no image {image}, or no category {category}")
            x, y, w, h, score = map(float, (*row["bbox"], row["score"]))
            if not math.isfinite(x + y + w + h + score):
                raise ValueError(f"a detection on image {image} is not finite")
            found[images[image]].append([x, y, x + w, y + h, score, labels[category]])
    return [np.array(rows).reshape(-1, 6) for rows in found]
