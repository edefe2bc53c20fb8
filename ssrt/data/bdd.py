"""BDD100K, in its three label layouts: 2020's and 2018's combined files, and a file for each image."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from .images import in_parallel
from .records import Box, Entry, Listing, Splits, reading
from .tree import Tree

RENAMED = {"pedestrian": "person", "motor": "motorcycle", "bike": "bicycle"}  # to Cityscapes' names
IGNORED = {"other person": "person", "other vehicle": "car", "trailer": "truck"}


def splits(tree: Tree, daytime: bool = False) -> Splits:
    folders = [f for f in tree.folders if f.parent.name == "100k" and f.name in ("train", "val", "test")]
    return {f.name: partial(read, tree, f.name, daytime) for f in folders}


def shrink(node: dict[str, Any]) -> Any:
    """Runs on each JSON object as it is parsed, so that a 1.4 GB file never stands whole as dicts."""
    if "category" in node:
        if not (box := node.get("box2d")):  # a lane or a drivable area
            return None
        name, crowd = node["category"], (node.get("attributes") or {}).get("crowd")
        x1, y1, x2, y2 = (float(box[side]) for side in ("x1", "y1", "x2", "y2"))
        return Box(IGNORED.get(name) or RENAMED.get(name, name), x1, y1, x2 + 1, y2 + 1, bool(crowd) or name in IGNORED)
    return node


def read_frames(file: Path) -> list[tuple[str, str | None, list[Box], Path]]:
    """Each frame's stem, time of day, boxes and label file."""
    with reading(file):
        data = json.loads(file.read_bytes(), object_hook=shrink)
        frames = data if isinstance(data, list) else [data | {"labels": data["frames"][0].get("objects")}]
        return [
            (
                Path(f["name"]).stem,
                (f.get("attributes") or {}).get("timeofday"),
                [*filter(None, f.get("labels") or [])],
                file,
            )
            for f in frames
        ]


def read(tree: Tree, split: str, daytime: bool) -> Listing:
    folders = [folder for folder in tree.named(split) if folder.parent.name == "100k"]
    images = {image.stem: image for folder in folders for image in tree.images(under=folder)}
    combined = [  # 2018's first, which the domain-adaptation papers use
        folder / name
        for name in (f"bdd100k_labels_images_{split}.json", f"det_{split}.json")
        for folder, names in tree.folders.items()
        if name in names
    ]
    files = combined[:1] or [file for folder in folders for file in tree.files(".json", under=folder)]
    if not files:
        if daytime:
            raise ValueError(f"BDD100K's {split} labels are not under {tree.root}, and only they tell day from night")
        return Listing([*map(Entry, images.values())])
    entries = []
    for frames in in_parallel(read_frames, files, "reading labels"):
        for stem, time, boxes, file in frames:
            if time == "daytime" or not daytime:
                if stem not in images:
                    raise ValueError(f"{file}: its image {stem}.jpg is not in 100k/{split}")
                entries.append(Entry(images[stem], file, partial(lambda found, frame: found, boxes)))
    rest = sorted({*images.values()} - {entry.image for entry in entries})
    return Listing(entries, left_out={"images without labels" + ", or not taken by day" * daytime: rest})
