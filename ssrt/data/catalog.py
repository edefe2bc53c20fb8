"""From what a user types, a benchmark's name or a path, to the reader for it."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from . import bdd, cityscapes, coco, kitti, voc, yolo
from .records import Entry, Listing, Splits
from .tree import Tree

EIGHT = list(cityscapes.CLASSES.values())
CITYSCAPES = "gtFine_trainvaltest.zip from https://www.cityscapes-dataset.com/downloads/"
BENCHMARKS = {  # usual classes, and what to download
    "cityscapes": (EIGHT, f"leftImg8bit_trainvaltest.zip and {CITYSCAPES}"),
    "foggy": (EIGHT, f"leftImg8bit_trainvaltest_foggy.zip and {CITYSCAPES}"),
    "kitti": (
        ["car"],
        "data_object_image_2.zip and data_object_label_2.zip from https://www.cvlibs.net/datasets/kitti/",
    ),
    "sim10k": (["car"], "repro_10k_images.tgz and repro_10k_annotations.tgz from the authors of Driving in the Matrix"),
    "bdd100k": (
        [c for c in EIGHT if c != "train"],
        "bdd100k_images_100k.zip and bdd100k_labels.zip from BDD100K's site",
    ),
}


class Source(NamedTuple):
    """A data set that has been found, but not yet read."""

    name: str
    tree: Tree
    splits: Splits
    variant: str  # what else decides its contents


def usual_classes(*names: str) -> str:
    """The classes that these benchmarks are compared on, as --classes has them. None if the first is a path."""
    if names[0] not in BENCHMARKS:
        return ""
    return ",".join(c for c in EIGHT if all(c in BENCHMARKS[name][0] for name in names if name in BENCHMARKS))


def find_benchmark(name: str, root: Path, fog: str) -> tuple[Tree, Splits]:
    """In a folder of its own name, or anywhere under the root. Foggy needs Cityscapes' labels, wherever they are."""
    tree = Tree(root / name if (root / name).is_dir() and name not in ("cityscapes", "foggy") else root)
    if name in ("cityscapes", "foggy"):
        return tree, cityscapes.splits(tree, fog if name == "foggy" else None)
    if name == "sim10k":  # all 10,000 images train
        if tree.root == root:
            tree.folders = {folder: files for folder, files in tree.folders.items() if "VOC2012" in folder.parts}
        return tree, voc.splits(tree, lists=False)
    return tree, kitti.splits(tree) if name == "kitti" else bdd.splits(tree, daytime=True)


def find_path(path: Path, fog: str) -> tuple[Tree, Splits]:
    if path.is_file():  # a data.yaml or a COCO file
        tree = Tree(path.parents[1] if path.parent.name.lower() == "annotations" else path.parent, only=path)
        return tree, coco.splits(tree) or yolo.splits(tree)
    tree = Tree(path)
    foggy = partial(cityscapes.splits, fog=fog)
    for reader in (cityscapes.splits, foggy, kitti.splits, bdd.splits, coco.splits, voc.splits, yolo.splits):
        if splits := reader(tree):
            return tree, splits
    images = tree.by_split(tree.images())  # a plain folder
    if images and "train" not in images:
        images = {"train": tree.images()}
    return tree, {split: partial(Listing, [*map(Entry, paths)]) for split, paths in images.items()}


def find(name: str, data_root: str = "data", fog: str = "0.02") -> Source:
    if name in BENCHMARKS:
        tree, splits = find_benchmark(name, Path(data_root).resolve(), fog)
        if not splits:
            raise FileNotFoundError(f"{name} is not under {data_root}/ (--data-root). {download_hint(name, data_root)}")
    elif not Path(name).exists():
        raise FileNotFoundError(f"{name} is neither a path nor one of {', '.join(BENCHMARKS)}")
    else:
        tree, splits = find_path(Path(name).resolve(), fog)
        if not splits:
            raise ValueError(f"{name} holds no images, and is not a COCO file or a data.yaml")
    return Source(name, tree, splits, f"{name if name in BENCHMARKS else tree.only} {fog}")


def download_hint(name: str, data_root: str) -> str:
    if name not in BENCHMARKS:
        return "Labels are read from COCO JSON, Pascal VOC XML, or YOLO text with a data.yaml."
    return f"Download {BENCHMARKS[name][1]}, and unzip both into {Path(data_root, name)}/"
