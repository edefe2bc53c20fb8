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

SPLIT = re.compile(r"(?<![a-z])(trainval|train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)(?![a-z])", re.IGNORECASE)


def normal(text: str) -> str:
    """Windows' slashes and macOS' decomposed accents, as Linux would have them."""
    return unicodedata.normalize("NFC", text).replace("\\", "/")


def split_name(text: str) -> str | None:
    """ "instances_val2017" -> "val" """
    found = SPLIT.findall(text)
    return {"tr": "train", "va": "val", "te": "test"}[found[-1][:2].lower()] if found else None


def lines(file: Path) -> list[tuple[int, str]]:
    """The numbered lines of a text file, less blank ones and comments."""
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text: save it as UTF-8") from error
    stripped = enumerate(map(str.strip, text.splitlines()), 1)
    return [(number, line) for number, line in stripped if line and not line.startswith("#")]


class Tree:
    def __init__(self, root: Path, only: Path | None = None) -> None:
        """`only` is the label file that the user named, if any."""
        self.root, self.only = root, only
        self.folders: dict[Path, list[str]] = {}
        for folder, children, files in os.walk(root, followlinks=True):
            here = Path(folder).resolve()
            visible = (c for c in children if not c.startswith(".") and c != "__MACOSX")
            children[:] = sorted(c for c in visible if not here.is_relative_to(Path(folder, c).resolve()))  # no loops
            if "metrics.jsonl" not in files:  # a run's pictures are not data
                self.folders[Path(folder)] = sorted(name for name in files if not name.startswith("."))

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

    def split_of(self, file: Path) -> str | None:
        """By the nearest folder below the root that is named after a split, as in train or val2017."""
        for part in reversed(file.parent.relative_to(self.root).parts):
            if SPLIT.match(part):
                return split_name(part)
        return None

    def by_split(self, files: Iterable[Path]) -> dict[str, list[Path]]:
        splits = defaultdict(list)
        for file in files:
            splits[self.split_of(file) or "train"].append(file)
        return splits

    @cached_property
    def by_stem(self) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for image in self.images():
            found[normal(image.stem)].append(image)
        return found

    def find_image(self, name: str, near: Path, split: str | None = None) -> Path:
        """The image that the label file `near` calls `name`, which may be a path on someone else's machine."""
        wanted = Path(normal(name))
        stem = wanted.stem if wanted.suffix.lower() in SUFFIXES else wanted.name
        candidates = self.by_stem.get(stem, [])
        if len(candidates) == 1 and len(wanted.parts) == 1:
            return candidates[0]
        if not candidates:
            if (near.parent / wanted).is_file():
                return near.parent / wanted
            raise ValueError(f"{near}: its image {name} is not under {self.root}")

        def fit(image: Path) -> tuple[int, bool, bool, int, bool]:
            def shared(a: Iterable[str], b: Iterable[str]) -> int:
                return len(list(takewhile(bool, map(eq, a, b))))  # leading parts

            return (
                shared(map(normal, image.parent.parts[::-1]), wanted.parent.parts[::-1]),
                (self.split_of(image) or split) == split,
                image.suffix.lower() == wanted.suffix.lower(),
                shared(image.parent.parts, near.parent.parts),
                image.parent.name in ("JPEGImages", "images"),  # rather than a mask of the same name
            )

        best, *others = sorted(candidates, key=fit, reverse=True)
        if others and fit(others[0]) == fit(best):
            raise ValueError(f"{near}: {name} could be {best} or {others[0]}")
        return best
