"""Reads a split's labels, checks and clips every box, and keeps the result until a file changes."""

import json
import math
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from ..system.files import atomic
from .cache import cache_folder, digest, stamp
from .catalog import Source
from .images import Frame, in_parallel, read_frame
from .records import Box, Dataset, Entry, Listing, key, reading

MAX_BOXES = 1000  # an image
ARRAYS = ("sizes", "boxes", "labels", "ignore", "image")


def read_entry(entry: Entry, labels: bool) -> tuple[Frame, list[Box], list[str]]:
    """The image's frame, its clean boxes, and a note for each box that needed cleaning."""
    frame, notes = read_frame(entry.image), []
    clean: dict[Box, None] = {}
    with reading(entry.label_file or entry.image):
        boxes = entry.boxes(frame) if labels else []
        if len(boxes) > MAX_BOXES:
            raise ValueError(f"{entry.image.name} has {len(boxes):,} boxes, over the limit of {MAX_BOXES:,}")
        for name, x1, y1, x2, y2, ignore in boxes:
            if not math.isfinite(x1 + y1 + x2 + y2):
                raise ValueError(f"a {name} box on {entry.image.name} is not finite")
            box = Box(name, max(x1, 0), max(y1, 0), min(x2, frame.width), min(y2, frame.height), ignore)
            if box.x2 <= box.x1 or box.y2 <= box.y1:
                notes.append("dropped: empty, or outside the image")
            elif box in clean:
                notes.append("dropped: a duplicate")
            else:
                clean[box] = None
                if max(box.x1 - x1, box.y1 - y1, x2 - box.x2, y2 - box.y2) > 0.01:
                    notes.append("clipped: reaches outside the image")
    return frame, list(clean), notes


def build(name: str, listing: Listing, labels: bool) -> Dataset:
    entries = listing.entries
    if not entries:
        raise ValueError(f"{name} has no images")
    results = list(in_parallel(partial(read_entry, labels=labels), entries, "indexing"))
    boxes = [box for _, found, _ in results for box in found]
    notes = defaultdict(list)
    for entry, (_, _, remarks) in zip(entries, results, strict=True):
        for remark in remarks:
            notes[remark].append(str(entry.image))

    spelling: dict[str, str] = {}  # "Car" and "car" are one class, shown as first met
    names = (
        [*listing.classes, *sorted({box.name for box in boxes}, key=lambda name: (key(name), name))] if labels else []
    )
    for class_name in names:
        spelling.setdefault(key(class_name), class_name)
    label = {class_name: list(spelling).index(key(class_name)) for class_name in names}
    return Dataset(
        name=name,
        paths=[str(entry.image) for entry in entries],
        ids=[entry.image.stem if entry.id is None else entry.id for entry in entries],
        sizes=np.array([frame[:2] for frame, _, _ in results]),
        classes=list(spelling.values()),
        class_ids=[listing.class_ids.get(class_name, i) for i, class_name in enumerate(spelling.values(), 1)],
        boxes=np.array([box[1:5] for box in boxes], float).reshape(-1, 4),
        labels=np.array([label[box.name] for box in boxes], int),
        ignore=np.array([box.ignore for box in boxes], bool),
        image=np.repeat(np.arange(len(entries)), [len(found) for _, found, _ in results]),
        notes=dict(notes),
    )


def load(source: Source, split: str | None, labels: bool = True) -> Dataset:
    """With `labels=False`, which is how a target is loaded, the result has no boxes and no classes.

    No `split` means val, or the only one there is.
    """
    split = split or (next(iter(source.splits)) if len(source.splits) == 1 else "val")
    if split not in source.splits:
        raise ValueError(f"{source.name} has no {split} split, only {', '.join(source.splits)}")
    name = f"{source.name} ({split})"
    readers = sorted(map(str, Path(__file__).parent.glob("*.py")))  # a new release may read a file differently
    file = cache_folder() / f"index-{digest((str(source.tree.root), source.variant, split, labels))}.npz"
    folders = list(map(str, source.tree.folders))  # their times change when a file comes or goes
    with FileLock(file.with_suffix(".lock")):
        if file.exists():
            with np.load(file) as saved:
                rest = json.loads(saved["rest"].tobytes())
                if rest.pop("stamp") == stamp(readers + folders + rest.pop("watched") + rest["paths"]):
                    return Dataset(name=name, **rest, **{array: saved[array] for array in ARRAYS})

        listing = source.splits[split]()
        files = {*listing.files, *(entry.label_file for entry in listing.entries if entry.label_file)}
        files |= {entry.image.parent for entry in listing.entries}
        watched = sorted(map(str, files))
        now = stamp(readers + folders + watched + [str(entry.image) for entry in listing.entries])
        data = build(name, listing, labels)
        rest = {k: v for k, v in vars(data).items() if k not in (*ARRAYS, "name")} | {"watched": watched, "stamp": now}
        with atomic(file) as stream:
            arrays = {array: getattr(data, array) for array in ARRAYS}
            np.savez(stream, rest=np.frombuffer(json.dumps(rest).encode(), np.uint8), **arrays)
        return data
