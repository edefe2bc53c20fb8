"""--judge: did adaptation help? Without labels, score against a stronger model's detections instead.

The figures say only how far each checkpoint agrees with the judge, but they tend to fall in the true order.
"""

from dataclasses import replace

import numpy as np

from rtdetr import RTDETR
from rtdetr.weights import Weights

from ..data.records import Dataset
from .inference import detect_all, reported
from .metrics import Scores


def labelled_by(judge: RTDETR, data: Dataset) -> Dataset:
    """The images, with what the judge reports of them as their labels."""
    found = [reported(judge, rows, judge.threshold) for rows in detect_all(judge, data)]
    rows, image = np.concatenate(found), np.repeat(np.arange(len(data)), [len(x) for x in found])
    if not len(rows):
        raise ValueError(f"the judge finds nothing in {data.name} from a score of {judge.threshold}: lower --threshold")
    return replace(
        data,
        format="model-labelled",
        classes=judge.classes,
        class_ids=[*range(1, len(judge.classes) + 1)],
        boxes=rows[:, :4],
        labels=rows[:, 5].astype(int),
        ignore=np.zeros(len(rows), bool),
        crowd=np.zeros(len(rows), bool),
        image=image,
    )


def verdict(judge: Weights, files: dict[str, Weights], ranked: dict[str, Scores]) -> str:
    lines = [
        f"This is an estimate: it measures agreement with {judge.name}, not with the truth. "
        f"Best first: {', '.join(ranked)}"
    ]
    digest = judge.digest()
    for name, file in files.items():
        if file.digest() == digest:
            lines.append(f"warning: {name} is the judge itself, so its score means nothing")
        elif isinstance(file.data, dict) and digest in file.data.values():
            lines.append(f"warning: the judge was the --teacher of {name}, which shares its errors and is flattered")
    return "\n".join(lines)
