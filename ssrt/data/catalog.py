"""From what a user types, a benchmark's name or a path, to the reader for it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from . import bdd, cityscapes, coco, kitti, voc, yolo
from .images import VIDEOS, refuse_videos
from .records import Listing, Splits
from .tree import Tree, model_labelled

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
READERS: dict[str, Callable[[Tree], Splits]] = {"COCO": coco.splits, "VOC": voc.splits, "YOLO": yolo.splits}


class Source(NamedTuple):
    """A data set that has been found, but not yet read."""

    name: str
    tree: Tree
    format: str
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
        return tree, voc.splits(tree, benchmark=True)
    return tree, kitti.splits(tree) if name == "kitti" else bdd.splits(tree, daytime=True)


def absolute(name: str | Path) -> Path:
    """A file keeps its own name and place even if it is a link, as everything in a Hugging Face snapshot is."""
    path = Path(name)
    return path.parent.resolve() / path.name if path.is_file() else path.resolve()


def find_file(file: Path) -> tuple[Tree, str, Splits]:
    """Naming one label file chooses its format."""
    folders = [folder for folder in file.parents[:3] if folder.name.lower() in ("annotations", "labels")]
    tree = Tree(folders[0].parent if folders else file.parent, only=file)
    format = {".json": "COCO", ".xml": "VOC"}.get(file.suffix.lower(), "YOLO")
    return tree, format, READERS[format](tree)


def find_path(path: Path, fog: str) -> tuple[Tree, str, Splits]:
    if path.is_file():
        refuse_videos([path])
        return find_file(path)
    tree = Tree(path)
    layouts: list[tuple[str, Callable[[Tree], Splits]]]
    layouts = [("Cityscapes", cityscapes.splits), ("Foggy Cityscapes", partial(cityscapes.splits, fog=fog))]
    for name, reader in [*layouts, ("KITTI", kitti.splits), ("BDD100K", bdd.splits)]:
        if splits := reader(tree):
            return tree, f"{name} layout; labels in any other are not read", splits

    found = {format: splits for format, reader in READERS.items() if (splits := reader(tree))}
    if len(found) > 1 and "COCO" in found and model_labelled(coco.label_files(tree)[0]):
        del found["COCO"]
    if len(found) > 1 and not any(map(yolo.holds_rows, tree.files(".txt"))):  # a list of classes alone
        found.pop("YOLO", None)
    if len(found) > 1:
        raise ValueError(
            f"{path} holds both {' and '.join(found)} labels: choose by naming a file in place of the folder "
            "(a COCO .json, any VOC .xml, or YOLO's data.yaml or list of classes)"
        )
    plain: Splits = {split: partial(Listing.plain, images) for split, images in tree.by_split(tree.images()).items()}
    return tree, *next(iter(found.items()), ("images", plain))


def find(name: str, data_root: str = "data", fog: str = "0.02") -> Source:
    if name in BENCHMARKS:
        tree, splits = find_benchmark(name, Path(data_root).resolve(), fog)
        format = f"{name} layout"
        if not splits:
            raise FileNotFoundError(f"{name} is not under {data_root}/ (--data-root). {download_hint(name, data_root)}")
    elif not Path(name).exists():
        raise FileNotFoundError(f"{name} is neither a path nor one of {', '.join(BENCHMARKS)}")
    else:
        tree, format, splits = find_path(absolute(name), fog)
        if not splits:
            refuse_videos(tree.files(*VIDEOS))
            raise ValueError(f"{name} holds no images, and is not a COCO file or a data.yaml")
    return Source(name, tree, format, splits, f"{name if name in BENCHMARKS else tree.only} {fog}")


def download_hint(name: str, data_root: str) -> str:
    if name not in BENCHMARKS:
        return "Labels are read from COCO JSON, Pascal VOC XML, or YOLO text with a data.yaml or a classes.txt."
    return f"Download {BENCHMARKS[name][1]}, and unzip both into {Path(data_root, name)}/"
