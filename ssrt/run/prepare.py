"""A run's data, found and checked before the slow work."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..config import Config
from ..data import catalog, index
from ..data.cache import digest
from ..data.catalog import Source
from ..data.records import Dataset, check_classes, key, parse_classes, scorable
from ..system.processes import processes


class Data(NamedTuple):
    source: Dataset
    target: Dataset | None  # without labels; None if the method has no use for it
    val: Dataset | None  # the target's labelled val split: scored and shown, never acted on

    def digest(self) -> str:
        """Changes with anything that would change the batches of a resumed run."""
        names = [[Path(path).name for path in data.paths] for data in (self.source, self.target) if data]
        return digest((names, self.source.boxes.tobytes(), self.source.labels.tobytes(), processes()))


def find_data(cfg: Config) -> tuple[Source, Source | None]:
    """Quick: it only lists folders."""
    for folder in filter(None, (cfg.src_fake, cfg.tgt_fake)):
        if not Path(folder).is_dir():
            raise FileNotFoundError(f"{folder} is not a folder of fake views")
    find = partial(catalog.find, data_root=cfg.data_root, fog=cfg.fog)
    return find(cfg.src), find(cfg.tgt) if cfg.tgt else None


def load_data(cfg: Config, src: Source, tgt: Source | None) -> Data:
    source = index.load(src, "train")
    if not source.counts.any():
        raise ValueError(f"{source.name} has no labels. {catalog.download_hint(cfg.src, cfg.data_root)}")
    groups = parse_classes(cfg.classes, source.classes)
    target = index.load(tgt, "train", labels=False) if tgt and cfg.uses_target else None
    val = index.load(tgt, "val") if tgt and "val" in tgt.splits else None

    known = {key(name) for name in source.classes}
    if cfg.classes != catalog.usual_classes(cfg.src, cfg.tgt):
        check_classes(groups, source, val)
    if not (selected := source.select(groups)).counts.any():
        raise ValueError(f"{source.name} has no boxes of {', '.join(groups)}, only of {', '.join(sorted(known))}")
    return Data(selected, target, scorable(val, groups) if val and val.counts.any() else None)
