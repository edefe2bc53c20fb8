"""Pascal VOC XML, which Sim10K uses too. Images are paired by path and stem, since `filename` often lies."""

import re
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from .images import SUFFIXES, Frame
from .records import Box, Entry, Listing, Splits, turned
from .tree import SPLIT, Tree, head, lines, normal, split_name


def is_voc(file: Path) -> bool:
    start = head(file)
    return file.parent.name == "Annotations" or bool(re.search(rb"<annotation[\s>]", start)) or not start


def splits(tree: Tree, benchmark: bool = False) -> Splits:
    """A `benchmark` trains on everything, and is read whatever its files give as their size."""
    files = [f for f in tree.files(".xml") if normal(f.stem) in tree.by_stem or is_voc(f)]
    if not any(map(is_voc, files[:100])):
        return {}
    read_boxes = partial(boxes, check_size=not benchmark)

    def entries(split: str | None = None) -> list[Entry]:
        chosen = tree.by_split(files)[split] if split else files
        names = (str(file.relative_to(tree.root).with_suffix("")) for file in chosen)
        return [Entry(tree.find_image(n, f), f, partial(read_boxes, f)) for n, f in zip(names, chosen, strict=True)]

    def read_lists(lists: list[Path]) -> Listing:
        everything = entries()
        by_image = {entry.image: entry for entry in everything}
        if len(by_image) < len(everything):
            raise ValueError(f"{tree.root} holds several XML files for one image: name the folder of one data set")
        listed = {image: file for file in lists for image in listed_images(tree, file)}
        bare = [Entry(image, file) for image, file in listed.items() if image not in by_image]
        listing = Listing([by_image[image] for image in listed if image in by_image], files=lists)
        listing.entries += [entry for entry in bare if not entry.image.exists()]  # to be reported
        listing.unlabelled = [entry.image for entry in bare]
        if orphans := [entry.label_file for entry in everything if entry.label_file and not entry.image.exists()]:
            listing.left_out["label files without an image"] = orphans
        return listing

    found: Splits = {s: lambda s=s: Listing(entries(s), guessed=True) for s in tree.by_split(files)}  # type: ignore[misc]
    unlabelled = {s: images for s, images in tree.by_split(tree.images()).items() if s in tree.image_splits}
    found = {split: partial(Listing.plain, images) for split, images in unlabelled.items()} | found
    return found | {split: partial(read_lists, lists) for split, lists in split_lists(tree).items() if not benchmark}


def split_lists(tree: Tree) -> dict[str, list[Path]]:
    """Whole-set lists: in each folder, the most plainly named for each split. car_train.txt and the like are not."""
    found: dict[str, list[Path]] = {}
    for folder in tree.named("Main") + tree.named("ImageSets"):
        best = {}
        files = [folder / name for name in tree.folders[folder] if name.lower().endswith(".txt")]
        for file in sorted(files, key=lambda f: (bool(SPLIT.fullmatch(f.stem)), "trainval" not in f.stem.lower())):
            per_class = not SPLIT.fullmatch(file.stem) and re.match(rb"\s*$|\S+\s+(-?1|0)\s", head(file) + b"\n")
            if (split := split_name(file.stem)) and not per_class:
                best[split] = file
        for split, file in best.items():
            found.setdefault(split, []).append(file)
    return found


def listed_images(tree: Tree, file: Path) -> list[Path]:
    images = []
    for _, line in lines(file):
        name = normal(line)
        if Path(name).name not in tree.by_stem:
            name = name.removesuffix(" 1").removesuffix(" -1").strip()
        if Path(name).name not in tree.by_stem and not name.lower().endswith(SUFFIXES):
            name = name.split()[0]  # a second column
        images.append(tree.find_image(name, file))
    return images


def text(node: ElementTree.Element, path: str) -> str:
    """Direct children only: a <part> has a box of its own."""
    if not (found := node.findtext(path, "").strip()):
        raise ValueError(f"an <object> has no <{path}>")
    return found


def boxes(file: Path, frame: Frame, check_size: bool = True) -> list[Box]:
    root = ElementTree.parse(file).getroot()
    if root.tag != "annotation":
        raise ValueError(f"the root element is <{root.tag}>, not <annotation>")
    size = [float(root.findtext(f"size/{side}", "").strip() or 0) for side in ("width", "height")]
    upright, found = frame.placing(*size if check_size and all(size) else (frame.width, frame.height)), []
    for node in root.findall("object"):
        x1, y1, x2, y2 = (float(text(node, f"bndbox/{side}")) for side in ("xmin", "ymin", "xmax", "ymax"))
        corners = min(x1, x2) - 1, min(y1, y2) - 1, max(x1, x2), max(y1, y2)  # from 1-based and inclusive
        degrees = float(node.findtext("attributes/attribute[name='rotation']/value") or 0)  # CVAT's
        difficult = node.findtext("difficult", "").strip().lower() in ("1", "1.0", "true")
        found.append(Box(text(node, "name"), *upright(*turned(*corners, degrees)), ignore=difficult, crowd=False))
    return found
