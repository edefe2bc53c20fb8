"""Everything around the step: the run's folder, its batches, logs, scores, checkpoints and signals."""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from rtdetr import RTDETR

from . import checkpoint, metrics, prepare, runtime, start
from .config import Config, parse_flags
from .data.cache import Pixels
from .data.loader import Batch, Loader
from .files import atomic
from .optim import Optimizer
from .report import Report, Teaching


def suited(cfg: Config, device: torch.device, steps_left: int) -> Config:
    """With the defaults that depend on the device."""
    worth_it = cfg.cuda_graphs or runtime.worth_compiling(device, steps_left)
    return replace(
        cfg,
        compile=worth_it if cfg.compile is None else cfg.compile,
        save_every=cfg.save_every or (2500 if device.type == "cuda" else 500),
    )


class Run(ExitStack):
    def __init__(self, argv: list[str] | None) -> None:
        super().__init__()
        cfg = prepare.settle(parse_flags(argv))
        device = runtime.pick_device(cfg.device)
        runtime.join_processes(device)
        runtime.total(torch.zeros(()))  # every process has looked at the folder before one writes to it
        self.out, self.leader, self.signal = Path(cfg.out), runtime.rank() == 0, 0

        self.saved = start.find_checkpoint(cfg)
        self.step = self.saved["step"] if self.saved else 0
        found = prepare.find_data(cfg)
        weights = None if self.saved else start.find_weights(cfg)  # quick checks first, then the slow indexing
        source, target, self.val = data = prepare.load_data(cfg, *found)
        self.counts, self.data_digest = torch.from_numpy(source.counts), data.digest()

        torch.manual_seed(cfg.seed)
        student = start.saved_student(cfg, self.saved, data) if self.saved else start.new_student(cfg, weights, data)
        self.student = start.freeze(student, cfg).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        cfg = start.schedule(cfg, self.saved, len(source))
        self.cfg = suited(cfg, device, cfg.steps - self.step)  # not what config.json gets: a run may change device
        self.loader = Loader(cfg, source, target, device)
        self.val_pixels = Pixels(self.val.paths, cfg.shape) if self.val else None
        if self.leader:
            self.claim_folder(asdict(cfg))
        self.report = self.enter_context(Report(self.out if self.leader else None, cfg, source.classes, self.step))
        self.report.say(
            f"{cfg.method} on {device}: {len(source):,} source and {len(target or ()):,} target images, "
            f"{len(source.classes)} classes, steps {self.step:,} to {cfg.steps:,}, into {self.out}"
        )
        if cfg.tgt and not self.val:
            self.report.say(f"{cfg.tgt} has no labelled val split, so this run is not scored")

    def claim_folder(self, settings: dict[str, Any]) -> None:
        self.out.mkdir(parents=True, exist_ok=True)
        try:
            self.enter_context(FileLock(self.out / ".lock", timeout=0))
        except Timeout as error:
            raise FileExistsError(f"another process is training in {self.out}") from error
        if not (self.out / "config.json").exists():
            with atomic(self.out / "config.json") as stream:
                stream.write(json.dumps(settings, indent=1).encode())
        elif not settings["resume"]:
            raise FileExistsError(f"another run has just taken {self.out}: choose another --out")

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM):
            self.callback(signal.signal, number, signal.signal(number, self.stop_soon))
        return self

    def stop_soon(self, number: int, frame: object) -> None:
        """Finish the step, save, and leave. A second Ctrl-C leaves at once."""
        if self.signal == number == signal.SIGINT and runtime.processes() == 1:
            raise KeyboardInterrupt
        self.signal = number

    def restore(self, model: nn.Module, teacher: RTDETR, optimizer: Optimizer) -> None:
        """These three are the run's state: filled from a checkpoint if there is one, and saved from now on."""
        self.state = checkpoint.State(model, teacher, optimizer)
        if self.saved:
            checkpoint.restore(self.saved, self.state)
            self.saved = None

    def batches(self) -> Iterator[tuple[int, Batch]]:
        for batch in self.loader.batches(self.step):
            # Seeding each step afresh makes the random state a function of the step, like the data order.
            torch.manual_seed(np.random.SeedSequence([self.cfg.seed, self.step, runtime.rank()]).generate_state(1)[0])
            yield self.step, batch

    def record(self, stats: dict[str, Tensor], teaching: Teaching | None) -> None:
        cfg = self.cfg
        self.step += 1
        self.report.add(stats)
        stop = int(runtime.total(torch.tensor(self.signal)))  # on the CPU; all processes stop at the same step

        def due(every: int) -> bool:
            return self.step % every == 0 or self.step in (cfg.burn_in, cfg.steps)

        scores = None
        if self.leader and self.val and self.val_pixels and due(cfg.eval_every):
            scores = metrics.score(metrics.detect_all(self.state.teacher, self.val_pixels, self.val), self.val)
        if due(cfg.log_every) or due(cfg.eval_every):
            self.report.write(self.step, scores)
        if self.leader and (due(cfg.save_every) or stop):
            branching_point = self.step == cfg.burn_in < cfg.steps
            for name in ["burn-in.pt"] * branching_point + ["last.pt"]:
                checkpoint.save(self.out / name, self.state, cfg, self.step, self.data_digest)
            self.report.draw(teaching)
        if stop and self.step < cfg.steps:
            self.report.say(f"stopped and saved at step {self.step}; continue with --resume")
            sys.exit(128 + (self.signal or signal.SIGTERM))
