"""Everything around the step: the run's start, its batches, logs, scores, checkpoints and signals."""

import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from rtdetr import RTDETR, SPECS

from ..config import parse_flags
from ..data.cache import Pixels
from ..data.loader import Batch, Domain, Loader
from ..labeller import cached_labels
from ..scoring import metrics
from ..system.console import say
from ..system.device import pick_device
from ..system.processes import all_sum, join_processes, processes, rank
from ..teacher import Teaching
from . import checkpoint, folder, prepare, settings, start
from .log import Log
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

        # Quick checks first, then the slow indexing and decoding.
        found = prepare.find_data(cfg)
        weights = None if self.saved else start.find_weights(cfg)
        if weights and not earlier and given.get("weights", "coco") not in ("coco", "imagenet"):  # a file, or a Hub id
            cfg = settings.settle(given, settings.of_weights(weights))
        source, target, self.val, groups = data = prepare.load_data(cfg, *found)
        say(data.account(SPECS[cfg.model].queries))
        if cfg.tgt and not self.val:
            say(f"{cfg.tgt} has no labelled val split, so this run is not scored")
        self.counts, self.images = torch.from_numpy(source.counts), len(source)
        cfg = settings.schedule(cfg, len(source))
        self.cfg = settings.suit(cfg, device, self.step)

        pseudo, labeller = None, ""
        if cfg.teacher and target:
            pseudo, labeller = cached_labels(cfg.teacher, source, target, groups, device)

        torch.manual_seed(cfg.seed)
        if self.saved:
            student = start.saved_student(cfg, self.saved, source.classes)
        else:
            student = start.new_student(cfg, weights, source.classes)
        if weights and weights.spec:
            say(start.carried_over(weights, source.classes))
        self.student = start.freeze(student, cfg).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        domains = Domain(source, cfg.src_fake), Domain(target, cfg.tgt_fake, pseudo) if target else None
        self.loader = Loader(*domains, cfg.shape, cfg.batch_size, cfg.seed, cfg.burn_in, cfg.early_fake, device)
        self.val_pixels = Pixels(self.val.paths, cfg.shape) if self.val else None
        self.digests = data.digests(self.loader, labeller)
        if self.saved:
            start.check_same_data(self.saved, self.digests)

        if self.leader:
            self.enter_context(folder.claim(cfg))
        say(f"{cfg.method} on {device}: steps {self.step:,} to {cfg.steps:,}, into {self.out}")
        self.log = self.enter_context(Log(self.out if self.leader else None, cfg, source.classes, self.step))

    def __enter__(self) -> Self:
        for number in signal.Signals:
            # A signal that is being ignored, as nohup does with a hang-up, stays so.
            ignored = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
            if number.name in ("SIGINT", "SIGTERM", "SIGHUP") and not ignored:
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
                checkpoint.save(self.out / name, self.state, cfg, self.step, self.digests)
            self.log.draw(teaching)
        if stop and self.step < cfg.steps:
            say(f"stopped and saved at step {self.step}; continue with --resume")
            sys.exit(128 + (self.signal or signal.SIGTERM))
