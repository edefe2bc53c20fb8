"""What a run works with: its settings and its data, each checked before the slow work."""

import json
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .config import RUNTIME, Config, configure, default_out
from .data import catalog, index
from .data.cache import digest
from .data.catalog import Source
from .data.records import Dataset, key, parse_classes
from .runtime import processes


class Data(NamedTuple):
    source: Dataset
    target: Dataset | None  # without labels; None if the method has no use for it
    val: Dataset | None  # the target's labelled val split: scored and shown, never acted on

    def digest(self) -> str:
        """Changes with anything that would change the batches of a resumed run."""
        names = [[Path(path).name for path in data.paths] for data in (self.source, self.target) if data]
        return digest((names, self.source.boxes.tobytes(), self.source.labels.tobytes(), processes()))


def settle(given: dict[str, Any]) -> Config:
    """A new run's settings, or those of the run that is being resumed."""
    out = Path(given.get("out") or default_out(given))
    for name in {"src", "tgt", "src_fake", "tgt_fake", "data_root"} & given.keys():
        if given[name] not in ("", *catalog.BENCHMARKS):  # so that a run can be resumed from any folder
            given[name] = str(Path(given[name]).resolve())
    if not (out / "config.json").exists():
        if given.get("resume") and not given.get("src"):
            raise FileNotFoundError(f"there is no run to resume in {out}")
        if (out / "last.pt").exists():
            raise FileExistsError(f"{out} holds a checkpoint but no config.json: choose another --out")
        if not given.get("src"):
            raise ValueError("--src is required (see --help)")
        if "steps" in given and "epochs" in given:
            raise ValueError("give --steps or --epochs, not both")
        cfg = configure(**given | {"out": str(out)})
        if cfg.uses_target and not cfg.tgt:
            raise ValueError(f"--method {cfg.method} needs --tgt")
        return cfg

    if not given.get("resume"):
        raise FileExistsError(f"{out} already holds a run: add --resume, or choose another --out")
    # A setting newer than the run takes its default, not what the method's preset has since come to hold.
    saved = asdict(Config()) | json.loads((out / "config.json").read_bytes())
    if changed := [name for name in given if name not in RUNTIME and given[name] != saved[name]]:
        conflicts = ", ".join(
            f"--{name.replace('_', '-')} was {saved[name]!r}, not {given[name]!r}" for name in changed
        )
        raise ValueError(f"cannot resume {out} with other settings: {conflicts}")
    return configure(**saved | given | {"out": str(out)})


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


def check_classes(groups: dict[str, list[str]], source: Dataset, val: Dataset | None = None) -> None:
    """A misspelt name would otherwise train as an empty class, or silently merge nothing."""
    in_source = set(map(key, source.classes))
    anywhere = in_source | set(map(key, val.classes if val else []))
    for name, members in groups.items():
        unknown = [name] if in_source.isdisjoint(members) else [m for m in members[1:] if m not in anywhere]
        if unknown:
            raise ValueError(f"--classes: {source.name} has no {unknown[0]!r}, only {', '.join(source.classes)}")


def scorable(data: Dataset, groups: dict[str, list[str]]) -> Dataset:
    if not data.counts.any():
        raise ValueError(f"{data.name} has no labels to score against")
    if not (selected := data.select(groups)).counts.any():
        raise ValueError(
            f"{data.name} has none of the classes {', '.join(groups)}, only {', '.join(data.classes)}: "
            "match them with --classes NAME=OTHER"
        )
    return selected
