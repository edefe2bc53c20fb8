"""Pascal VOC XML, which Sim10K uses too. Images are paired by stem, since `filename` and `size` often lie."""

from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from .images import SUFFIXES, Frame
from .records import Box, Entry, Listing, Splits
from .tree import Tree, lines, normal, split_name


def is_voc(file: Path) -> bool:
    with file.open("rb") as stream:
        start = stream.read(1 << 12)
    return file.parent.name == "Annotations" or b"<annotation" in start or not start


def splits(tree: Tree, lists: bool = True) -> Splits:
    files = tree.files(".xml")
    if not any(map(is_voc, files[:100])):
        return {}
    # Whole-set lists only: car_train.txt and the like are per class. `trainval` stands in for a missing `train`.
    found = {
        split_name(name) or "train": folder / f"{name}.txt"
        for name in ("trainval", "train", "valid", "val", "test")
        for folder in tree.named("Main") + tree.named("ImageSets")
        if lists and f"{name}.txt" in tree.folders[folder]
    }
    if "train" in found:
        return {split: partial(read_list, tree, files, file) for split, file in found.items()}
    return {split: partial(read, tree, members) for split, members in tree.by_split(files).items()}


def read(tree: Tree, files: list[Path]) -> Listing:
    return Listing([Entry(tree.find_image(f.stem, f, tree.split_of(f)), f, partial(boxes, f)) for f in files])


def read_list(tree: Tree, files: list[Path], listed: Path) -> Listing:
    by_stem = {normal(file.stem): file for file in files}
    if len(by_stem) < len(files):
        raise ValueError(f"{tree.root} holds XML files of the same name: name the folder of one data set")
    entries = []
    for _, line in lines(listed):
        name = normal(line if normal(line) in tree.by_stem else line.removesuffix(" 1").removesuffix(" -1").strip())
        if name not in tree.by_stem and not name.lower().endswith(SUFFIXES):
            name = name.split()[0]  # a second column
        image = tree.find_image(name, listed)
        file = by_stem.get(normal(image.stem))
        entries.append(Entry(image, file, partial(boxes, file)) if file else Entry(image, listed))
    return Listing(entries, files=[listed])


def text(node: ElementTree.Element, path: str) -> str:
    """Direct children only: a <part> has a box of its own."""
    if not (found := node.findtext(path, "").strip()):
        raise ValueError(f"an <object> has no <{path}>")
    return found


def boxes(file: Path, frame: Frame) -> list[Box]:
    root = ElementTree.parse(file).getroot()
    if root.tag != "annotation":
        raise ValueError(f"the root element is <{root.tag}>, not <annotation>")
    sides = (float(root.findtext(f"size/{side}") or 0) for side in ("width", "height"))
    turned, found = frame.orientation >= 5 and frame.turns(*sides), []
    for node in root.findall("object"):
        x1, y1, x2, y2 = (float(text(node, f"bndbox/{side}")) for side in ("xmin", "ymin", "xmax", "ymax"))
        difficult = node.findtext("difficult", "").strip().lower() in ("1", "1.0", "true")
        corners = (x1 - 1, y1 - 1, x2, y2)  # from 1-based and inclusive
        found.append(Box(text(node, "name"), *(frame.upright(*corners) if turned else corners), difficult))
    return found
