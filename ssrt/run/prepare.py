"""A run's data, found and checked before the slow work."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..config import Config
from ..data import account, catalog, index, mixing, tiles
from ..data.catalog import Source
from ..data.loader import Loader
from ..data.records import Dataset, check_classes, key, parse_classes, scorable
from ..system.files import digest
from ..system.processes import processes
from .checkpoint import NAMES_AND_BOXES


class Data(NamedTuple):
    """Whole frames: they have not been cut into tiles."""

    sources: list[Dataset]
    target: Dataset | None  # without labels; None if the method has no use for it
    val: Dataset | None  # the target's labelled val split: scored and shown, never acted on
    source_val: Dataset | None  # the first source's, on which the checkpoint's threshold is chosen
    groups: dict[str, list[str]]  # --classes

    def training_source(self, tile: int) -> tuple[Dataset, np.ndarray]:
        """All sources as one, and how often an epoch draws each of its images."""
        parts = [tiles.cut(data, tile) for data in self.sources]
        return mixing.mix(parts), np.repeat(mixing.draws(parts), [len(data) for data in parts])

    def account(self, cfg: Config, queries: int) -> str:
        roles = [*(("source", data) for data in self.sources), ("target", self.target), ("scored on", self.val)]
        lines: list[str | None] = [account.describe(role, data) for role, data in roles if data]
        parts = [tiles.cut(data, cfg.tile) for data in self.sources]
        if cfg.tile:
            lines.append(f"the source is cut into {sum(map(len, parts)):,} tiles of {cfg.tile} px")
        if len(parts) > 1:
            drawn = np.multiply(mixing.draws(parts), [len(data) for data in parts])
            lines.append(f"the sources make up {' and '.join(f'{n / drawn.sum():.0%}' for n in drawn)} of the batches")
        lines += (account.too_small(data, cfg.shape) for data in parts)
        lines += (account.too_crowded(data, queries) for data in (*parts, None if cfg.tile else self.val) if data)
        if self.val and (count := account.seen_in_training(self.val, *self.sources, self.target)):
            lines.append(f"warning: {count:,} of the {len(self.val):,} scored images are also trained on")
        if cfg.tgt and not self.val:
            lines.append(f"{cfg.tgt} has no labelled val split, so this run is not scored")
        if not self.source_val:
            lines.append(f"{cfg.src} has no usable val split, so the threshold is chosen on training images")
        return "\n".join(filter(None, lines))


def digests(loader: Loader, teacher: str) -> dict[str, str]:
    """Of whatever would change the batches of a resumed run."""
    source = loader.source.data
    names = [[Path(path).name for path in domain.data.paths] for domain in loader.domains]
    return {
        NAMES_AND_BOXES: digest((names, source.boxes.tobytes(), source.labels.tobytes(), processes())),
        "ignore regions": digest([x.tobytes() for x in (source.ignore, source.crowd, source.image)]),
        "images": digest([view.digest for domain in loader.views for view in domain]),
        "weights of --teacher": teacher,
    }


def find_data(cfg: Config) -> tuple[list[Source], Source | None]:
    """Quick: it only lists folders."""
    for folder in filter(None, (cfg.src_fake, cfg.tgt_fake)):
        if not Path(folder).is_dir():
            raise FileNotFoundError(f"{folder} is not a folder of fake views")
    if cfg.teacher and not Path(cfg.teacher).is_file():
        raise FileNotFoundError(f"--teacher: there is no checkpoint at {cfg.teacher}")
    find = partial(catalog.find, data_root=cfg.data_root, fog=cfg.fog)
    return [*map(find, (cfg.src, *cfg.more_src))], find(cfg.tgt) if cfg.tgt else None


def load_data(cfg: Config, src: list[Source], tgt: Source | None) -> Data:
    sources = [index.load(found, "train") for found in src]
    for found, data in zip(src, sources, strict=True):
        if not data.counts.any():
            raise ValueError(f"{data.name} has no labels. {catalog.download_hint(found.name, cfg.data_root)}")
    spelling: dict[str, str] = {}  # of the classes of all sources, as first met
    for name in (name for data in sources for name in data.classes):
        spelling.setdefault(key(name), name)
    groups = parse_classes(cfg.classes, [*spelling.values()])
    target = index.load(tgt, "train", labels=False) if tgt and cfg.uses_target else None
    val = index.load(tgt, "val") if tgt and "val" in tgt.splits else None

    if cfg.classes != catalog.usual_classes(cfg.src, cfg.tgt):
        check_classes(groups, sources, val)
    for data in sources:
        if not data.select(groups).counts.any():
            raise ValueError(f"{data.name} has no boxes of {', '.join(groups)}, only of {', '.join(data.classes)}")
    source_val = None
    with suppress(ValueError):  # training can do without it, and `account` says so
        source_val = scorable(index.load(src[0], "val"), groups)
    val = scorable(val, groups) if val and val.counts.any() else None
    return Data([data.select(groups) for data in sources], target, val, source_val, groups)
