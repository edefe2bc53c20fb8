"""Checkpoints: plain tensors and values, so they load with `weights_only=True`. docs/runs.md has the format."""

import io
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from rtdetr import RTDETR
from rtdetr.weights import FORMAT, check_format, load_file

from ..config import Config
from ..system.files import atomic
from ..system.version import provenance
from .optim import Optimizer

NAMES_AND_BOXES = "image names, labels or number of processes"


class State(NamedTuple):
    """All that changes as a run goes on."""

    model: nn.Module
    teacher: RTDETR
    optimizer: Optimizer


def tensors(state: State) -> dict[str, Any]:
    return {name: getattr(state, name).state_dict() for name in ("teacher", "model", "optimizer")}


def save(file: Path, state: State, cfg: Config, step: int, data: dict[str, str]) -> None:
    """The step and the seed stand for the schedule, the random state and the position in the data."""
    saved = {
        "format": FORMAT,
        "detector": state.teacher.description(),
        **tensors(state),
        "config": asdict(cfg),
        "step": step,
        "data": data,
        "code": provenance(),
    }
    torch.save(saved, contents := io.BytesIO())  # writing to a file itself, torch hides why a write failed
    try:
        with atomic(file) as stream:
            stream.write(contents.getbuffer())
    except OSError as error:
        raise OSError(
            f"cannot write {file}: {error.strerror}. Any earlier checkpoint is whole; --resume from it"
        ) from error


def load(file: Path) -> dict[str, Any]:
    saved = load_file(file)
    if not isinstance(saved, dict) or not {"format", "optimizer"} <= saved.keys():
        raise ValueError(f"{file} is not the checkpoint of a run; to start from plain weights, use --weights")
    check_format(saved, file)
    if saved["format"] == 1:  # which had one level for all classes, and one digest of the data
        model, classes = saved["model"], saved["detector"]["classes"]
        model["prototypes.level"] = model["prototypes.level"].repeat(len(classes))
        saved["data"] = {NAMES_AND_BOXES: saved["data"]}
    return saved | {"config": migrate_config(saved["config"])}


def migrate_config(settings: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had no quota, trained on hard labels, and left CUDA graphs off unless asked."""
    if "quota" in settings:
        return settings
    return settings | {"hard_labels": True, "quota": 0.0, "cuda_graphs": settings.get("cuda_graphs") or None}


def restore(saved: dict[str, Any], state: State) -> None:
    model, teacher, optimizer = state
    # Whatever lies beside the student is for training only, and a run that branches off another may add or drop it.
    heads = {key: saved["model"].get(key, fresh) for key, fresh in model.state_dict().items() if not of_student(key)}
    model.load_state_dict(heads | {key: value for key, value in saved["model"].items() if of_student(key)})
    teacher.load_state_dict(saved["teacher"])
    optimizer.load_state_dict(saved["optimizer"])


def of_student(key: str) -> bool:
    return key.startswith("student.")
