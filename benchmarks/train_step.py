"""Time our training step beside the same step on Ultralytics: model l, 640x640, 8 classes, about 18 boxes an image.

Each contender lives in its own process, so that it has its own peak memory and allocator settings.
After warming up they take turns, one step at a time, on the same batches.
"""

import argparse
import json
import multiprocessing
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import peer
from rtdetr import RTDETR, Doubts, Targets
from ssrt.data.loader import Annotations, Batch
from ssrt.run.optim import Optimizer
from ssrt.run.settings import configure
from ssrt.run.start import freeze
from ssrt.system.device import has_bfloat16, pick_device
from train import SSRT, make_step

TASKS = {  # batch size, and who takes part
    "step": (2, ("ours", "peer_default", "peer_tuned")),
    "step_frozen": (2, ("ours", "peer_frozen")),
    "source": (16, ("ours", "peer_default")),
    "inference": (1, ("ours", "peer")),
    "inference_float32": (1, ("ours", "peer")),
}
SLOTS = 96  # about as many boxes as the fullest street scenes have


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
    if name in ("ours", "peer_tuned", "peer_frozen"):
        pick_device(str(device))  # the allocator and cuDNN settings that our commands make
    if name == "ours":
        model = calibrated(RTDETR("l", list("abcdefgh")).to(device), device).to(memory_format=torch.channels_last)
    else:
        model = calibrated(peer.build(device), device)

    if task.startswith("inference"):
        detect = model.fuse().detect if name == "ours" else model.eval().fuse(verbose=False)
        mode = "reduce-overhead" if args.cuda_graphs else None
        detect = torch.compile(detect, fullgraph=True, mode=mode) if name == "ours" and args.compile else detect
        autocast = torch.autocast(device.type, torch.bfloat16, enabled=task == "inference" and has_bfloat16(device))
        return torch.no_grad()(autocast(lambda batch: detect(batch.source.permute(0, 3, 1, 2).contiguous() / 255)))
    if name != "ours":
        tuned = name != "peer_default"
        return peer.training_step(model, device, tuned, name == "peer_frozen", tuned and args.peer_compile)
    # CAP's gates are open, since an untrained teacher would pass none of them.
    settings = {
        "tau_cls": (0, 0),
        "tau_box": (0, 0),
        "tau_q": 0,
        "weak_strong": False,  # the peer has no second view for DAM to encode
        "compile": args.compile,
        "cuda_graphs": args.cuda_graphs,
    }
    cfg = configure(model="l", batch_size=TASKS[task][0], steps=1000, burn_in=0, **settings)
    learner = SSRT(cfg, freeze(model, cfg), torch.arange(1, 9) * 100, images=200)
    step = make_step(learner, Optimizer(learner, cfg))
    return lambda batch: step(batch, 100)[0]


class Worker:
    """What a contender's process holds between turns."""

    run: Callable[[Batch], Any]
    device: torch.device
    task: str


def start(task: str, name: str, device: torch.device, args: argparse.Namespace) -> None:
    Worker.run, Worker.device, Worker.task = contender(task, name, device, args), device, task


def turn(number: int) -> dict[str, float]:
    device = Worker.device
    batch = random_batch(number, TASKS[Worker.task][0], Worker.task.startswith("step"), device)
    torch.get_device_module(device).synchronize()
    began = time.perf_counter()
    result = Worker.run(batch)
    torch.get_device_module(device).synchronize()
    measured = {"s": time.perf_counter() - began}
    cpu_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    measured["peak_gb"] = (torch.cuda.max_memory_reserved() if device.type == "cuda" else cpu_peak) / 1e9
    if isinstance(result, dict) and "kept" in result:
        assert result["sound"] and result["loss_target"] > 0
        measured["pseudo_labels"] = result["kept"].sum().item() / len(batch.source)
    return measured


def floor() -> dict[str, float]:
    """Our step's FLOPs, over the rate of a large matrix product."""
    Worker.run = contender("step", "ours", Worker.device, argparse.Namespace(compile=False, cuda_graphs=False))
    with FlopCounterMode(display=False) as counter:
        turn(0)
    n, device = 8192 if Worker.device.type == "cuda" else 2048, Worker.device
    x = torch.randn(n, n, device=device, dtype=torch.bfloat16 if has_bfloat16(device) else torch.float32)
    times = []
    for _ in range(20):
        began = time.perf_counter()
        (x @ x)[0, 0].item()
        times.append(time.perf_counter() - began)
    flops, rate = counter.get_total_flops(), 2 * n**3 / min(times)
    return {"tflop": flops / 1e12, "matmul_tflop_per_s": rate / 1e12, "floor_s": flops / rate}


def race(task: str, device: torch.device, args: argparse.Namespace) -> dict[str, Any]:
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {
            name: stack.enter_context(ProcessPoolExecutor(1, spawn, start, (task, name, device, args)))
            for name in TASKS[task][1]
        }
        for number in range(args.warmup):  # all at once, since compiling is mostly one thread's work
            for future in [pool.submit(turn, number) for pool in pools.values()]:
                future.result()
        rounds = range(args.warmup, args.warmup + args.rounds * (4 if task.startswith("inference") else 1))
        turns = [{name: pool.submit(turn, number).result() for name, pool in pools.items()} for number in rounds]
        result: dict[str, Any] = pools["ours"].submit(floor).result() if task == "step" else {}
    for name in pools:
        result |= {f"{name}_{key}": statistics.median(t[name][key] for t in turns) for key in turns[0][name]}
        result[f"{name}_peak_gb"] = turns[-1][name]["peak_gb"]
        result[f"{name}_range_s"] = [f(t[name]["s"] for t in turns) for f in (min, max)]
    return result


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument(
        "--tasks", nargs="+", choices=TASKS, default=["step", "source", "inference"] if gpu else ["step", "inference"]
    )
    parser.add_argument("--warmup", type=int, default=5 if gpu else 2)
    parser.add_argument("--rounds", type=int, default=30 if gpu else 5)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=False)
    parser.add_argument("--peer-compile", action=argparse.BooleanOptionalAction, default=gpu)
    parser.add_argument("--cuda-graphs", action=argparse.BooleanOptionalAction, default=gpu)
    args = parser.parse_args()

    device = torch.device("cuda" if gpu else "cpu")
    name = torch.cuda.get_device_name() if gpu else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    results = {"device": name, "torch": torch.__version__, "compile": args.compile, "peer_compile": args.peer_compile}
    for task in args.tasks:
        result = race(task, device, args)
        results |= result if task == "step" else {task: result}
        for who in TASKS[task][1]:
            seconds, peak = result[f"{who}_s"], result[f"{who}_peak_gb"]
            print(
                f"{task:18}{who:13}{seconds:9.4f} s {seconds / result['ours_s']:6.2f}x {peak:6.1f} GB",
                flush=True,
            )
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
