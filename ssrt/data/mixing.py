"""--src A --src B: several labelled sets as one."""

from dataclasses import replace
from typing import Any

import numpy as np

from .records import BOX_FIELDS, Dataset


def draws(parts: list[Dataset]) -> list[int]:
    """How often an epoch draws each image of each set.

    A set's share goes with the square root of its size. Beside 2,000 images, 20 make a tenth of the
    batches: enough to matter, and not so many that the detector just learns them by heart.
    """
    return [round((max(map(len, parts)) / len(data)) ** 0.5) for data in parts]


def unsure_of_absent_classes(data: Dataset) -> Dataset:
    """Nobody looked for a class that a set does not have, so for that class each image is one ignore region."""
    absent = np.flatnonzero([id is None for id in data.class_ids])
    image, labels = np.repeat(np.arange(len(data)), len(absent)), np.tile(absent, len(data))
    whole = np.hstack([0 * data.sizes, data.sizes])[image]
    regions = {"boxes": whole, "labels": labels, "ignore": labels >= 0, "crowd": labels >= 0, "image": image}
    arrays: dict[str, Any] = {name: np.concatenate([getattr(data, name), regions[name]]) for name in BOX_FIELDS}
    data = replace(data, **arrays)
    return data.with_boxes(np.argsort(data.image, kind="stable"))


def mix(parts: list[Dataset]) -> Dataset:
    """The sets, whose classes have been selected alike, one after another."""
    if len(parts) == 1:
        return parts[0]
    starts = np.cumsum([0, *map(len, parts)])
    parts = [unsure_of_absent_classes(data) for data in parts]
    parts = [replace(data, image=data.image + start) for data, start in zip(parts, starts, strict=False)]
    names = ["sizes", *BOX_FIELDS, *["windows"] * (parts[0].windows is not None)]
    arrays: dict[str, Any] = {name: np.concatenate([getattr(data, name) for data in parts]) for name in names}
    return replace(
        parts[0],
        name=" and ".join(data.name for data in parts),
        paths=[path for data in parts for path in data.paths],
        ids=[id for data in parts for id in data.ids],
        **arrays,
    )
