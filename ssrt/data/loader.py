"""Batches, as a function of the seed and the step alone: a resumed run needs no other record of its place."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rtdetr.boxes import Targets, to_cxcywh

from ..system.processes import processes, rank
from .cache import Pixels
from .records import Dataset
from .tree import Tree, normal


class Batch(NamedTuple):
    source: Tensor  # (B, H, W, 3) uint8, or (B, H, W, 6) with offline fake views
    truth: Targets  # the source's labels
    target: Tensor | None  # like `source`; None if this step has no use for it
    adapting: bool  # whether the burn-in is over, and the method has a target to adapt to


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
        domains = filter(None, (self.source, self.target))
        paths = [[data.paths, *([fake_paths(data, fakes)] if fakes else [])] for data, fakes in domains]
        self.views = [[Pixels(view, self.size) for view in domain] for domain in paths]
        # M fits the fullest source image, with room for a target that is busier than the source.
        data = self.source.data
        self.slots = max(32, int(np.bincount(data.image[~data.ignore]).max()))

    def indices(self, domain: int, step: int) -> list[int]:
        """This process' share of the step's images. Each domain has its own order, new in every epoch."""
        B, count = self.batch_size, len(self.views[domain][0])
        places = (divmod((step * processes() + rank()) * B + i, count) for i in range(B))
        return [int(shuffled(count, self.seed, domain, epoch)[place]) for epoch, place in places]

    def images(self, domain: int, step: int) -> Tensor:
        stacks = [np.stack([view[i] for i in self.indices(domain, step)]) for view in self.views[domain]]
        return torch.from_numpy(np.concatenate(stacks, -1))

    def read(self, step: int) -> Batch:
        data, B = self.source.data, self.batch_size
        boxes, labels = np.zeros((B, self.slots, 4), np.float32), np.zeros((B, self.slots), np.int64)
        for row, i in enumerate(self.indices(0, step)):
            rows = data.rows(i)
            real = ~data.ignore[rows]
            boxes[row, : real.sum()] = data.boxes[rows][real] / np.tile(data.sizes[i], 2)
            labels[row, : real.sum()] = data.labels[rows][real]
        cxcywh = to_cxcywh(torch.from_numpy(boxes))
        truth = Targets(cxcywh, torch.from_numpy(labels), cxcywh[..., 2] > 0)
        adapting = self.target is not None and step >= self.burn_in
        target = self.images(1, step) if adapting or self.early_target else None
        batch = Batch(self.images(0, step), truth, target, adapting)
        return tree_map_only(Tensor, Tensor.pin_memory, batch) if torch.device(self.device).type == "cuda" else batch

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        """Reading bytes from the cache is so light that one thread keeps a step ahead."""
        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(self.read, start)
            for step in range(start, stop):
                ready, coming = coming.result(), reader.submit(self.read, step + 1)
                yield tree_map_only(Tensor, lambda x: x.to(self.device, non_blocking=True), ready)
