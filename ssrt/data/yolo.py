"""YOLO text labels, with a data.yaml or with a plain list of class names (obj.names, classes.txt)."""

import re
from functools import partial
from pathlib import Path

from .images import Frame
from .records import Box, Entry, Listing, Splits, reading
from .tree import SPLIT, Tree, lines, normal, split_name

SPLITS = ("train", "val", "valid", "validation", "test")


def splits(tree: Tree) -> Splits:
    configs = [tree.only] if tree.only else tree.files(".yaml", ".yml")
    configs = [f for f in configs if f.name == "data.yaml" or re.search(rb"(?m)^\W*(names|nc)\W*:", f.read_bytes())]
    if len(configs) > 1:
        raise ValueError(f"{configs[0]} and {configs[1]} both describe a YOLO data set: name one of them")
    if configs:
        return from_yaml(configs[0])
    if lists := [f for f in tree.files(".names", "classes.txt") if f.suffix == ".names" or f.name == "classes.txt"]:
        names = [name for _, name in lines(lists[0])]
        return {s: partial(read, images, names, [lists[0]]) for s, images in tree.by_split(tree.images()).items()}
    return {}


def from_yaml(file: Path) -> Splits:
    import yaml

    with reading(file):
        try:
            config = yaml.load(file.read_bytes(), yaml.BaseLoader)  # all text: a class may be called "no" or 007
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from error
        if not isinstance(config, dict) or not any(map(config.get, SPLITS)):
            raise ValueError("it has no train, val or test entry to say where the images are")
        names = config.get("names") or [f"class {i}" for i in range(min(int(config["nc"]), 10_000))]
        if isinstance(names, dict):
            names = {int(number): name for number, name in names.items()}
            names = [names[i] for i in range(len(names))]
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError("names must be a list or a mapping of class names")
        if int(config.get("nc") or len(names)) != len(names):
            raise ValueError(f"nc is {config['nc']}, but there are {len(names)} names")
        base, found = file.parent / normal(config.get("path") or "."), {}
    for name in SPLITS:
        if (places := config.get(name)) and places not in ("null", "~"):
            places = [str(place) for place in places] if isinstance(places, list) else [str(places)]
            # Roboflow lists every split, whether it exported it or not.
            if name == "train" or any(candidates(place, file, base) for place in places):
                found[split_name(name) or name] = partial(read_places, file, base, places, names)
    return dict(found)


def candidates(place: str, config: Path, base: Path) -> list[Path]:
    """Where it says; then beside data.yaml, with more and more leading folders cut off, but never the split's."""
    parts = [part for part in Path(normal(place)).parts if part not in ("/", "..")]
    tails = [Path(*parts[i:]) for i in range(len(parts))]
    tails = [tail for tail in tails if len(tail.parts) > 1 or not any(map(SPLIT.fullmatch, parts[-2:-1]))]
    return [path for path in (base / normal(place), *(config.parent / tail for tail in tails)) if path.exists()]


def locate(place: str, config: Path, base: Path) -> Path:
    if not (found := candidates(place, config, base)):
        raise ValueError(f"{config}: {place} is neither there nor beside this file")
    return found[0]


def read_places(config: Path, base: Path, places: list[str], names: list[str]) -> Listing:
    images, files = [], [config]
    for place in places:
        files.append(path := locate(place, config, base))
        if path.is_dir():
            images += Tree(path).images()
        else:
            images += [locate(line, path, path.parent) for _, line in lines(path)]
    return read(list(dict.fromkeys(images)), names, files)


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


def read(images: list[Path], names: list[str], files: list[Path]) -> Listing:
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
