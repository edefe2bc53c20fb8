"""A run's data, found and checked before the slow work."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..config import Config
from ..data import account, catalog, index
from ..data.catalog import Source
from ..data.loader import Loader
from ..data.records import Dataset, check_classes, key, parse_classes, scorable
from ..system.files import digest
from ..system.processes import processes
from .checkpoint import NAMES_AND_BOXES


class Data(NamedTuple):
    source: Dataset
    target: Dataset | None  # without labels; None if the method has no use for it
    val: Dataset | None  # the target's labelled val split: scored and shown, never acted on
    groups: dict[str, list[str]]  # --classes

    def account(self, queries: int) -> str:
        roles = {"source": self.source, "target": self.target, "scored on": self.val}
        lines = [account.describe(role, data) for role, data in roles.items() if data]
        lines += filter(None, (account.too_crowded(data, queries) for data in (self.source, self.val) if data))
        if self.val and (count := account.seen_in_training(self.val, self.source, self.target)):
            lines.append(f"warning: {count:,} of the {len(self.val):,} scored images are also trained on")
        return "\n".join(lines)

    def digests(self, loader: Loader, teacher: str) -> dict[str, str]:
        """Of whatever would change the batches of a resumed run."""
        source = self.source
        names = [[Path(path).name for path in data.paths] for data in (source, self.target) if data]
        return {
            NAMES_AND_BOXES: digest((names, source.boxes.tobytes(), source.labels.tobytes(), processes())),
            "ignore regions": digest([x.tobytes() for x in (source.ignore, source.crowd, source.image)]),
            "images": digest([view.digest for domain in loader.views for view in domain]),
            "weights of --teacher": teacher,
        }


def find_data(cfg: Config) -> tuple[Source, Source | None]:
    """Quick: it only lists folders."""
    for folder in filter(None, (cfg.src_fake, cfg.tgt_fake)):
        if not Path(folder).is_dir():
            raise FileNotFoundError(f"{folder} is not a folder of fake views")
    if cfg.teacher and not Path(cfg.teacher).is_file():
        raise FileNotFoundError(f"--teacher: there is no checkpoint at {cfg.teacher}")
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
    return Data(selected, target, scorable(val, groups) if val and val.counts.any() else None, groups)
