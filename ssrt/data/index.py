"""Reads a split's labels, checks and clips every box, and keeps the result until a file changes."""

import json
import math
import os
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from ..system.files import atomic, cache_folder, digest, stamp
from .account import settle
from .catalog import Source
from .images import Frame, in_parallel, read_frame
from .records import BOX_FIELDS, Box, Dataset, Entry, Listing, key, reading

MAX_BOXES = 1000  # an image
ARRAYS = ("sizes", *BOX_FIELDS)
LABEL_SUFFIXES = (".json", ".xml", ".txt", ".yaml", ".yml", ".data", ".names")


def read_entry(entry: Entry, labels: bool) -> tuple[Frame, list[Box], list[str]]:
    """The image's frame, its clean boxes, and a note for each box that needed cleaning."""
    frame, notes = read_frame(entry.image), []
    clean: dict[Box, None] = {}
    with reading(entry.label_file or entry.image):
        boxes = entry.boxes(frame) if labels else []
        if len(boxes) > MAX_BOXES:
            raise ValueError(f"{entry.image.name} has {len(boxes):,} boxes, over the limit of {MAX_BOXES:,}")
        for raw in boxes:
            if not math.isfinite(sum(raw[1:5])):
                raise ValueError(f"a {raw.name} box on {entry.image.name} is not finite")
            (x1, x2), (y1, y2) = sorted((raw.x1, raw.x2)), sorted((raw.y1, raw.y2))  # it may be drawn backwards
            box = raw._replace(x1=max(x1, 0), y1=max(y1, 0), x2=min(x2, frame.width), y2=min(y2, frame.height))
            if box.x2 <= box.x1 or box.y2 <= box.y1:
                notes.append("boxes dropped: empty, or outside the image")
            elif box in clean:
                notes.append("boxes dropped: duplicates")
            else:
                clean[box] = None
                if max(box.x1 - x1, box.y1 - y1, x2 - box.x2, y2 - box.y2) > 0.01:
                    notes.append("boxes clipped: they reach outside the image")
    return frame, list(clean), notes


def check_pairing(source: Source, listing: Listing, labels: bool) -> None:
    seen: dict[Path, Entry] = {}
    for entry in listing.entries:
        if not entry.image.is_file():
            missing = os.path.relpath(entry.image, source.tree.root)
            raise ValueError(f"{entry.label_file or source.name}: its image {missing} is not under {source.tree.root}")
        if labels and (first := seen.setdefault(entry.image, entry)) is not entry:
            raise ValueError(
                f"{entry.image} is labelled twice, by {first.label_file} and by {entry.label_file}: "
                "is an image of the same name missing?"
            )
    if labels and listing.fault:
        raise ValueError(listing.fault)


def build(source: Source, name: str, listing: Listing, labels: bool) -> Dataset:
    check_pairing(source, listing, labels)
    entries = listing.entries
    results = list(in_parallel(partial(read_entry, labels=labels), entries, "indexing"))
    if any(not frame.ours for frame, _, _ in results):  # a folder of nothing else was named on purpose
        ours = {entry.image for entry, (frame, _, _) in zip(entries, results, strict=True) if frame.ours}
        listing.left_out["pictures that this program drew"] = sorted(ours)
        entries, results = [e for e in entries if e.image not in ours], [r for r in results if not r[0].ours]
    boxes = [box for _, found, _ in results for box in found]
    if boxes and max(max(box.x2, box.y2) for box in boxes) <= 1.5 and min(results[0][0][:2]) > 16:
        raise ValueError(
            f"{entries[0].label_file}: boxes must be in pixels, and these look like fractions of the image"
        )
    notes = defaultdict(
        list, {f"left out: {why}": [*map(str, files)] for why, files in listing.left_out.items() if files}
    )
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
        format=source.format,
        paths=[str(entry.image) for entry in entries],
        ids=[entry.image.stem if entry.id is None else entry.id for entry in entries],
        sizes=np.array([frame[:2] for frame, _, _ in results]),
        classes=list(spelling.values()),
        class_ids=[listing.class_ids.get(class_name, i) for i, class_name in enumerate(spelling.values(), 1)],
        boxes=np.array([box[1:5] for box in boxes], float).reshape(-1, 4),
        labels=np.array([label[box.name] for box in boxes], int),
        ignore=np.array([box.ignore for box in boxes], bool),
        crowd=np.array([box.ignore and box.crowd for box in boxes], bool),
        image=np.repeat(np.arange(len(entries)), [len(found) for _, found, _ in results]),
        notes=dict(notes),
    )


def default_split(source: Source, preferred: str) -> str:
    """`preferred`, unless another split is the only one with images, or the only one with labels."""
    if preferred == "val" and preferred in source.splits:
        return preferred
    filled = {split: entries for split in source.splits if (entries := settle(source, split, labels=True).entries)}
    labelled = [split for split, entries in filled.items() if any(entry.label_file for entry in entries)]
    if preferred in filled or (len(filled) != 1 and len(labelled) != 1):
        return preferred
    return (labelled or [*filled])[0]


def load(source: Source, split: str | None, labels: bool = True) -> Dataset:
    """With `labels=False`, which is how a target is loaded, the result has no boxes and no classes.

    No `split` means val, or the only one there is.
    """
    split, tree = split or default_split(source, "val"), source.tree
    if split not in source.splits:
        raise ValueError(f"{source.name} has no {split} split, only {', '.join(source.splits)}")
    name = f"{source.name} ({split})"
    file = cache_folder() / f"index-{digest((str(tree.root), source.variant, split, labels))}.npz"
    # A new release may read a file differently. A folder's time changes when a file comes or goes.
    around = [*map(str, [*sorted(Path(__file__).parent.glob("*.py")), *tree.folders, *tree.files(*LABEL_SUFFIXES)])]
    with FileLock(file.with_suffix(".lock")):
        if file.exists():
            with np.load(file) as saved:
                rest = json.loads(saved["rest"].tobytes())
                if rest.pop("stamp") == stamp(around + rest.pop("watched")):
                    file.touch()  # it is in use
                    return Dataset(name=name, **rest, **{array: saved[array] for array in ARRAYS})

        listing = settle(source, split, labels)
        if not listing.entries:
            others = ", ".join(other for other in source.splits if other != split)
            raise ValueError(f"{source.name} has no {split} images" + f", only {others}" * bool(others))
        files = {*listing.files, *(entry.label_file for entry in listing.entries if entry.label_file)}
        files |= {place for entry in listing.entries for place in (entry.image, entry.image.parent)}
        watched = sorted({*map(str, files)} - {*around})
        now = stamp(around + watched)
        data = build(source, name, listing, labels)
        rest = {k: v for k, v in vars(data).items() if k not in (*ARRAYS, "name")} | {"watched": watched, "stamp": now}
        with atomic(file) as stream:
            arrays = {array: getattr(data, array) for array in ARRAYS}
            np.savez(stream, rest=np.frombuffer(json.dumps(rest).encode(), np.uint8), **arrays)
        return data
