"""Where a run starts: at its own last checkpoint, at another run's, or at step 0 with pretrained weights."""

from pathlib import Path
from typing import Any

from rtdetr import RTDETR, SPECS, Spec, weights
from rtdetr.model import Backbone

from ..config import Config
from . import checkpoint
from .prepare import Data


def find_checkpoint(out: str, start_from: str) -> dict[str, Any] | None:
    """The checkpoint's contents, with its "file" and whether it is the run's "own"."""
    own = Path(out, "last.pt")
    file = own if own.exists() else start_from
    return checkpoint.load(Path(file)) | {"file": file, "own": file == own} if file else None


def find_weights(cfg: Config) -> Path | None:
    name = cfg.weights
    if name in ("coco", "imagenet"):
        if cfg.model not in (weights.COCO if name == "coco" else weights.IMAGENET):
            raise ValueError(f"--model {cfg.model} has no {name} weights")
        name = cfg.model if name == "coco" else weights.IMAGENET[cfg.model]
    return None if name == "none" else weights.find(name)


def new_student(cfg: Config, file: Path | None, data: Data) -> RTDETR:
    classes = data.source.classes
    student = RTDETR.from_pretrained(file, classes, cfg.model) if file else RTDETR(cfg.model, classes)
    student.size = cfg.shape
    return student


def saved_student(cfg: Config, saved: dict[str, Any], data: Data, digest: str) -> RTDETR:
    """An empty model for `checkpoint.restore` to fill, if the checkpoint suits this run."""
    about = saved["detector"]
    if (Spec(**about["spec"]), about["classes"]) != (SPECS[cfg.model], data.source.classes):
        raise ValueError(f"{saved['file']} has another --model, or other classes: {', '.join(about['classes'])}")
    if saved["own"] and saved["data"] != digest:
        raise ValueError(
            f"the images, the labels or the number of processes have changed since {saved['file']}: "
            "to go on regardless, --start-from it in a new --out"
        )
    if saved["step"] > cfg.steps:
        raise ValueError(f"{saved['file']} is at step {saved['step']}, past this run's end at {cfg.steps}")
    return RTDETR(cfg.model, about["classes"], cfg.shape, about["eps"])


def freeze(student: RTDETR, cfg: Config) -> RTDETR:
    """A pretrained backbone keeps its stem and its norms. RT-DETR's recipe does so too, except for R18 and R34."""
    if cfg.weights != "none" and isinstance(student.backbone, Backbone):  # a DINOv2 is frozen whole
        student.backbone.stem.requires_grad_(False)
        student.freeze_norms(student.backbone)
    if cfg.freeze_norms:
        student.freeze_norms(student)
    return student
