"""Every file is accounted for: which images make up a split, what was left out and why, and a report of it."""

import os
from pathlib import Path

import numpy as np

from .catalog import READERS, Source
from .images import UNREAD, VIDEOS
from .records import Dataset, Entry, Listing


def members(listing: Listing) -> set[Path]:
    return {*(entry.image for entry in listing.entries), *listing.unlabelled}


def settle(source: Source, split: str, labels: bool) -> Listing:
    """The split as its reader lists it, less what belongs to another. Two rules decide:

    What a set declares wins over what its folders suggest. And held-out images never train, unless
    the set declares no others: then they do, and the run says so.
    """
    listing, tree = source.splits[split](), source.tree
    if listing.unlabelled and not (labels and listing.entries):
        listing.entries += [Entry(image) for image in listing.unlabelled if image.exists()]
    if source.format not in (*READERS, "images"):  # a benchmark's layout leaves no doubt
        return listing

    others = {
        name: read() for name, read in source.splits.items() if name != split and (split == "train" or listing.guessed)
    }
    claimed: set[Path] = set()
    for name, other in others.items():
        theirs = members(other) if split == "train" or not other.guessed else set()
        theirs -= members(listing) if other.guessed and not listing.guessed else set()
        if (ours := [e for e in listing.entries if e.image not in theirs]) or listing.guessed:
            if split == "train":
                listing.left_out[f"images held out as {name}"] = sorted(filter(Path.exists, theirs - claimed))
            listing.entries, claimed = ours, claimed | theirs

    listed = {entry.image for entry in listing.entries}
    claimed |= listed
    mine = (None, "train") if split == "train" else (split,)
    rest = [image for image in tree.images() if tree.split_of(image) in mine and image not in claimed]
    if not labels and source.format != "YOLO" and not tree.only and not listing.files:
        # A target needs no label file to name its images. A namesake in another folder is taken for a mask.
        stems, folders = {image.stem for image in listed}, {image.parent for image in listed}
        loose_ones_train = listing.guessed and "train" not in tree.image_splits
        more = [image for image in rest if tree.split_of(image) or loose_ones_train]
        more = [image for image in more if image.parent in folders or image.stem not in stems]
        listing.entries += map(Entry, more)
        rest = sorted({*rest} - {*more})
    listing.left_out["images that no label file, list or split folder names"] = rest
    listing.left_out["images in a format that Pillow does not open"] = [
        file for file in tree.files(*UNREAD) if tree.split_of(file) in mine
    ]
    listing.left_out["videos, which ffmpeg can turn into frames"] = [
        file for file in tree.files(*VIDEOS) if tree.split_of(file) in mine
    ]
    return listing


def notes(data: Dataset) -> list[str]:
    """A line for each thing that was clipped, dropped or left out, with where."""
    lines = []
    for note, files in data.notes.items():
        top = os.path.commonpath(files)
        folders = [os.path.relpath(folder, top) for folder in dict.fromkeys(map(os.path.dirname, files))]
        where = f"in {', '.join(map(repr, folders[:8]))}{', ...' * (len(folders) > 8)}; " if len(folders) > 1 else ""
        lines.append(f"{len(files):,} {note} ({where}first {files[0]!r})")
    return lines


def describe(role: str, data: Dataset) -> str:
    line = f"{role} {data.name}: {data.format}, {len(data):,} images"
    if data.classes:
        bare = len(data) - len(np.unique(data.image[~data.ignore]))
        line += f" ({bare:,} without boxes), {data.counts.sum():,} boxes, {data.ignore.sum():,} ignored"
    lacking = [repr(name) for name, count in zip(data.classes, data.counts, strict=True) if not count]
    return "\n  ".join([line, *notes(data), *[f"no boxes of {', '.join(lacking)}"] * bool(lacking)])


def too_crowded(data: Dataset, queries: int) -> str | None:
    """A warning, if some images hold more objects than a model has queries."""
    if not (count := (np.bincount(data.image[~data.ignore]) > queries).sum()):
        return None
    return f"warning: {count:,} images of {data.name} hold more objects than the model's {queries} queries can find"


def too_small(data: Dataset, size: tuple[int, int]) -> str | None:
    """A warning, if at this input size most boxes are narrower than a cell of the detector's finest map."""
    sides = ((data.boxes[:, 2:] - data.boxes[:, :2]) / data.sizes[data.image] * size[::-1]).min(1)[~data.ignore]
    if (side := np.median(sides)) >= 8:
        return None
    shrunk = np.median(data.sizes.prod(1)) > size[0] * size[1] and data.windows is None
    cure = f"give --tile {max(size)}, to train on tiles at full resolution" if shrunk else "give a larger --size"
    return f"warning: at {size[0]}x{size[1]}, half of the boxes of {data.name} are {side:.1f} px across or less: {cure}"


def seen_in_training(scored: Dataset, *trained: Dataset | None) -> int:
    """How many of the scored images are the very files that train."""

    def identities(data: Dataset) -> set[tuple[int, int]]:
        return {(status.st_dev, status.st_ino) for status in map(os.stat, data.paths)}  # links are the same file

    return len(identities(scored) & set().union(*map(identities, filter(None, trained))))
