"""A run's account of itself: the progress bar, metrics.jsonl, warnings and pictures."""

import json
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..cap import STAGES
from ..config import Config
from ..data.loader import Loader
from ..data.records import Dataset
from ..scoring import draw
from ..scoring.metrics import Scores, table
from ..style import translate
from ..system.console import say
from ..system.files import atomic
from ..system.processes import all_sum, processes
from ..teacher import Teaching

PATIENCE = 5  # non-finite steps in a row that end a run


def teaching_stats(teaching: Teaching, K: int) -> dict[str, Tensor]:
    """Sums over the batch, still on the device."""
    pseudo = teaching.pseudo
    classes = torch.arange(K, device=pseudo.mask.device)

    def per_class(labels: Tensor, mask: Tensor) -> Tensor:
        return ((labels[..., None] == classes) & mask[..., None]).sum((0, 1))  # (K,)

    stats = {
        "kept": per_class(pseudo.labels, pseudo.mask),
        "log_side": (pseudo.boxes[..., 2:].clamp(min=1e-4).log().mean(-1) * pseudo.mask).sum(),
        "quality": (pseudo.quality * pseudo.mask.sum(1)).sum(),
    }
    if teaching.candidates and pseudo.passed is not None:
        labels = teaching.candidates.logits.argmax(-1)
        stats |= {stage: per_class(labels, pseudo.passed > i) for i, stage in enumerate(STAGES[:-1])}
    return stats


def log_sides(data: Dataset) -> np.ndarray:
    """(K,): each class's mean logarithm of a box's side, as a share of the image's."""
    sides = np.log((data.boxes[:, 2:] - data.boxes[:, :2]) / data.sizes[data.image]).mean(1)
    return np.bincount(data.labels, sides * ~data.ignore, len(data.classes)) / data.counts.clip(1)


