"""Time our training step and our Detector beside the same on Ultralytics: 640x640, 8 classes, about 18 boxes an image.

Contenders run one after another on the same batches, each in its own process, so that each has the whole memory.
--host is for a null CUDA driver, whose kernels do nothing: it gives Python's share of a step, not a GPU's time.
"""

import argparse
import ctypes
import json
import multiprocessing
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import peer
from rtdetr import RTDETR, Doubts, Targets
from rtdetr.weights import Weights
from ssrt.data.loader import Annotations, Batch
from ssrt.predict import Detector
from ssrt.run.optim import Optimizer
from ssrt.run.settings import configure
from ssrt.run.start import freeze
from ssrt.system.device import pick_device
from train import SSRT, make_step

TASKS = {  # batch size, and who takes part; the first is what the others are compared with
    "step": (2, ("peer_tuned", "peer_default", "ssrt", "plus_teacher")),
    "source": (16, ("peer_default", "source")),
    "inference": (1, ("peer", "detector")),
}
# CAP's gates are open, since an untrained teacher would pass none. The peer has no second view for DAM to encode.
OURS: dict[str, dict[str, Any]] = {
    "ssrt": {"tau_cls": (0, 0), "tau_box": (0, 0), "tau_q": 0, "weak_strong": False},
    "plus_teacher": {"method": "plus", "teacher": "cached"},
    "source": {"method": "source"},
}
SLOTS = 96  # about as many boxes as the fullest street scenes have


def launches() -> int:
    """Kernel launches and library calls so far, as the null driver counts them."""
    return sum(ctypes.c_long.in_dll(ctypes.CDLL(None), name).value for name in ("launches", "library_calls"))


def random_batch(number: int, size: int, adapting: bool, device: torch.device) -> Batch:
    torch.manual_seed(number)
    source, target = (
        torch.randint(256, (2, size, 40, 40, 3), dtype=torch.uint8)
        .repeat_interleave(16, 2)
        .repeat_interleave(16, 3)
        .to(device)
    )
    boxes = torch.cat([0.2 + 0.6 * torch.rand(size, SLOTS, 2), 0.02 + 0.2 * torch.rand(size, SLOTS, 2)], -1)
    targets = boxes, torch.randint(8, (size, SLOTS)), torch.arange(SLOTS) < torch.randint(6, 31, (size, 1))
    labels = Targets(*(t.to(device) for t in targets))
    none = torch.zeros_like(labels.mask[:, :4])
    truth = Annotations(labels, Doubts(labels.boxes[:, :4], labels.labels[:, :4], none.float(), none))
    return Batch(source, truth, target if adapting else None, adapting)


def calibrated(model: Any, device: torch.device) -> Any:
    """Random weights with true norm statistics, so that activations neither die nor explode once these are frozen."""
    norms = {m: m.momentum for m in model.modules() if isinstance(m, nn.BatchNorm2d)}
    for norm in norms:
        norm.momentum = 1.0
    with torch.no_grad():
        model.train()(random_batch(0, 2, False, device).source[:, :320, :320].permute(0, 3, 1, 2) / 255)
    for norm, momentum in norms.items():
        norm.momentum = momentum
    return model


def contender(task: str, name: str, device: torch.device, args: argparse.Namespace) -> Callable[[Batch], Any]:
    if name not in ("peer_default", "peer", "detector"):
        pick_device(str(device))  # the allocator and cuDNN settings that our commands make
    if name.startswith("peer"):
        theirs = calibrated(peer.build(device), device)
        if task != "inference":
            tuned = name == "peer_tuned"
            return peer.training_step(theirs, device, tuned, tuned and args.peer_compile, args.host)
        theirs = theirs.eval().fuse(verbose=False)  # its bare network, without its predictor's resizing and results
        return torch.no_grad()(lambda x: theirs(x.source.to(device).permute(0, 3, 1, 2).contiguous() / 255)[0].cpu())

    model = calibrated(RTDETR(args.model, list("abcdefgh")).to(device), device).to(memory_format=torch.channels_last)
    if task == "inference":
        detector = Detector(Weights("random", model.state_dict(), model.spec, model.classes))
        return lambda batch: detector(batch.source[0].numpy())
    speed = {"compile": args.compile, "cuda_graphs": args.cuda_graphs}
    cfg = configure(model=args.model, batch_size=TASKS[task][0], steps=1000, burn_in=0, **OURS[name], **speed)
    learner = SSRT(cfg, freeze(model, cfg), torch.arange(1, 9) * 100, images=200)
    step = make_step(learner, Optimizer(learner, cfg))

    def with_labeller(batch: Batch) -> Batch:
        """As many labels as the source has, and a doubt for each of a labeller's 300 queries."""
        labels = batch.truth.labels
        boxes, classes = labels.take(torch.arange(300, device=device).expand(len(labels.mask), -1) % SLOTS)
        return batch._replace(pseudo=Annotations(labels, Doubts(boxes, classes, boxes[..., 2], classes < 0)))

    return lambda batch: step(with_labeller(batch) if cfg.teacher else batch, 100)[0]


def measure(task: str, name: str, device: torch.device, args: argparse.Namespace) -> dict[str, Any]:
    run, times, counts = contender(task, name, device, args), [], []
    synchronize, inference = torch.get_device_module(device).synchronize, task == "inference"
    for number in range(args.warmup + args.rounds * (4 if inference else 1)):
        batch = random_batch(number, TASKS[task][0], task == "step", torch.device("cpu") if inference else device)
        synchronize()
        before, began = args.host and launches(), time.perf_counter()
        result = run(batch)
        synchronize()
        times.append(time.perf_counter() - began)
        counts.append(args.host and launches() - before)
        if name in OURS and not args.host:
            assert result["sound"] and result.get("loss_target", 1) > 0
    times, cpu_peak = times[args.warmup :], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_reserved() if device.type == "cuda" else cpu_peak
    measured = {"s": statistics.median(times), "range_s": [min(times), max(times)], "peak_gb": peak / 1e9}
    return measured | ({"launches": counts[-1]} if args.host else {})


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, help="default: all on a GPU, or step and inference")
    parser.add_argument("--model", default="l", help="ours; the peer's is always l")
    parser.add_argument("--host", action="store_true")
    parser.add_argument("--warmup", type=int, default=5 if gpu else 1)
    parser.add_argument("--rounds", type=int, default=30 if gpu else 3)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=False)
    parser.add_argument("--peer-compile", action=argparse.BooleanOptionalAction, default=False)
    parser.add_argument("--cuda-graphs", action=argparse.BooleanOptionalAction, default=gpu)
    args = parser.parse_args()

    device = torch.device("cuda" if gpu else "cpu")
    hardware = torch.cuda.get_device_name() if gpu else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    results: dict[str, Any] = {"device": "none: host time only" if args.host else hardware, "torch": torch.__version__}
    results |= {name: getattr(args, name) for name in ("model", "compile", "peer_compile", "cuda_graphs")}
    print(f"device: {results['device']}")
    for task in args.tasks or (TASKS if gpu and not args.host else ["step", "inference"]):
        names, results[task] = TASKS[task][1], {}
        for name in names:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[task][name] = result = process.submit(measure, task, name, device, args).result()
            line = f"{task:10}{name:13}{result['s']:9.4f} s {results[task][names[0]]['s'] / result['s']:6.2f}x"
            print(line, f"{result['peak_gb']:5.1f} GB", *[f"{result.get('launches')} launches"] * args.host, flush=True)
            if args.json:
                args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
