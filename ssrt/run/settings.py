"""The one place where a run's settings are decided. A later layer wins over an earlier one:

    Config's defaults -> the method's preset -> the run or the weights that it starts from -> the user's flags

`configure` then works out what was left open, and `schedule` the lengths, which wait for the data.
"""

import math
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch

from rtdetr.model import model_name
from rtdetr.weights import DINOV2, Weights

from ..config import METHODS, Config, parse_size
from ..data import catalog
from ..data.tiles import check_tile
from ..system.console import say
from ..system.device import can_compile
from ..system.processes import processes
from . import checkpoint, folder

Given = dict[str, Any]  # some of Config's fields

WEIGHTS = {"tiny": "imagenet", "nano": "none", **DINOV2}  # of the models that have none from COCO
# The learning rate, and the backbone's share of it: RT-DETR's own recipe, then our small models'.
RATES = {"l": (1e-4, 0.05), "r101": (1e-4, 0.01), "x": (1e-4, 0.01)}
RATES |= {"tiny": (4e-4, 0.25), "nano": (2e-3, 1.0), "dino-s": (4e-4, 0.0)}
PATHS = {"src", "tgt", "src_fake", "tgt_fake", "teacher", "data_root"}
INHERITED = {"src", "tgt", "classes", "data_root", "fog", "model", "weights", "size", "freeze_norms", "seed", "mu"}
INHERITED |= {"epochs", "steps", "batch_size", "warmup", "lr", "backbone_lr", "weight_decay", "clip", "zoom"}
INHERITED |= {"more_src", "tile"}
# These do not change what is learnt, so a resumed run may set them anew.
RUNTIME = {"out", "resume", "device", "compile", "cuda_graphs", "save_every", "eval_every", "log_every", "data_root"}
RUNTIME |= {"tensorboard"}


def located(given: Given) -> Given:
    """With a folder for the run, and with absolute paths, so that it can be resumed from anywhere."""
    names = [Path(given[key]).resolve().name for key in ("src", "tgt") if given.get(key)]
    if not names and given.get("start_from"):
        names = [Path(given["start_from"]).resolve().parent.name]
    out = Path(given.get("out") or Path("runs", "-".join([*names, given.get("method", Config.method)])))

    def place(name: str) -> str:
        return name if name in ("", *catalog.BENCHMARKS) else str(catalog.absolute(name))

    paths: Given = {name: place(given[name]) for name in PATHS & given.keys()}
    if "src" in given:
        paths["more_src"] = [*map(place, given["more_src"])]
    return given | paths | {"out": str(out)}


def resumed(given: Given) -> Given | None:
    """The settings of the run in --out, if there is one to resume."""
    out = Path(given["out"])
    written, complete = folder.written_settings(out), bool(given.get("src") or given.get("start_from"))
    if not written and given.get("resume") and not complete:
        raise FileNotFoundError(f"there is no run to resume in {out}")
    if not written or (complete and not folder.has_checkpoint(out)):
        return None
    if not given.get("resume"):
        raise FileExistsError(f"{out} already holds a run: add --resume, or choose another --out")
    # A setting newer than the run takes its default, not what the method's preset has since come to hold.
    written = checkpoint.migrate_config(written)
    saved = {name: written.get(name, default) for name, default in asdict(Config()).items()}
    saved = {name: list(value) if isinstance(value, tuple) else value for name, value in saved.items()}  # as flags are
    saved["steps"] = max(saved["steps"], given.get("steps", 0))  # a run may be lengthened
    if changed := [name for name in given if name not in RUNTIME and given[name] != saved[name]]:
        flags = {name: "a further --src" if name == "more_src" else "--" + name.replace("_", "-") for name in changed}
        conflicts = (f"{flags[name]} was {saved[name]!r}, not {given[name]!r}" for name in changed)
        raise ValueError(f"cannot resume {out} with other settings: {', '.join(conflicts)}")
    return saved


