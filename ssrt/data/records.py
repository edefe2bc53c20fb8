"""What a reader hands over (`Listing`), and the one form that all data takes afterwards (`Dataset`)."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .images import Frame
from .tree import normal


class Box(NamedTuple):
    """In pixels of the upright image, whose corners are (0, 0) and (width, height)."""

    name: str
    x1: float
    y1: float
    x2: float
    y2: float
    ignore: bool = False  # a crowd or the like: not trained on, and neither hit nor miss in scoring
    crowd: bool = True  # whether an ignored box is a region, which excuses any number of detections, or one object


def turned(x1: float, y1: float, x2: float, y2: float, degrees: float) -> tuple[float, float, float, float]:
    """The extent of a box that is rotated about its centre."""
    if not degrees:
        return x1, y1, x2, y2
    if not math.isfinite(degrees):
        raise ValueError("a box's rotation is not finite")
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    w, h = cos * (x2 - x1) + sin * (y2 - y1), sin * (x2 - x1) + cos * (y2 - y1)
    return (x1 + x2 - w) / 2, (y1 + y2 - h) / 2, (x1 + x2 + w) / 2, (y1 + y2 + h) / 2


class Entry(NamedTuple):
    """One image. Its boxes are read on demand, so a target's need never be."""

    image: Path
    label_file: Path | None = None
    boxes: Callable[[Frame], list[Box]] = lambda frame: []
    id: int | str | None = None  # in COCO results files; the file's stem by default


@dataclass
class Listing:
    entries: list[Entry]
    classes: list[str] = field(default_factory=list)  # those declared, in order; others are added as met
    class_ids: dict[str, int | str] = field(default_factory=dict)  # in COCO results files; 1, 2, ... by default
    files: list[Path] = field(default_factory=list)  # what was read besides the entries' own label files
    guessed: bool = False  # from the folders' names, rather than declared by the set
    unlabelled: list[Path] = field(default_factory=list)  # more of its images, which only a target can use
    left_out: dict[str, list[Path]] = field(default_factory=dict)  # why -> which files
    fault: str = ""  # why its labels cannot be trusted; its images alone still serve

    @classmethod
    def plain(cls, images: list[Path]) -> Listing:
        return cls([*map(Entry, images)], guessed=True)


Splits = dict[str, Callable[[], Listing]]  # what each reader's `splits(tree)` returns; empty if not its format


