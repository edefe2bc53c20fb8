"""One walk over a data set's folder, which all readers share. Wrapper folders make no difference to it."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import takewhile
from operator import eq
from pathlib import Path

from .images import SUFFIXES

WORDS = "trainval|train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?|eval(?:uation)?|h[eo]ld[-_ ]?out"
SPLIT = re.compile(rf"(?<![a-z])({WORDS})(?:set|data|images|imgs)?(?![a-z])\d*", re.IGNORECASE)
MODEL_LABELLED = "model-labelled"  # how ssrt.predict describes its COCO files


def normal(text: str) -> str:
    """Windows' slashes and macOS' decomposed accents, as Linux would have them."""
    return unicodedata.normalize("NFC", text).replace("\\", "/")


def split_name(text: str) -> str | None:
    """ "instances_val2017" -> "val", and so does "SiteVal". Of several such words, one that holds data out wins."""
    found = [word[:2].lower() for word in SPLIT.findall(re.sub("(?<=[a-z])(?=[A-Z])", "_", text))]
    if found[-2:] == ["tr", "va"]:  # train_val
        return "train"
    found.sort(key=lambda word: word != "tr")
    return {"tr": "train", "va": "val", "te": "test"}.get(found[-1], "holdout") if found else None


def lines(file: Path) -> list[tuple[int, str]]:
    """The numbered lines of a text file, less blank ones and comments."""
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text: save it as UTF-8") from error
    stripped = enumerate(map(str.strip, text.splitlines()), 1)
    return [(number, line) for number, line in stripped if line and not line.startswith("#")]


def head(file: Path, size: int = 1 << 12) -> bytes:
    """Enough to tell what a file is. Its reader then says if it cannot be decoded."""
    with file.open("rb") as stream:
        return stream.read(size).replace(b"\0", b"").replace(b"\r", b"\n")


def shared(a: Iterable[str], b: Iterable[str]) -> int:
    """How many leading parts two paths have in common."""
    return len(list(takewhile(bool, map(eq, a, b, strict=False))))


def model_labelled(file: Path) -> bool:
    return file.suffix == ".json" and f'"description": "{MODEL_LABELLED}"'.encode() in head(file)


def our_outputs(folder: Path, names: list[str]) -> set[str]:
    """What a run, ssrt.cut or ssrt.predict has left in this folder. It is data only when named directly."""
    ours = set()
    if {"config.json", "metrics.jsonl"} <= set(names):
        ours |= {"curves.png", "pseudo-labels.jpg"}
    if "src-fake.pt" in names:
        ours |= {"src-fake", "tgt-fake", "preview.jpg"}
    if "annotations.json" in names and model_labelled(folder / "annotations.json"):
        ours |= {"drawn", "annotations.json"}
    return ours


class Tree:
    def __init__(self, root: Path, only: Path | None = None) -> None:
        """`only` is the label file that the user named, if any."""
        self.root, self.only = root, only
        self.folders: dict[Path, list[str]] = {}
        for folder, children, files in os.walk(root, followlinks=True):
            here, hidden = Path(folder), our_outputs(Path(folder), files) | {"__MACOSX"}
            if here == root:
                hidden.discard("annotations.json")
            children[:], files[:] = ([n for n in x if n[0] != "." and n not in hidden] for x in (children, files))
            children[:] = sorted(
                c for c in children if not here.resolve().is_relative_to((here / c).resolve())
            )  # loops
            self.folders[here] = sorted(files)

    def named(self, name: str) -> list[Path]:
        return [folder for folder in self.folders if folder.name == name]

    def files(self, *suffixes: str, under: Path | None = None) -> list[Path]:
        return [
            folder / name
            for folder, names in self.folders.items()
            if under is None or folder.is_relative_to(under)
            for name in names
            if name.lower().endswith(suffixes)
        ]

    def images(self, under: Path | None = None) -> list[Path]:
        return self.files(*SUFFIXES, under=under)

    @cached_property
    def folder_splits(self) -> dict[Path, str | None]:
        """By the names of the folders below the root. Of several, the plainest decides, and then the outermost."""
        holders = {image.parent for image in self.images()}
        wrapper = Path(os.path.commonpath(holders)) if holders else self.root  # it holds every image

        def decide(folder: Path) -> str | None:
            named = []
            for place in (folder, *folder.parents)[: len(folder.parts) - len(self.root.parts)]:
                wraps, plain = wrapper.is_relative_to(place), bool(SPLIT.fullmatch(place.name))
                if (split := split_name(place.name)) and (SPLIT.match(place.name) or not wraps):
                    both = bool(re.search("train.?val", place.name.lower()))
                    named.append((wraps, both, not plain, len(place.parts), split))
            return min(named)[-1] if named else None

        return {folder: decide(folder) for folder in self.folders}

    def split_of(self, file: Path) -> str | None:
        return self.folder_splits.get(file.parent)

    def by_split(self, files: list[Path]) -> dict[str, list[Path]]:
        """Files in no split's folder are for training, unless there is a folder for that: then they are left out."""
        splits = defaultdict(list)
        for file in files:
            splits[self.split_of(file)].append(file)
        rest = {"train": splits[None]} if None in splits else {}
        return rest | {split: members for split, members in splits.items() if split}

    @cached_property
    def by_stem(self) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for image in self.images():
            found[normal(image.stem)].append(image)
        return found

    def find_image(self, name: str, near: Path, split: str | None = None) -> Path:
        """The image that the label file `near` calls `name`, which may be a path on someone else's machine.

        If there is none, a path that does not exist: that is a fault only if this split is used.
        """
        wanted = Path(normal(name))
        candidates = self.by_stem.get(wanted.stem if wanted.suffix.lower() in SUFFIXES else wanted.name, [])
        # A namesake in another split's folder is another picture.
        if len(splits := self.image_splits) > 1 or len(wanted.parts) > 1:
            folders = [split_name(part) for part in wanted.parent.parts[-2:] if SPLIT.fullmatch(part)]
            said = folders[-1] if folders else self.split_of(near)
            if said in splits:
                candidates = [image for image in candidates if self.split_of(image) in (said, None)]
        if not candidates:
            return near.parent / wanted if (near.parent / wanted).is_file() else self.root / wanted

        def fit(image: Path) -> tuple[int, bool, bool, int, bool]:
            return (
                shared(map(normal, image.parent.parts[::-1]), wanted.parent.parts[::-1]),
                (self.split_of(image) or split) == split,
                image.suffix.lower() == wanted.suffix.lower(),
                shared(image.parent.parts, near.parent.parts),
                image.parent.name in ("JPEGImages", "images"),  # rather than a mask of the same name
            )

        best, *others = sorted(candidates, key=fit, reverse=True) if len(candidates) > 1 else candidates
        if others and fit(others[0]) == fit(best):
            raise ValueError(f"{near}: {name} could be {best} or {others[0]}")
        return best

    @cached_property
    def image_splits(self) -> set[str]:
        """The splits that have a folder of images."""
        return {split for image in self.images() if (split := self.split_of(image))}