def branched(given: Given, saved: dict[str, Any]) -> Given:
    """A run that branches off a checkpoint keeps its data, model and schedule, and takes it as its burn-in.

    The method is not inherited: to try another is the point of branching.
    """
    inherited = {name: value for name, value in saved["config"].items() if name in INHERITED}
    if "epochs" in given or inherited["steps"] <= saved["step"]:
        del inherited["steps"]
    if "lr" in given:
        del inherited["backbone_lr"]
    if given.get("tile") and given["tile"] != inherited.get("tile"):
        del inherited["size"]
    return inherited | {"burn_in": saved["step"]}


def of_weights(found: Weights, given: Given) -> Given:
    """The model that a weights file holds, and the input that it was trained on."""
    inputs = {} if given.get("tile") else {"size": "{}x{}".format(*found.size), "tile": found.tile}
    return inputs | {"model": given.get("model") or model_name(found)}


def settle(given: Given, earlier: Given) -> Config:
    """The settings of a whole run, from the user's flags and from `resumed`, `branched` or `of_weights`."""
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
    preset = METHODS[given.get("method", Config.method)]
    if given.get("teacher"):  # its labels replace all that helps the moving average to teach
        preset = preset | {"self_train": True} | dict.fromkeys(["cap", "dam", "fake", "weak_strong"], False)
    if tile := given.get("tile"):
        check_tile(tile)
        preset = preset | {"size": str(32 * math.ceil(tile / 32))}
    if given.keys() & {"threshold", "tau_q"}:
        preset = preset | {"quota": 0.0}
    cfg = Config(**preset | given)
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
        lam=given.get("lam", 2.0 if cfg.cap and cfg.hard_labels else 1.0),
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
    if cfg.teacher and (cfg.cap or cfg.dam or not cfg.self_train):
        raise ValueError("--teacher's labels replace the moving average's: leave out --cap, --dam and --no-self-train")
    if (cfg.src_fake and not (cfg.fake or cfg.early_fake)) or (cfg.tgt_fake and not cfg.cap):
        raise ValueError("--src-fake is read only with --fake or --early-fake, and --tgt-fake only with --cap")
    if cfg.tile and (cfg.src_fake or cfg.tgt_fake):
        raise ValueError("offline fake views are of whole images, so they cannot be used with --tile")
    if len({cfg.src, *cfg.more_src}) <= len(cfg.more_src):
        raise ValueError("--src names the same data twice")


def schedule(cfg: Config, images: int) -> Config:
    """With every length in steps, for a source of this many images."""
    steps = cfg.steps or math.ceil(cfg.epochs * images / (cfg.batch_size * processes()))
    usual = min(steps // 5, 20_000)  # published systems burn in for 10,000 to 20,000 steps
    burn_in = cfg.burn_in if cfg.burn_in >= 0 else usual
    if burn_in > steps:
        raise ValueError(f"a burn-in of {burn_in} steps is longer than the run's {steps}")
    warmup = cfg.warmup if cfg.warmup >= 0 else (burn_in or usual) // 4
    return replace(cfg, steps=steps, burn_in=burn_in, warmup=warmup, eval_every=cfg.eval_every or max(steps // 10, 500))


def suit(cfg: Config, device: torch.device, step: int) -> Config:
    """With the defaults that depend on the device. They are not saved, since a run may change its device."""
    gpu = device.type == "cuda"
    if cfg.cuda_graphs and not (gpu and processes() == 1):
        say("going on without CUDA graphs, which are for one process on one GPU")
    graphs = gpu and processes() == 1 and cfg.cuda_graphs is not False
    # Compiling takes minutes. A GPU that waits for Python wins them back; a CPU, busy convolving, does not.
    worth_it = gpu and not graphs and cfg.steps - step >= 5_000
    compile = (worth_it if cfg.compile is None else cfg.compile) and can_compile(device)
    return replace(cfg, compile=compile, cuda_graphs=graphs, save_every=cfg.save_every or (2500 if gpu else 500))