@contextmanager
def reading(place: object) -> Iterator[None]:
    """Whatever is wrong with a file's contents, say which file."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{place}: {error} is missing") from error
    except (TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"{place}: a value is null, or of the wrong kind ({error})") from error
    except (ValueError, SyntaxError, OSError) as error:
        raise ValueError(f"{place}: {error}") from error


def key(name: str) -> str:
    """Class names are compared in this form."""
    return normal(name).strip().casefold()


def parse_classes(text: str, known: Sequence[str]) -> dict[str, list[str]]:
    """ "car=car+van,bus" -> {"car": ["car", "van"], "bus": ["bus"]}. No text selects all that are known."""
    if not text:
        return {name: [key(name)] for name in known}
    groups = {}
    for item in text.split(","):
        name, _, members = (item, "", "") if key(item) in map(key, known) else item.partition("=")
        groups[name.strip()] = list(dict.fromkeys(map(key, [name, *(members.split("+") if members else [])])))
    members_in_all = [member for group in groups.values() for member in group]
    if "" in members_in_all or len(set(members_in_all)) < len(members_in_all):
        raise ValueError(f"--classes {text}: a name is empty, or is used twice")
    return groups


def relabelling(names: Sequence[str], groups: dict[str, list[str]]) -> np.ndarray:
    """For each name, the number of the group that it is a member of, or -1."""
    number = {member: i for i, members in enumerate(groups.values()) for member in members}
    return np.array([number.get(key(name), -1) for name in names], int)


BOX_FIELDS = ("boxes", "labels", "ignore", "crowd", "image")


@dataclass(frozen=True)
class Dataset:
    """One split. Boxes of all images lie in one array, in image order."""

    name: str
    format: str
    paths: list[str]
    ids: list[int | str]
    sizes: np.ndarray  # (images, 2): width and height
    classes: list[str]
    class_ids: list[int | str | None]  # None for a selected class that this set does not have
    boxes: np.ndarray  # (n, 4) xyxy in pixels
    labels: np.ndarray  # (n,)
    ignore: np.ndarray  # (n,)
    crowd: np.ndarray  # (n,): of the ignored boxes, those that are regions
    image: np.ndarray  # (n,): whose box it is
    notes: dict[str, list[str]]  # what was clipped, dropped or left out, and why -> the file of each case
    windows: np.ndarray | None = None  # (images, 4) xyxy: where each lies in its file, if these are tiles

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def counts(self) -> np.ndarray:
        """(K,): boxes of each class, ignore regions aside."""
        return np.bincount(self.labels[~self.ignore], minlength=len(self.classes))

    def rows(self, image: int) -> slice:
        return slice(*np.searchsorted(self.image, [image, image + 1]))

    def spread(self, count: int) -> np.ndarray:
        """The numbers of at most `count` images, from all through the set."""
        return np.unique(np.linspace(0, len(self) - 1, count).astype(int))

    def subset(self, images: np.ndarray) -> Dataset:
        """These images, in this order. One may come several times."""
        spans = [np.arange(rows.start, rows.stop) for rows in map(self.rows, images)]
        return replace(
            self.with_boxes(np.concatenate(spans)),
            paths=[self.paths[i] for i in images],
            ids=[self.ids[i] for i in images],
            sizes=self.sizes[images],
            windows=None if self.windows is None else self.windows[images],
            image=np.repeat(np.arange(len(images)), [len(span) for span in spans]),
        )

    def with_boxes(self, which: np.ndarray) -> Dataset:
        return replace(self, **{name: getattr(self, name)[which] for name in BOX_FIELDS})

    def select(self, groups: dict[str, list[str]]) -> Dataset:
        """With these classes, in this order, matched by name. See `parse_classes`."""
        mapping = relabelling(self.classes, groups)
        labels = mapping[self.labels]
        keep = labels >= 0
        notes = {
            f"boxes dropped: class {self.classes[label]!r} is not selected": [
                self.paths[i] for i in self.image[self.labels == label]
            ]
            for label in np.unique(self.labels[~keep])
        }
        ids = dict(zip(mapping.tolist()[::-1], self.class_ids[::-1], strict=True))
        return replace(
            self.with_boxes(keep),
            classes=list(groups),
            class_ids=[ids.get(i) for i in range(len(groups))],
            labels=labels[keep],
            notes=self.notes | notes,
        )


def check_classes(groups: dict[str, list[str]], sources: list[Dataset], val: Dataset | None = None) -> None:
    """A misspelt name would otherwise train as an empty class, or silently merge nothing."""
    known = dict.fromkeys(name for data in sources for name in data.classes)
    in_source = set(map(key, known))
    anywhere = in_source | set(map(key, val.classes if val else []))
    for name, members in groups.items():
        unknown = [name] if in_source.isdisjoint(members) else [m for m in members[1:] if m not in anywhere]
        if unknown:
            where = " with ".join(data.name for data in sources)
            raise ValueError(f"--classes: {where} has no {unknown[0]!r}, only {', '.join(known)}")


def scorable(data: Dataset, groups: dict[str, list[str]]) -> Dataset:
    if not data.counts.any():
        raise ValueError(f"{data.name} has no labels to score against")
    if not (selected := data.select(groups)).counts.any():
        raise ValueError(
            f"{data.name} has none of the classes {', '.join(groups)}, only {', '.join(data.classes)}: "
            "match them with --classes NAME=OTHER"
        )
    return selected
