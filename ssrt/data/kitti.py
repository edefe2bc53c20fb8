"""KITTI's object benchmark. It has no validation split, and its test labels are withheld."""

from functools import partial
from pathlib import Path

from .images import Frame
from .records import Box, Entry, Listing, Splits, reading
from .tree import Tree, lines


def splits(tree: Tree) -> Splits:
    # The two archives may have unzipped into a wrapper folder each.
    labels = {tree.split_of(folder / "_") or "train": folder for folder in tree.named("label_2")}
    images = {tree.split_of(folder / "_") or "train": folder for folder in tree.named("image_2")}
    return {split: partial(read, tree, folder, labels.get(split)) for split, folder in images.items()}


def read(tree: Tree, folder: Path, labels: Path | None) -> Listing:
    if labels is None:
        return Listing([*map(Entry, tree.images(under=folder))])
    files = {image: labels / f"{image.stem}.txt" for image in tree.images(under=folder)}
    orphans = sorted({*tree.files(".txt", under=labels)} - {*files.values()})
    entries = [Entry(image, file, partial(boxes, file)) for image, file in files.items()]
    return Listing(entries, left_out={"label files without an image": orphans})


def boxes(file: Path, frame: Frame) -> list[Box]:
    found = []
    for number, line in lines(file):
        with reading(f"line {number}"):
            name, *values = line.split()
            if len(values) not in (14, 15):
                raise ValueError(f"expected 15 fields with spaces between them, found {1 + len(values)}")
            x1, y1, x2, y2 = map(float, values[3:7])
            if name.lower() != "dontcare":  # background, as in the domain-adaptation papers
                found.append(Box(name.lower(), x1, y1, x2, y2))
    return found
