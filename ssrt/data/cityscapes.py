"""Cityscapes and Foggy Cityscapes. They have no boxes, so we take the extent of each instance's visible pixels."""

from functools import partial
from pathlib import Path

import numpy as np
from scipy.ndimage import find_objects

from .images import Frame, opened
from .records import Box, Entry, Listing, Splits
from .tree import Tree

CLASSES = {24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle"}
FOG_LEVELS = ("0.02", "0.01", "0.005", "all")


def splits(tree: Tree, fog: str | None = None) -> Splits:
    """The clear images, or those at one level of fog."""
    folders = tree.named("leftImg8bit_foggy" if fog else "leftImg8bit")
    if len(folders) > 1 and not folders[1].is_relative_to(folders[0]):
        raise ValueError(f"{folders[0]} and {folders[1]} are both Cityscapes: name the folder that holds one")
    present = [split for split in ("train", "val", "test") if folders and folders[-1] / split in tree.folders]
    return {split: partial(read, tree, folders[-1] / split, fog) for split in present}


def read(tree: Tree, folder: Path, fog: str | None) -> Listing:
    masks = {
        mask.name.removesuffix("_gtFine_instanceIds.png"): mask
        for labels in tree.named("gtFine")
        for mask in tree.files("_gtfine_instanceids.png", under=labels / folder.name)
    }
    entries = []
    for image in tree.images(under=folder):
        if fog in (None, "all") or image.stem.endswith(f"_beta_{fog}"):
            mask = masks.get(stem := image.name.partition("_leftImg8bit")[0])
            entries.append(Entry(image, mask, partial(boxes, mask, stem)) if masks else Entry(image))
    orphans = sorted({*masks.values()} - {entry.label_file for entry in entries if entry.label_file})
    return Listing(entries, list(CLASSES.values()), left_out={"label files without an image": orphans})


def boxes(mask: Path | None, stem: str, frame: Frame) -> list[Box]:
    if mask is None:
        raise ValueError(f"gtFine has no {stem}_gtFine_instanceIds.png")
    with opened(mask) as image:
        ids = np.asarray(image)  # class * 1000 + instance, or the class alone for a group
    if ids.shape != (frame.height, frame.width):
        raise ValueError(f"this mask's shape is {ids.shape}, but its image is {frame.height}x{frame.width}")
    return [
        Box(CLASSES[label], extent[1].start, extent[0].start, extent[1].stop, extent[0].stop, ignore=id < 1000)
        for id, extent in enumerate(find_objects(ids), 1)
        if extent and (label := id // 1000 or id) in CLASSES
    ]
