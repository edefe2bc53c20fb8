"""YOLO text labels: with Ultralytics' data.yaml, Darknet's obj.data, or only a list of classes."""

import os
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from .images import SUFFIXES, Frame
from .records import Box, Entry, Listing, Splits, key, reading
from .tree import SPLIT, Tree, head, lines, normal, shared, split_name

ROW = re.compile(rb"\W*\d[\d.]*([ \t]+[-+.\de]+){4}", re.IGNORECASE)


class Config(NamedTuple):
    """What a data.yaml or an obj.data declares."""

    file: Path
    base: Path  # where its paths start
    places: dict[str, list[str]]  # each split's folders, lists and images
    names: list[str]
    point_values: int = 0  # how many numbers of key points follow each box


def class_lists(tree: Tree) -> list[Path]:
    return [f for f in tree.files(".names", ".txt") if f.suffix == ".names" or f.name.lower() == "classes.txt"]


def holds_rows(file: Path) -> bool:
    return bool(ROW.match(head(file, 256)))


def lists_images(file: Path) -> bool:
    return any(line.strip().lower().endswith(SUFFIXES) for line in head(file).decode("latin-1").split("\n"))


def find_config(tree: Tree) -> Config | None:
    files = [tree.only] if tree.only and tree.only.suffix in (".yaml", ".yml", ".data") else []
    for suffixes, mark in (((".yaml", ".yml"), rb"(?m)^\W*(names|nc)\W*:"), ((".data",), rb"(?m)^\W*names\s*=")):
        files = files or [
            f for f in tree.files(*suffixes) if f.name == "data.yaml" or re.search(mark, head(f, 1 << 20))
        ]
    if len(files) > 1:
        raise ValueError(f"{files[0]} and {files[1]} both describe a YOLO data set: name one of them")
    return (read_darknet if files[0].suffix == ".data" else read_yaml)(files[0]) if files else None


def splits(tree: Tree) -> Splits:
    config = find_config(tree)
    if not config and not class_lists(tree):
        return {}
    found: Splits = {}
    if not (config and "train" in config.places):  # what is not declared goes by the folders' names
        by_folder = tree.by_split(tree.images())
        found = {split: partial(read, tree, config, images, guessed=True) for split, images in by_folder.items()}
    lists: dict[str, list[Path]] = {}
    for file in tree.files(".txt"):
        if (split := split_name(file.stem)) and lists_images(file):
            lists.setdefault(split, []).append(file)
    for split, files in lists.items():
        places = [str(f) for f in files if SPLIT.fullmatch(f.stem)] or [*map(str, files)]
        if not (config and {Path(p).name for ps in config.places.values() for p in ps} & {f.name for f in files}):
            found[split] = partial(read_places, tree, config, places)
    if not config:
        return found
    for split, places in config.places.items():
        # Roboflow lists every split, whether it exported it or not. A mistyped path may still have its folder.
        if split == "train" or any(candidates(place, config.file, config.base) for place in places):
            found[split] = partial(read_places, tree, config, places)
        elif images := tree.by_split(tree.images()).get(split):
            found[split] = partial(read, tree, config, images, guessed=True)
    return found


def read_darknet(file: Path) -> Config:
    settings = {name.strip(): value.strip() for name, _, value in (line.partition("=") for _, line in lines(file))}
    places = {split_name(name) or name: [value] for name, value in settings.items() if SPLIT.fullmatch(name)}
    places.pop("holdout", None)  # Darknet's `eval` names a metric
    with reading(file):
        names = lines(locate(settings["names"], file, file.parent))
    return Config(file, file.parent, places, [name for _, name in names])


def read_yaml(file: Path) -> Config:
    import yaml

    with reading(file):
        try:
            config = yaml.load(file.read_bytes(), yaml.BaseLoader)  # all text: a class may be called "no" or 007
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from error
        if not isinstance(config, dict):
            raise ValueError("it is not a mapping with the classes' names")
        names = config.get("names") or [f"class {i}" for i in range(min(int(config["nc"]), 10_000))]
        if isinstance(names, dict):
            names = {int(number): name for number, name in names.items()}
            names = [names[i] for i in range(len(names))]
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError("names must be a list or a mapping of class names")
        if int(config.get("nc") or len(names)) != len(names):
            raise ValueError(f"nc is {config['nc']}, but there are {len(names)} names")
        places = {
            split_name(name) or name: [*map(str, value)] if isinstance(value, list) else [str(value)]
            for name, value in config.items()
            if SPLIT.fullmatch(name) and value and value not in ("null", "~")
        }
        points, values = map(int, config.get("kpt_shape") or (0, 0))
        return Config(file, file.parent / normal(config.get("path") or "."), places, names, points * values)


def candidates(place: str, config: Path, base: Path) -> list[Path]:
    """Where it says; then beside data.yaml, with more and more leading folders cut off, but never the split's."""
    parts = [part for part in Path(normal(place)).parts if part not in ("/", "..")]
    last = max((i for i, part in enumerate(parts[:-1]) if SPLIT.fullmatch(part) and i >= len(parts) - 3), default=None)
    tails = [Path(*parts[i:]) for i in range(len(parts) if last is None else last + 1)]
    paths = base / normal(place), *(config.parent / tail for tail in tails)
    return [Path(os.path.normpath(path)) for path in paths if path.exists()]


