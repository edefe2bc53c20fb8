"""Everything around the step: the run's folder, its batches, logs, scores, checkpoints and signals."""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Self

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from rtdetr import RTDETR

from ..config import Config, parse_flags
from ..data.cache import Pixels
from ..data.loader import Batch, Domain, Loader
from ..scoring import metrics
from ..system.device import pick_device
from ..system.files import atomic
from ..system.processes import all_sum, join_processes, processes, rank
from ..system.version import provenance
from . import checkpoint, prepare, settings, start
from .log import Log, Teaching
from .optim import Optimizer


class Run(ExitStack):
    def __init__(self, argv: list[str] | None) -> None:
        super().__init__()
        given = settings.located(parse_flags(argv))
        earlier = settings.resumed(given)
        self.saved = start.find_checkpoint(given["out"], ((earlier or {}) | given).get("start_from", ""))
        cfg = settings.settle(given, earlier or (settings.branched(given, self.saved) if self.saved else {}))
        device = pick_device(cfg.device)
        join_processes(device)
        all_sum(torch.zeros(()))  # every process has looked at the folder before one writes to it
        self.out, self.leader, self.signal = Path(cfg.out), rank() == 0, 0
        self.step = self.saved["step"] if self.saved else 0

        found = prepare.find_data(cfg)
        weights = None if self.saved else start.find_weights(cfg)  # quick checks first, then the slow indexing
        source, target, self.val = data = prepare.load_data(cfg, *found)
        self.counts, self.data_digest = torch.from_numpy(source.counts), data.digest()
        cfg = settings.schedule(cfg, len(source))
        self.cfg = settings.suit(cfg, device, self.step)

        torch.manual_seed(cfg.seed)
        if self.saved:
            student = start.saved_student(cfg, self.saved, data, self.data_digest)
        else:
            student = start.new_student(cfg, weights, data)
        self.student = start.freeze(student, cfg).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        domains = Domain(source, cfg.src_fake), Domain(target, cfg.tgt_fake) if target else None
        self.loader = Loader(*domains, cfg.shape, cfg.batch_size, cfg.seed, cfg.burn_in, cfg.early_fake, device)
        self.val_pixels = Pixels(self.val.paths, cfg.shape) if self.val else None
        if self.leader:
            self.claim_folder(cfg)
        self.log = self.enter_context(Log(self.out if self.leader else None, cfg, source.classes, self.step))
        self.log.say(
            f"{cfg.method} on {device}: {len(source):,} source and {len(target or ()):,} target images, "
            f"{len(source.classes)} classes, steps {self.step:,} to {cfg.steps:,}, into {self.out}"
        )
        if cfg.tgt and not self.val:
            self.log.say(f"{cfg.tgt} has no labelled val split, so this run is not scored")

    def claim_folder(self, cfg: Config) -> None:
        self.out.mkdir(parents=True, exist_ok=True)
        try:
            self.enter_context(FileLock(self.out / ".lock", timeout=0))
        except Timeout as error:
            raise FileExistsError(f"another process is training in {self.out}") from error
        if not (self.out / "config.json").exists():
            with atomic(self.out / "config.json") as stream:
                stream.write(json.dumps(asdict(cfg) | provenance(), indent=1).encode())
        elif not cfg.resume:
            raise FileExistsError(f"another run has just taken {self.out}: choose another --out")

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM):
            self.callback(signal.signal, number, signal.signal(number, self.stop_soon))
        return self

    def stop_soon(self, number: int, frame: object) -> None:
        """Finish the step, save, and leave. A second Ctrl-C leaves at once."""
        if self.signal == number == signal.SIGINT and processes() == 1:
            raise KeyboardInterrupt
        self.signal = number

    def restore(self, model: nn.Module, teacher: RTDETR, optimizer: Optimizer) -> None:
        """These three are the run's state: filled from a checkpoint if there is one, and saved from now on."""
        self.state = checkpoint.State(model, teacher, optimizer)
        if self.saved:
            checkpoint.restore(self.saved, self.state)
            self.saved = None

    def batches(self) -> Iterator[tuple[int, Batch]]:
        for batch in self.loader.batches(self.step, self.cfg.steps):
            # Seeding each step afresh makes the random state a function of the step, like the data order.
            torch.manual_seed(np.random.SeedSequence([self.cfg.seed, self.step, rank()]).generate_state(1)[0])
            yield self.step, batch

    def record(self, stats: dict[str, Tensor], teaching: Teaching | None) -> None:
        cfg = self.cfg
        self.step += 1
        self.log.add(stats)
        stop = int(all_sum(torch.tensor(self.signal)))  # on the CPU; all processes stop at the same step

        def due(every: int) -> bool:
            return self.step % every == 0 or self.step in (cfg.burn_in, cfg.steps)

        scores = None
        if self.leader and self.val and self.val_pixels and due(cfg.eval_every):
            scores = metrics.score(metrics.detect_all(self.state.teacher, self.val_pixels, self.val), self.val)
        if due(cfg.log_every) or due(cfg.eval_every):
            self.log.write(self.step, scores)
        if self.leader and (due(cfg.save_every) or stop):
            branching_point = self.step == cfg.burn_in < cfg.steps
            for name in ["burn-in.pt"] * branching_point + ["last.pt"]:
                checkpoint.save(self.out / name, self.state, cfg, self.step, self.data_digest)
            self.log.draw(teaching)
        if stop and self.step < cfg.steps:
            self.log.say(f"stopped and saved at step {self.step}; continue with --resume")
            sys.exit(128 + (self.signal or signal.SIGTERM))
