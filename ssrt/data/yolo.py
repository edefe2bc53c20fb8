"""YOLO text labels, with a data.yaml or with a plain list of class names (obj.names, classes.txt)."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from .images import Frame
from .records import Box, Entry, Listing, Splits, reading
from .tree import Tree, lines, normal, split_name


def splits(tree: Tree) -> Splits:
    configs = [tree.only] if tree.only else tree.files(".yaml", ".yml")
    configs = [f for f in configs if f.name == "data.yaml" or re.search(rb"(?m)^\W*(names|nc)\W*:", f.read_bytes())]
    if len(configs) > 1:
        raise ValueError(f"{configs[0]} and {configs[1]} both describe a YOLO data set: name one of them")
    if configs:
        return from_yaml(tree, configs[0])
    if lists := [f for f in tree.files(".names", "classes.txt") if f.suffix == ".names" or f.name == "classes.txt"]:
        names = [name for _, name in lines(lists[0])]
        return {s: partial(read, tree, images, names, [lists[0]]) for s, images in tree.by_split(tree.images()).items()}
    return {}


def from_yaml(tree: Tree, file: Path) -> Splits:
    import yaml

    with reading(file):
        try:
            config = yaml.load(file.read_bytes(), yaml.BaseLoader)  # all text: a class may be called "no" or 007
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from error
        names = config.get("names") or [f"class {i}" for i in range(min(int(config["nc"]), 10_000))]
        if isinstance(names, dict):
            names = {int(number): name for number, name in names.items()}
            names = [names[i] for i in range(len(names))]
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError("names must be a list or a mapping of class names")
        if int(config.get("nc") or len(names)) != len(names):
            raise ValueError(f"nc is {config['nc']}, but there are {len(names)} names")
    places = {
        split_name(name): places
        for name, places in config.items()
        if name in ("train", "val", "valid", "validation", "test")
    }
    base = file.parent / normal(config.get("path") or ".")
    return {
        split: partial(read_places, tree, file, base, [found] if isinstance(found, str) else found, names)
        for split, found in places.items()
        if split and found and found not in ("null", "~")
    }


def locate(place: str, config: Path, base: Path) -> Path:
    """Beside data.yaml, with as few leading folders cut off as it takes; failing that, where it says."""
    parts = [part for part in Path(normal(place)).parts if part not in ("/", "..")]
    nearby = [config.parent.joinpath(*parts[i:]) for i in range(len(parts))] or [config.parent]
    for candidate in [*nearby[:2], base / normal(place), *nearby[2:]]:
        if candidate.exists():
            return candidate
    raise ValueError(f"{config}: {place} is neither there nor beside this file")


def read_places(tree: Tree, config: Path, base: Path, places: list[Any], names: list[str]) -> Listing:
    images, files = [], [config]
    for place in places:
        files.append(path := locate(str(place), config, base))
        if path.is_dir():
            images += Tree(path).images()
        else:
            images += [locate(line, path, path.parent) for _, line in lines(path)]
    return read(tree, list(dict.fromkeys(images)), names, files)


def label_file(image: Path) -> Path:
    """Under `labels` in place of the last `images` folder, or else beside the image."""
    parts, beside = list(image.with_suffix(".txt").parts), image.with_suffix(".txt")
    for i in reversed(range(len(parts) - 1)):
        if parts[i].lower() == "images":
            for name in ("labels", "Labels", "Annotations"):
                if (file := Path(*parts[:i], name, *parts[i + 1 :])).parent.is_dir() and not beside.exists():
                    return file
            break
    return beside


def read(tree: Tree, images: list[Path], names: list[str], files: list[Path]) -> Listing:
    labels = {image: label_file(image) for image in images}
    return Listing(
        [Entry(image, file, partial(boxes, file, names)) for image, file in labels.items()], names, files=files
    )


def boxes(file: Path, names: list[str], frame: Frame) -> list[Box]:
    found = []
    for number, line in lines(file) if file.exists() else []:  # no file means no objects
        with reading(f"line {number}"):
            label, *values = map(float, line.split())
            if label not in range(len(names)):
                raise ValueError(f"unknown class id {label:g}: there are {len(names)} classes, from 0")
            if len(values) < 4 or len(values) % 2:
                hint = "; is the sixth a confidence?" if len(values) == 5 else ""
                raise ValueError(f"{1 + len(values)} columns are neither `class cx cy w h` nor a polygon{hint}")
            if not all(-0.5 <= value <= 1.5 for value in values):
                raise ValueError("coordinates must be finite fractions of the image, in 0..1, not pixels")
            if len(values) == 4:
                cx, cy, w, h = values
                x1, y1, x2, y2 = cx - w / 2, cy - h / 2, cx + w / 2, cy + h / 2
            else:
                x1, y1, x2, y2 = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
            found.append(
                Box(names[int(label)], x1 * frame.width, y1 * frame.height, x2 * frame.width, y2 * frame.height)
            )
    return found