def locate(place: str, config: Path, base: Path) -> Path:
    if not (found := candidates(place, config, base)):
        raise ValueError(f"{config}: {place} is neither there nor beside this file")
    return found[0]


def read_places(tree: Tree, config: Config | None, places: list[str]) -> Listing:
    images, watched = [], []
    for place in places:
        watched.append(path := locate(place, config.file, config.base) if config else Path(place))
        if path.is_dir():
            images += Tree(path).images()
        elif path.suffix.lower() in SUFFIXES:
            images.append(path)
        else:
            for _, line in lines(path):  # one that is missing is a fault only if this split is used
                found = candidates(line, path, path.parent)
                images.append(found[0] if found else tree.find_image(line, path, split_name(path.stem)))
    listing = read(tree, config, list(dict.fromkeys(images)))
    listing.files += watched
    return listing


@cache
def label_folders(folder: Path) -> list[Path]:
    """The images' own folder, then those with `labels` in place of an `images`."""
    parts = folder.parts
    swapped = (
        Path(*parts[:i], name, *parts[i + 1 :])
        for i in reversed(range(len(parts)))
        if parts[i].lower() in ("images", "jpegimages")
        for name in ("labels", "Labels", "Annotations", "annotations")
    )
    return [folder, *swapped]


def class_names(tree: Tree, config: Config | None) -> Callable[[Path], list[str]]:
    """For a folder of label files: the classes that its numbers stand for, from the nearest list."""
    lists = {file: [name for _, name in lines(file)] for file in class_lists(tree)}

    @cache
    def names(folder: Path) -> list[str]:
        if config:  # labelImg numbers by the list that it saves beside the labels, whatever data.yaml says
            number = {key(name): i for i, name in enumerate(config.names)}
            for file in (file for file in lists if file.parent == folder):
                if any(number.get(key(name), i) != i for i, name in enumerate(lists[file])):
                    raise ValueError(f"{file} and {config.file} number the classes differently")
            return config.names
        nearness = {f: (shared(f.parent.parts, folder.parts), folder.is_relative_to(f.parent)) for f in lists}
        first, *others = (file for file in lists if nearness[file] == max(nearness.values()))
        for other in others:
            if lists[other] != lists[first]:
                raise ValueError(f"{first} and {other} differ, and either could name the classes of {folder}")
        return lists[first]

    return names


def read(tree: Tree, config: Config | None, images: list[Path], guessed: bool = False) -> Listing:
    @cache
    def texts(folder: Path) -> dict[str, Path]:
        files = sorted(folder.iterdir()) if folder.is_dir() else []
        return {key(file.stem): file for file in files if file.suffix.lower() == ".txt" and file.name[0] != "."}

    def label_file(image: Path) -> Path | None:
        found = (texts(f).get(key(name)) for f in label_folders(image.parent) for name in (image.stem, image.name))
        return next(filter(None, found), None)

    def read_boxes(file: Path, frame: Frame) -> list[Box]:
        return boxes(file, names(file.parent), config.point_values if config else 0, frame)

    names, labels = class_names(tree, config), {image: label_file(image) for image in images}
    entries = [
        Entry(image, file, partial(read_boxes, file)) if file else Entry(image) for image, file in labels.items()
    ]
    folders = list(dict.fromkeys(folder for image in images for folder in label_folders(image.parent)))
    classes = config.names if config else [name for file in class_lists(tree) for _, name in lines(file)]
    listing = Listing(entries, classes, files=folders, guessed=guessed)

    # An image without a label file has no objects, unless its file has gone astray.
    own_splits = {None, *map(tree.split_of, images)}
    strays = {file for file in tree.files(".txt") if tree.split_of(file) in own_splits}
    strays |= {file for folder in folders for file in texts(folder).values()}
    strays -= {*labels.values(), *map(label_file, tree.images())}
    if orphans := sorted(filter(holds_rows, strays)):
        listing.left_out["label files without an image"] = orphans
        if bare := [image for image, file in labels.items() if not file]:
            listing.fault = (
                f"{orphans[0]} belongs to no image, and {bare[0]} has no label file, so its objects would be learnt as "
                "background: pair them, or remove the label files that have no image"
            )
    return listing


def boxes(file: Path, names: list[str], point_values: int, frame: Frame) -> list[Box]:
    found = []
    for number, line in lines(file):
        with reading(f"line {number}"):
            label, *values = map(float, line.split())
            if label not in range(len(names)):
                raise ValueError(f"unknown class id {label:g}: there are {len(names)} classes, from 0")
            if point_values and len(values) not in (4, 4 + point_values):
                raise ValueError(f"{1 + len(values)} columns are not a box and the key points of kpt_shape")
            values = values[:4] if point_values else values
            if len(values) < 4 or len(values) % 2:
                hint = "; is the sixth a confidence?" if len(values) == 5 else "; key points need a kpt_shape"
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
