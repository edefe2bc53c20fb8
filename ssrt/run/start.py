"""Where a run starts: at its own last checkpoint, at another run's, or at step 0 with pretrained weights."""

from pathlib import Path
from typing import Any

from rtdetr import RTDETR, SPECS, Spec, weights
from rtdetr.model import Backbone

from ..config import Config
from . import checkpoint


def find_checkpoint(out: str, start_from: str) -> dict[str, Any] | None:
    """The checkpoint's contents, with its "file" and whether it is the run's "own"."""
    own = Path(out, "last.pt")
    file = own if own.exists() else start_from
    return checkpoint.load(Path(file)) | {"file": file, "own": file == own} if file else None


def find_weights(cfg: Config) -> weights.Weights | None:
    name = cfg.weights
    if name in ("coco", "imagenet"):
        if cfg.model not in (weights.COCO if name == "coco" else weights.IMAGENET):
            raise ValueError(f"--model {cfg.model} has no {name} weights")
        name = cfg.model if name == "coco" else weights.IMAGENET[cfg.model]
    return None if name == "none" else weights.read(name)


def new_student(cfg: Config, found: weights.Weights | None, classes: list[str]) -> RTDETR:
    student = RTDETR.from_weights(found, classes, cfg.model) if found else RTDETR(cfg.model, classes)
    student.size, student.tile = cfg.shape, cfg.tile
    return student


def carried_over(found: weights.Weights, classes: list[str]) -> str:
    known = found.rows(classes)
    kept, fresh = ([repr(name) for i, name in enumerate(classes) if (i in known) == kind] for kind in (True, False))
    return f"classes carried over from {found.name}: {', '.join(kept) or 'none'}; new: {', '.join(fresh) or 'none'}"


def saved_student(cfg: Config, saved: dict[str, Any], classes: list[str]) -> RTDETR:
    """An empty model for `checkpoint.restore` to fill, if the checkpoint suits this run."""
    about = saved["detector"]
    if (Spec(**about["spec"]), about["classes"]) != (SPECS[cfg.model], classes):
        raise ValueError(f"{saved['file']} has another --model, or other classes: {', '.join(about['classes'])}")
    if saved["step"] > cfg.steps:
        raise ValueError(f"{saved['file']} is at step {saved['step']}, past this run's end at {cfg.steps}")
    return RTDETR(cfg.model, classes, cfg.shape, about["eps"], cfg.tile, about.get("threshold", 0.5))


def check_same_data(saved: dict[str, Any], digests: dict[str, str]) -> None:
    if changed := [what for what, was in saved["data"].items() if digests.get(what) != was]:
        raise ValueError(
            f"the {' and the '.join(changed)} have changed since {saved['file']}: "
            "to go on regardless, --start-from it in a new --out"
        )


def freeze(student: RTDETR, cfg: Config) -> RTDETR:
    """A pretrained backbone keeps its stem and its norms. RT-DETR's recipe does so too, except for R18 and R34."""
    if cfg.weights != "none" and isinstance(student.backbone, Backbone):  # a DINOv2 is frozen whole
        student.backbone.stem.requires_grad_(False)
        student.freeze_norms(student.backbone)
    if cfg.freeze_norms:
        student.freeze_norms(student)
    return student
