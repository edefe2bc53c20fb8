"""COCO JSON. A split that has images but no annotation file is unlabelled."""

import json
import os
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from .images import Frame
from .records import Box, Entry, Listing, Splits, reading, turned
from .tree import Tree, head, model_labelled, split_name


def is_coco(file: Path) -> bool:
    if re.match(r"captions_|person_keypoints_|stuff_|panoptic_", file.name):  # COCO's other tasks
        return False
    start = head(file, 1 << 16)
    if re.match(rb'\s*\[\s*(\]|\{[^{}]*"image_id")', start):  # a results file
        return False
    if not start or re.search(r"instances|annotations", file.name):  # if it is broken, the user must hear of it
        return True
    return bool(re.search(rb'"(images|annotations|categories)"\s*:\s*\[', start))


def label_files(tree: Tree) -> list[Path]:
    """What ssrt.predict wrote gives way to any other."""
    files = [tree.only] if tree.only else list(filter(is_coco, tree.files(".json")))
    return [file for file in files if not model_labelled(file)] or files


def splits(tree: Tree) -> Splits:
    files: dict[str | None, list[Path]] = defaultdict(list)
    for file in label_files(tree):
        files[split_name(file.stem) or tree.split_of(file)].append(file)
    if not files:
        return {}
    by_folder = tree.by_split(tree.images())

    def undeclared(split: str) -> Listing:
        """One file for all splits, which the images' folders then tell apart."""
        listing = replace(read(tree, files[None], split), guessed=True)
        ours = tree.by_split([entry.image for entry in listing.entries])
        lost = [entry.image for entry in listing.entries if entry.image.parent not in tree.folders]
        members = {*ours.get(split, []), *(image for image in lost if not image.exists())}
        listing.entries = [entry for entry in listing.entries if entry.image in members]
        return listing if listing.entries else Listing.plain(by_folder.get(split, []))

    def declared(split: str) -> Listing:
        listing = read(tree, files[split], split)
        # An image in another split's folder, which that split's file names too, only shares a lost one's name.
        if split in tree.image_splits:
            for other in {tree.split_of(entry.image) for entry in listing.entries} & files.keys() - {split, None}:
                theirs = {e.image for e in read(tree, files[other], other).entries if tree.split_of(e.image) == other}
                if not theirs >= {entry.image for entry in listing.entries}:
                    lost = (e._replace(image=tree.root / split / e.image.name) for e in listing.entries)
                    listing.entries = [
                        b if a.image in theirs else a for a, b in zip(listing.entries, lost, strict=True)
                    ]
        return listing

    found: Splits = {} if tree.only else {split: partial(Listing.plain, images) for split, images in by_folder.items()}
    if None in files:
        if "train" in files:
            raise ValueError(f"{files[None][0]} and {files['train'][0]} both label train: name one of them")
        found |= {split: partial(undeclared, split) for split in {"train": [], **by_folder}}
    return found | {split: partial(declared, split) for split in files if split}


def read(tree: Tree, files: list[Path], split: str | None) -> Listing:
    if len(files) > 1:
        raise ValueError(f"{files[0]} and {files[1]} both label {split}: name one of them, or its folder")
    with reading(file := files[0]):
        data = json.loads(file.read_bytes())
        for name, value in data.items() if "annotations" not in data else ():
            if isinstance(value, list) and value and isinstance(value[0], dict) and "bbox" in value[0]:
                raise ValueError(f"'annotations' is missing: its boxes are under {name!r}")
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
        folder = data["info"].get("images") if model_labelled(file) else None  # where ssrt.predict found them

    def find(name: str) -> Path:
        if folder and (image := Path(os.path.normpath(file.parent / folder / name))).is_file():
            return image
        return tree.find_image(name, file, split)

    entries = [Entry(find(name), file, read_boxes, id) for name, read_boxes, id in images]
    return Listing(entries, list(classes), classes)


def boxes(image: dict[str, Any], annotations: list[Any], names: dict[str, str], frame: Frame) -> list[Box]:
    upright = frame.placing(float(image.get("width") or frame.width), float(image.get("height") or frame.height))
    found = []
    for annotation in annotations:
        if str(annotation["category_id"]) not in names:
            raise ValueError(f"unknown class id {annotation['category_id']} on {image['file_name']}")
        if len(annotation["bbox"]) != 4:
            raise ValueError(f"a bbox on {image['file_name']} is not [x, y, width, height]")
        x, y, w, h = map(float, annotation["bbox"])
        degrees = attributes.get("rotation") if isinstance(attributes := annotation.get("attributes"), dict) else 0
        corners = upright(*turned(x, y, x + w, y + h, float(degrees or 0)))  # CVAT's
        ignore = any(int(annotation.get(flag) or 0) for flag in ("iscrowd", "ignore"))
        found.append(Box(names[str(annotation["category_id"])], *corners, ignore))
    return found
