"""The one place where a run's settings are decided. A later layer wins over an earlier one:

    Config's defaults -> the method's preset -> the run that is resumed or branched off -> the user's flags

`configure` then works out what was left open, and `schedule` the lengths, which wait for the data.
"""

import json
import math
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch

from rtdetr.weights import DINOV2

from ..config import METHODS, Config, parse_size
from ..data import catalog
from ..system.device import worth_compiling
from ..system.processes import processes

Given = dict[str, Any]  # some of Config's fields

WEIGHTS = {"tiny": "imagenet", "nano": "none", **DINOV2}  # of the models that have none from COCO
# The learning rate, and the backbone's share of it: RT-DETR's own recipe, then our small models'.
RATES = {"l": (1e-4, 0.05), "r101": (1e-4, 0.01), "x": (1e-4, 0.01)}
RATES |= {"tiny": (4e-4, 0.25), "nano": (2e-3, 1.0), "dino-s": (4e-4, 0.0)}
PATHS = {"src", "tgt", "src_fake", "tgt_fake", "data_root"}
# These do not change what is learnt, so a resumed run may set them anew.
RUNTIME = {"out", "resume", "device", "compile", "cuda_graphs", "save_every", "eval_every", "log_every", "data_root"}


def located(given: Given) -> Given:
    """With a folder for the run, and with absolute paths, so that it can be resumed from anywhere."""
    names = [Path(given[key]).resolve().name for key in ("src", "tgt") if given.get(key)]
    out = Path(given.get("out") or Path("runs", "-".join([*names, given.get("method", Config.method)])))
    paths = {name for name in PATHS & given.keys() if given[name] not in ("", *catalog.BENCHMARKS)}
    return given | {name: str(Path(given[name]).resolve()) for name in paths} | {"out": str(out)}


def resumed(given: Given) -> Given | None:
    """The settings of the run in --out, if there is one."""
    out = Path(given["out"])
    if not (out / "config.json").exists():
        if given.get("resume") and not (given.get("src") or given.get("start_from")):
            raise FileNotFoundError(f"there is no run to resume in {out}")
        if (out / "last.pt").exists():
            raise FileExistsError(f"{out} holds a checkpoint but no config.json: choose another --out")
        return None
    if not given.get("resume"):
        raise FileExistsError(f"{out} already holds a run: add --resume, or choose another --out")
    # A setting newer than the run takes its default, not what the method's preset has since come to hold.
    written = json.loads((out / "config.json").read_bytes())
    saved = {name: written.get(name, default) for name, default in asdict(Config()).items()}
    if changed := [name for name in given if name not in RUNTIME and given[name] != saved[name]]:
        conflicts = (f"--{name.replace('_', '-')} was {saved[name]!r}, not {given[name]!r}" for name in changed)
        raise ValueError(f"cannot resume {out} with other settings: {', '.join(conflicts)}")
    return saved


def branched(given: Given, checkpoint: dict[str, Any]) -> Given:
    """Unless told otherwise, a run that branches off another takes that one as its burn-in."""
    return {"burn_in": checkpoint["step"]}


def settle(given: Given, earlier: Given) -> Config:
    """The settings of a whole run, from the user's flags and from `resumed` or `branched`."""
    if "steps" in given and "epochs" in given:
        raise ValueError("give --steps or --epochs, not both")
    cfg = configure(**earlier | given)
    if not cfg.src:
        raise ValueError("--src is required (see --help)")
    if cfg.uses_target and not cfg.tgt:
        raise ValueError(f"--method {cfg.method} needs --tgt")
    return cfg


def configure(**given: Any) -> Config:
    """Defaults, then the method's preset, then what is given; checked, and completed as far as needs no data."""
    given = {key: tuple(value) if isinstance(value, list) else value for key, value in given.items()}
    cfg = Config(**METHODS[given.get("method", Config.method)] | given)
    check(cfg)
    weights = cfg.weights or WEIGHTS.get(cfg.model, "coco")
    lr, share = RATES.get(cfg.model, (1e-4, 0.1))
    lr = cfg.lr or lr
    cfg = replace(
        cfg,
        weights=weights,
        classes=cfg.classes or catalog.usual_classes(cfg.src, cfg.tgt),
        lr=lr,
        backbone_lr=cfg.backbone_lr or lr * (1 if weights == "none" else share),
        lam=given.get("lam", 2.0 if cfg.cap else 1.0),
    )
    return schedule(cfg, images=0) if cfg.steps else cfg


def check(cfg: Config) -> None:
    for setting in fields(cfg):
        value, (low, high) = getattr(cfg, setting.name), setting.metadata["range"]
        for number in value if isinstance(value, tuple) else [value]:
            if isinstance(number, int | float) and not (low <= number <= high and math.isfinite(number)):
                raise ValueError(f"--{setting.name.replace('_', '-')} must lie in {low}..{high}, not {number}")
    parse_size(cfg.size)
    if (cfg.cap or cfg.dam or cfg.mask) and not cfg.self_train:
        raise ValueError("--cap, --dam and --mask act on pseudo-labels, so they need --self-train")
    if (cfg.src_fake and not (cfg.fake or cfg.early_fake)) or (cfg.tgt_fake and not cfg.cap):
        raise ValueError("--src-fake is read only with --fake or --early-fake, and --tgt-fake only with --cap")


def schedule(cfg: Config, images: int) -> Config:
    """With every length in steps, for a source of this many images."""
    steps = cfg.steps or math.ceil(cfg.epochs * images / (cfg.batch_size * processes()))
    burn_in = cfg.burn_in if cfg.burn_in >= 0 else steps // 5
    if burn_in > steps:
        raise ValueError(f"a burn-in of {burn_in} steps is longer than the run's {steps}")
    warmup = cfg.warmup if cfg.warmup >= 0 else burn_in // 4
    return replace(cfg, steps=steps, burn_in=burn_in, warmup=warmup, eval_every=cfg.eval_every or max(steps // 10, 500))


def suit(cfg: Config, device: torch.device, step: int) -> Config:
    """With the defaults that depend on the device. They are not saved, since a run may change its device."""
    worth_it = cfg.cuda_graphs or worth_compiling(device, cfg.steps - step)
    return replace(
        cfg,
        compile=worth_it if cfg.compile is None else cfg.compile,
        save_every=cfg.save_every or (2500 if device.type == "cuda" else 500),
    )
