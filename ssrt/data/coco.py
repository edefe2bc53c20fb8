"""COCO JSON. A split that has images but no annotation file is unlabelled."""

import json
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from .images import Frame
from .records import Box, Entry, Listing, Splits, reading
from .tree import Tree, split_name


def is_coco(file: Path) -> bool:
    if re.match(r"captions_|person_keypoints_|stuff_|panoptic_", file.name):  # COCO's other tasks
        return False
    with file.open("rb") as stream:
        start = stream.read(1 << 16)
    if not start or re.search(r"instances|annotations", file.name):  # if it is broken, the user must hear of it
        return True
    return bool(re.search(rb'"(images|annotations|categories)"\s*:\s*\[', start))


def splits(tree: Tree) -> Splits:
    files = defaultdict(list)
    for file in [tree.only] if tree.only else filter(is_coco, tree.files(".json")):
        if file.suffix.lower() == ".json":
            files[split_name(file.stem) or tree.split_of(file) or "train"].append(file)
    if not files:
        return {}
    in_folders = [] if tree.only else [image for image in tree.images() if tree.split_of(image)]
    found: Splits = {
        split: partial(Listing, [*map(Entry, paths)]) for split, paths in tree.by_split(in_folders).items()
    }
    return found | {split: partial(read, tree, files[split], split) for split in files}


def read(tree: Tree, files: list[Path], split: str) -> Listing:
    if len(files) > 1:
        raise ValueError(f"{files[0]} and {files[1]} both label {split}: name one of them, or its folder")
    with reading(file := files[0]):
        data = json.loads(file.read_bytes())
        categories = data.get("categories") or []
        names = {str(c["id"]): "" if c["name"] is None else str(c["name"]).strip() for c in categories}
        if "" in names.values():
            raise ValueError("a category has no name")
        annotations: dict[str, list[Any]] = {str(image["id"]): [] for image in data["images"]}
        if len(annotations) < len(data["images"]) or len(names) < len(categories):
            raise ValueError("two images, or two categories, have the same id")
        for annotation in data.get("annotations") or []:
            if str(annotation["image_id"]) not in annotations:
                raise ValueError(f"an annotation has the unknown image id {annotation['image_id']}")
            annotations[str(annotation["image_id"])].append(annotation)

        # Roboflow lists the project as a parent category that nothing uses.
        used = {str(a["category_id"]) for group in annotations.values() for a in group}
        classes = {
            names[str(c["id"])]: c["id"]
            for c in categories
            if str(c["id"]) in used or not any(o is not c and o.get("supercategory") == c["name"] for o in categories)
        }
        images = [
            (str(i["file_name"]), partial(boxes, i, annotations[str(i["id"])], names), i["id"]) for i in data["images"]
        ]
    entries = [Entry(tree.find_image(name, file, split), file, read_boxes, id) for name, read_boxes, id in images]
    return Listing(entries, list(classes), classes)


def boxes(image: dict[str, Any], annotations: list[Any], names: dict[str, str], frame: Frame) -> list[Box]:
    W, H = frame.width, frame.height
    declared = (float(image.get("width") or W), float(image.get("height") or H))
    if declared != (W, H) and not frame.turns(*declared):
        raise ValueError(f"{image['file_name']} is {W}x{H}, but was labelled at {declared[0]:g}x{declared[1]:g}")
    found = []
    for annotation in annotations:
        if str(annotation["category_id"]) not in names:
            raise ValueError(f"unknown class id {annotation['category_id']} on {image['file_name']}")
        x, y, w, h = map(float, annotation["bbox"])
        corners = frame.upright(x, y, x + w, y + h) if frame.turns(*declared) else (x, y, x + w, y + h)
        found.append(Box(names[str(annotation["category_id"])], *corners, bool(int(annotation.get("iscrowd") or 0))))
    return found
