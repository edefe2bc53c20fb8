"""Batches, as a function of the seed and the step alone: a resumed run needs no other record of its place."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from rtdetr import Doubts, Targets
from rtdetr.boxes import to_cxcywh

from ..system.processes import processes, rank
from .cache import Pixels
from .records import Dataset
from .tree import Tree, normal


class Annotations(NamedTuple):
    """What is known of some images: the objects in them, and the places that may hold more."""

    labels: Targets
    doubts: Doubts


class Batch(NamedTuple):
    source: Tensor  # (B, H, W, 3) uint8, or (B, H, W, 6) with offline fake views
    truth: Annotations  # the source's labels and ignore regions
    target: Tensor | None  # like `source`; None if this step has no use for it
    adapting: bool  # whether the burn-in is over, and the method has a target to adapt to
    pseudo: Annotations | None = None  # what a fixed labeller found in the target


def slot_counts(boxes_an_image: np.ndarray, least: int) -> tuple[int, int]:
    """Slots for the usual batch, and for the rare one that holds a far fuller image.

    Two sizes keep shapes all but static, drop no box, and do not make every step pay for the fullest image.
    """
    usual = boxes_an_image <= 4 * np.quantile(boxes_an_image, 0.9, method="lower")
    return max(least, int(boxes_an_image[usual].max())), max(least, int(boxes_an_image.max()))


def fake_paths(data: Dataset, folder: str) -> list[str]:
    """The offline fake view of each image, by file stem."""
    fakes = Tree(Path(folder).resolve()).by_stem
    for stem in (names := unique_stems(data)):
        if len(found := fakes.get(stem, [])) != 1:
            raise ValueError(f"{folder} has {len(found) or 'no'} fake views of {stem}; it needs one for each image")
    return [str(fakes[stem][0]) for stem in names]


def unique_stems(data: Dataset) -> list[str]:
    stems = [normal(Path(path).stem) for path in data.paths]
    if len(set(stems)) < len(stems):
        raise ValueError(f"two images of {data.name} have the same file stem, so fake views cannot be paired")
    return stems


@lru_cache(4)
def shuffled(count: int, seed: int, stream: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, stream, epoch]).permutation(count)


class Domain(NamedTuple):
    data: Dataset
    fakes: str = ""  # a folder of offline fake views
    pseudo: Annotations | None = None  # a fixed labeller's, with a row for each image
    draws: np.ndarray | int = 1  # (images,): how often an epoch draws each


@dataclass
class Loader:
    source: Domain
    target: Domain | None
    size: tuple[int, int]
    batch_size: int
    seed: int = 0
    burn_in: int = 0  # the first step that adapts
    early_target: bool = False  # whether the burn-in reads the target too
    device: torch.device | str = "cpu"

    def __post_init__(self) -> None:
        self.domains = [domain for domain in (self.source, self.target) if domain]
        self.paths = [[d.data.paths, *([fake_paths(d.data, d.fakes)] if d.fakes else [])] for d in self.domains]
        self.epochs = [np.repeat(np.arange(len(d.data)), d.draws) for d in self.domains]
        data = self.source.data
        self.slots = {  # labels get room for a target that is busier than the source
            ignore: slot_counts(np.bincount(data.image[data.ignore == ignore], minlength=len(data)), least)
            for ignore, least in ((False, 32), (True, 4))
        }

    @cached_property
    def views(self) -> list[list[Pixels]]:
        """Each domain's real images, and any offline fakes. The first use decodes them."""
        domains = zip(self.domains, self.paths, strict=True)
        return [[Pixels(view, self.size, domain.data.windows) for view in views] for domain, views in domains]

    def indices(self, domain: int, step: int) -> list[int]:
        """This process' share of the step's images. Each domain has its own order, new in every epoch."""
        B, count = self.batch_size, len(self.epochs[domain])
        places = (divmod((step * processes() + rank()) * B + i, count) for i in range(B))
        return [int(self.epochs[domain][shuffled(count, self.seed, domain, epoch)[place]]) for epoch, place in places]

    def images(self, domain: int, step: int) -> Tensor:
        stacks = [np.stack([view[i] for i in self.indices(domain, step)]) for view in self.views[domain]]
        return torch.from_numpy(np.concatenate(stacks, -1))

    def noise(self, domain: int, step: int) -> Tensor:
        return torch.randint(256, (self.batch_size, *self.size, 3 * len(self.paths[domain])), dtype=torch.uint8)

    def boxes(self, step: int, ignore: bool) -> tuple[Targets, Tensor]:
        """The source's labels, or its ignored boxes; and which of them are crowds."""
        data, images = self.source.data, self.indices(0, step)
        chosen = [rows.start + np.flatnonzero(data.ignore[rows] == ignore) for rows in map(data.rows, images)]
        slots = min(count for count in self.slots[ignore] if count >= max(map(len, chosen)))
        boxes, labels = np.zeros((len(images), slots, 4), np.float32), np.zeros((len(images), slots), np.int64)
        crowd = np.zeros(labels.shape, bool)
        for row, (image, which) in enumerate(zip(images, chosen, strict=True)):
            boxes[row, : len(which)] = data.boxes[which] / np.tile(data.sizes[image], 2)
            labels[row, : len(which)], crowd[row, : len(which)] = data.labels[which], data.crowd[which]
        cxcywh = to_cxcywh(torch.from_numpy(boxes))
        return Targets(cxcywh, torch.from_numpy(labels), cxcywh[..., 2] > 0), torch.from_numpy(crowd)

    def read(self, step: int, noise: bool = False) -> Batch:
        """With `noise` for its images, a batch can be had before anything is decoded."""
        images = self.noise if noise else self.images
        (labels, _), (ignored, crowd) = self.boxes(step, ignore=False), self.boxes(step, ignore=True)
        doubts = Doubts(ignored.boxes, ignored.labels, ignored.mask.float(), crowd)
        adapting = self.target is not None and step >= self.burn_in
        batch = Batch(images(0, step), Annotations(labels, doubts), None, adapting)
        if adapting or self.early_target:
            batch = batch._replace(target=images(1, step))
        if adapting and self.target and self.target.pseudo:
            batch = batch._replace(pseudo=tree_map(lambda x: x[self.indices(1, step)], self.target.pseudo))
        return tree_map_only(Tensor, Tensor.pin_memory, batch) if torch.device(self.device).type == "cuda" else batch

    def upload(self, batch: Batch) -> Batch:
        return tree_map_only(Tensor, lambda x: x.to(self.device, non_blocking=True), batch)

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        """Reading bytes from the cache is so light that one thread keeps a step ahead."""
        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(self.read, start)
            for step in range(start, stop):
                ready, coming = coming.result(), reader.submit(self.read, step + 1)
                yield self.upload(ready)