def scalars(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """{"ap50": {"car": 1}} -> ("ap50/car", 1)"""
    for name, value in row.items():
        if isinstance(value, dict):
            yield from scalars(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            yield prefix + name, value


class Log:
    def __init__(self, out: Path | None, cfg: Config, source: Dataset, step: int, history: Path) -> None:
        """Only the process that is given `out` prints and writes. The rows up to `step` are those in `history`."""
        self.out, self.cfg, self.classes, self.log_sides = out, cfg, source.classes, log_sides(source)
        self.window: list[dict[str, Tensor]] = []
        self.rows: list[dict[str, Any]] = []
        self.failures = 0
        if out:  # rows after the checkpoint will be written again, and a kill may have torn the last one
            log = history / "metrics.jsonl"
            whole = log.read_text().split("\n")[:-1] if log.exists() and (history / "config.json").exists() else []
            self.rows = [row for row in map(json.loads, whole) if row["step"] <= step]
            with atomic(out / "metrics.jsonl") as stream:
                stream.write("".join(json.dumps(row) + "\n" for row in self.rows).encode())
        self.board: Any = None
        if out and cfg.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(out / "tensorboard", purge_step=0)  # which hides any earlier attempt's rows
            for row in self.rows:
                self.to_board(row)
        self.step, self.bar = step, tqdm(disable=True)
        if not find_spec("matplotlib"):
            say("install matplotlib to get curves.png")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.bar.close()
        if self.board:
            self.board.close()

    def begin(self, loader: Loader) -> None:
        """Shows the source's fake views, which tell at a glance whether they suit this shift; and starts the bar."""
        cfg = self.cfg
        if self.out and (cfg.fake or cfg.early_fake):
            source, target = (loader.images(domain, 0).permute(0, 3, 1, 2) / 255 for domain in (0, 1))
            fake = source[:, 3:] if cfg.src_fake else translate(source, target[:, :3])
            draw.save(draw.fake_sheet(source[:, :3], fake), self.out / "fake-views.jpg", atomic)
        hidden = None if self.out else True
        self.bar = tqdm(total=cfg.steps, initial=self.step, disable=hidden, unit="step", dynamic_ncols=True)
        self.clock = time.perf_counter()

    def to_board(self, row: dict[str, Any]) -> None:
        for name, value in scalars(row):
            if self.board and name != "step":
                self.board.add_scalar(name, value, row["step"])

    def add(self, stats: dict[str, Tensor]) -> None:
        # A CUDA graph would overwrite its outputs in the next step.
        self.window.append({name: x.clone() for name, x in stats.items()} if self.cfg.cuda_graphs else stats)
        self.bar.update()

    def write(self, step: int, scores: Scores | None) -> None:
        """One row: means over the steps since the last. Here the logged values leave the device."""
        window, self.window = self.window, []
        sound = torch.stack([stats["sound"] for stats in window]).bool()
        for held in sound.tolist():
            self.failures = 0 if held else self.failures + 1
            if self.failures >= PATIENCE:
                losses = {name: x for name, x in window[-1].items() if name.startswith("loss_")}
                broken = [name for name, x in losses.items() if not x.isfinite()] or ["the gradient"]
                raise FloatingPointError(
                    f"{PATIENCE} steps in a row before step {step} were not finite ({', '.join(broken)}). "
                    "None reached the weights. Try a lower --lr, and check --weights"
                )
        row: dict[str, Any] = {"step": step, "skipped": int((~sound).sum())}
        row["seconds"], self.clock = time.perf_counter() - self.clock, time.perf_counter()
        if sound.any():
            names = [name for name in window[-1] if name != "sound"]
            mean = {
                n: (all_sum(torch.stack([s[n] for s in window])[sound].mean(0)) / processes()).tolist() for n in names
            }
            row |= {name: value for name, value in mean.items() if name not in (*STAGES, "quality", "log_side")}
            row |= self.pseudo_label_row(mean) if "kept" in mean else {}  # sums, which become rates
        row |= scores.as_json() if scores else {}
        self.rows.append(row)
        if not self.out:
            return
        with (self.out / "metrics.jsonl").open("a") as log:
            log.write(json.dumps(row) + "\n")
        self.to_board(row)
        shown = ("loss", "labels_per_image", "quality", "dam_changed")
        values = ", ".join(f"{name} {row[name]:.3g}" for name in shown if name in row)
        if self.bar.disable:  # the output is a file or a pipe, which gets a line for each row
            say(f"step {step:,} of {self.cfg.steps:,}: {values}")
        self.bar.set_postfix_str(values)
        self.warn(step)
        if scores:
            say(table({f"step {step}": scores}))

    def pseudo_label_row(self, mean: dict[str, Any]) -> dict[str, Any]:
        B, kept = self.cfg.batch_size, sum(mean["kept"])
        row: dict[str, Any] = {"labels_per_image": kept / B}
        if kept:  # the labels' side over that of the source's boxes of their classes
            row["label_size"] = float(np.exp((mean["log_side"] - self.log_sides @ mean["kept"]) / kept))
        row["funnel"] = {
            stage: {name: count / B for name, count in zip(self.classes, mean[stage], strict=True)}
            for stage in STAGES
            if stage in mean
        }
        if "trust" in mean:
            row["trust"] = dict(zip(self.classes, mean["trust"], strict=True))
        if self.cfg.cap:
            row["quality"] = mean["quality"] / (kept or 1)
            row["agreement"] = sum(mean["paired"]) / (sum(mean["confident"]) or 1)
        if self.cfg.dam:
            row["dam_changed"] = mean["dam_changed"] / (kept or 1)
        return row

    def warn(self, step: int) -> None:
        """Of a target branch that has had no label yet; ever more rarely."""
        cfg, counts = self.cfg, [row["labels_per_image"] for row in self.rows if "labels_per_image" in row]
        if "funnel" not in self.rows[-1] or any(counts) or not (len(counts).bit_count() == 1 or step == cfg.steps):
            return
        stage = next(name for name, count in self.rows[-1]["funnel"].items() if not any(count.values()))
        flag = {"confident": "--tau-cls", "paired": "--tau-box", "good": "--tau-q"}.get(stage, "--threshold")
        flag = "--tau-cls" if cfg.quota and stage != "paired" else flag
        advice = "Choose another --teacher" if cfg.teacher else f"Lengthen --burn-in or lower {flag}"
        say(f"warning: the target branch is empty: no pseudo-label since the burn-in. {advice}")

    def draw(self, teaching: Teaching | None) -> None:
        if self.out and teaching:
            sheet = draw.teaching_sheet(*teaching.target, teaching.candidates, teaching.pseudo, self.classes)
            draw.save(sheet, self.out / "pseudo-labels.jpg", atomic)
        if self.out and self.rows and find_spec("matplotlib"):
            from ..scoring.plots import curves

            with atomic(self.out / "curves.png") as stream:
                curves(self.rows, stream)
