"""Everything around the step: the run's start, its batches, logs, scores, checkpoints and signals."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rtdetr import RTDETR, SPECS

from ..config import parse_flags
from ..data import mixing, tiles
from ..data.cache import Pixels
from ..data.loader import Batch, Domain, Loader
from ..labeller import cached_labels
from ..scoring import inference, metrics, threshold
from ..system.console import say
from ..system.device import pick_device
from ..system.processes import all_sum, join_processes, processes, rank
from ..teacher import Teaching
from . import checkpoint, cost, folder, prepare, settings, start
from .log import Log
from .optim import Optimizer

SAMPLE = 500  # source images on which the threshold is chosen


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

        # Quick checks first, then the slow indexing.
        found = prepare.find_data(cfg)
        weights = None if self.saved else start.find_weights(cfg)
        if weights and not earlier and given.get("weights", "coco") not in ("coco", "imagenet"):  # a file, or a Hub id
            cfg = settings.settle(given, settings.of_weights(weights, given))
        self.data = data = prepare.load_data(cfg, *found)
        say(data.account(cfg, SPECS[cfg.model].queries))
        source, draws = data.training_source(cfg.tile)
        self.counts, self.images = torch.from_numpy(source.counts), len(source)
        self.settled = cfg = settings.schedule(cfg, len(source))  # as config.json keeps it
        self.cfg = settings.suit(cfg, device, self.step)

        pseudo, self.labeller = None, ""
        if cfg.teacher and data.target:
            frames = mixing.mix(data.sources), data.target
            pseudo, self.labeller = cached_labels(cfg.teacher, *frames, data.groups, cfg.tile, device)

        torch.manual_seed(cfg.seed)
        if self.saved:
            student = start.saved_student(cfg, self.saved, source.classes)
        else:
            student = start.new_student(cfg, weights, source.classes)
        if weights and weights.spec:
            say(start.carried_over(weights, source.classes))
        self.student = start.freeze(student, cfg).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        target = Domain(tiles.cut(data.target, cfg.tile), cfg.tgt_fake, pseudo) if data.target else None
        domains = Domain(source, cfg.src_fake, draws=draws), target
        self.loader = Loader(*domains, cfg.shape, cfg.batch_size, cfg.seed, cfg.burn_in, cfg.early_fake, device)
        if self.saved and self.saved["own"]:
            start.check_same_data(self.saved, self.digests)

        say(f"{cfg.method} on {device}: steps {self.step:,} to {cfg.steps:,}, into {self.out}")
        self.history = Path(self.saved["file"]).parent if self.saved else self.out  # a branch keeps its burn-in's rows

    @cached_property
    def digests(self) -> dict[str, str]:
        """Lazy, since it needs the images decoded."""
        return prepare.digests(self.loader, self.labeller)

    def catch_signals(self) -> None:
        """Python lets only the main thread do so."""
        for number in signal.Signals if threading.current_thread() is threading.main_thread() else ():
            # A signal that is being ignored, as nohup does with a hang-up, stays so.
            ignored = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
            if number.name in ("SIGINT", "SIGTERM", "SIGHUP") and not ignored:
                self.callback(signal.signal, number, signal.signal(number, self.stop_soon))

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

    def rehearse(self, step: Callable[[Batch, int], Any]) -> None:
        if self.cfg.steps - self.step >= cost.WORTH_IT:
            say(cost.rehearse(step, self.state, self.loader, self.cfg, self.step))

    def decode(self) -> None:
        """Everything that the run will read, so that a damaged image stops it now and not hours later."""
        val, held_out, source = self.data.val, self.data.source_val, self.loader.source.data
        self.sample = source, self.loader.views[0][0], source.spread(SAMPLE)
        if self.leader and held_out:
            held_out = tiles.cut(held_out, self.cfg.tile)
            held_out = held_out.subset(held_out.spread(SAMPLE))
            self.sample = held_out, Pixels(held_out.paths, self.cfg.shape, held_out.windows), held_out.spread(SAMPLE)
        self.val_pixels = inference.cached_inputs(self.student, val) if self.leader and val else None

    def batches(self) -> Iterator[tuple[int, Batch]]:
        self.decode()
        if self.leader:
            self.enter_context(folder.claim(self.settled))
        out, source = self.out if self.leader else None, self.loader.source.data
        self.log = self.enter_context(Log(out, self.cfg, source, self.step, self.history))
        self.log.begin(self.loader)
        self.catch_signals()
        for batch in self.loader.batches(self.step, self.cfg.steps):
            # Seeding each step afresh makes the random state a function of the step, like the data order.
            torch.manual_seed(np.random.SeedSequence([self.cfg.seed, self.step, rank()]).generate_state(1)[0])
            yield self.step, batch

    def record(self, stats: dict[str, Tensor], teaching: Teaching | None) -> None:
        cfg, teacher, val = self.cfg, self.state.teacher, self.data.val
        self.step += 1
        self.log.add(stats)
        stop = int(all_sum(torch.tensor(self.signal)))  # on the CPU; all processes stop at the same step

        def due(every: int) -> bool:
            return self.step % every == 0 or self.step in (cfg.burn_in, cfg.steps)

        scores = None
        if self.leader and due(cfg.eval_every):
            teacher.threshold = threshold.choose(teacher, *self.sample)
            if val:
                scores = metrics.score(inference.detect_all(teacher, val, pixels=self.val_pixels), val)
        if due(cfg.log_every) or due(cfg.eval_every):
            self.log.write(self.step, scores)
        if self.leader and (due(cfg.save_every) or stop):
            branching_point = self.step == cfg.burn_in < cfg.steps
            for name in ["burn-in.pt"] * branching_point + ["last.pt"]:
                checkpoint.save(self.out / name, self.state, cfg, self.step, self.digests)
            self.log.draw(teaching)
        if self.step == cfg.steps:
            say(f"done: {self.out / 'last.pt'}, whose threshold is {teacher.threshold:.2f}")
        if stop and self.step < cfg.steps:
            say(f"stopped and saved at step {self.step}; continue with --resume")
            sys.exit(128 + (self.signal or signal.SIGTERM))
