"""Time what surrounds the step, on generated data of the real benchmarks' size.

index   the first and second start on Cityscapes' 3,475 masks and on BDD100K's 70,000 frames in a 1.4 GB file
epoch   a whole train.py epoch from 2048x1024 PNGs, with a warm cache, against bare steps; and the start-up
eval    eval.py on 500 and on 5,000 such images
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.train_step import calibrated
from rtdetr import RTDETR
from ssrt.data.cityscapes import CLASSES
from ssrt.export import to_safetensors
from ssrt.run.optim import Optimizer
from ssrt.run.run import Run
from train import SSRT, make_step


def write_cityscapes(root: Path, **counts: int) -> None:
    """Hard links to one picture and one mask: the same work to read, and little disk."""
    root.mkdir()
    rng, ids = np.random.default_rng(0), np.full((1024, 2048), 7, np.uint16)
    for i, (x, y) in enumerate(rng.integers(0, [1900, 900], (18, 2))):
        ids[y : y + 90, x : x + 120] = list(CLASSES)[i % 8] * 1000 + i
    Image.fromarray(ids).save(root / "mask.png")
    smooth = np.asarray(
        Image.fromarray(rng.integers(0, 250, (32, 64, 3), np.uint8)).resize((2048, 1024), Image.Resampling.BILINEAR)
    )
    Image.fromarray(smooth + rng.integers(0, 3, smooth.shape, np.uint8)).save(
        root / "image.png"
    )  # about 2 MB, as real ones are
    kinds = {
        "gtFine": "gtFine_instanceIds",
        "leftImg8bit": "leftImg8bit",
        "leftImg8bit_foggy": "leftImg8bit_foggy_beta_0.02",
    }
    for split, count in counts.items():
        for folder, kind in kinds.items():
            (city := root / folder / split / "city").mkdir(parents=True)
            for i in range(count):
                (city / f"city_000000_{i:06}_{kind}.png").hardlink_to(
                    root / ("mask.png" if folder == "gtFine" else "image.png")
                )


def write_bdd(root: Path) -> None:
    (images := root / "images/100k/train").mkdir(parents=True)
    (labels := root / "labels").mkdir()
    attributes = {"occluded": False, "truncated": False, "trafficLightColor": "none"}
    cars = [
        {
            "category": "car",
            "attributes": attributes,
            "box2d": {"x1": 50.5 * i, "y1": 133.184488, "x2": 50.5 * i + 99, "y2": 210.875445},
        }
        for i in range(18)
    ]
    lanes = [
        {"category": "lane", "attributes": attributes, "poly2d": [{"vertices": [[503.674413, 373.137193]] * 5}]}
    ] * 9
    frame = json.dumps({"name": "NAME", "attributes": {"timeofday": "daytime"}, "labels": cars + lanes}, indent=6)
    with (labels / "bdd100k_labels_images_train.json").open("w") as file:
        for i in range(70_000):
            if i % 10_000 == 0:  # a file can have only so many links
                Image.new("RGB", (1280, 720)).save(picture := root / f"{i}.jpg")
            (images / f"{i:08}.jpg").hardlink_to(picture)
            file.write(("," if i else "[") + frame.replace("NAME", f"{i:08}.jpg"))
        file.write("]")
        print(f"BDD100K's labels: {file.tell() / 1e9:.2f} GB")


def timed(title: str, *arguments: object) -> None:
    """A new Python process, from launch to exit."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    print(f"{title}: {time.perf_counter() - began:.1f} s, peak {usage.ru_maxrss / 1e6:.1f} GB", flush=True)


def index(folder: Path) -> None:
    write_cityscapes(folder / "cityscapes", train=3475)
    write_bdd(folder / "bdd100k")
    code = "import sys; from ssrt.data import catalog, index; index.load(catalog.find(*sys.argv[1:]), 'train')"
    for name in ("cityscapes", "bdd100k"):
        for start in ("first", "second"):
            timed(f"{name}, {start} start", "-c", code, name, folder / name)


def epoch(folder: Path, model: str, size: str, weights: Path) -> None:
    gpu = torch.cuda.is_available()
    write_cityscapes(folder / "epoch", train=2975 if gpu else 12)
    flags = f"--src cityscapes --tgt foggy --model {model} --size {size} --burn-in 0".split()
    flags += ["--tau-cls", "0", "0", "--tau-box", "0", "0", "--tau-q", "0"]  # so that pseudo-labels flow
    flags += ["--data-root", str(folder / "epoch"), "--weights", str(weights)]
    for start in ("cold", "warm"):
        timed(
            f"start-up to the first step, {start} cache",
            "-c",
            "import sys; from train import Run; Run(sys.argv[1:])",
            *flags,
            "--out",
            folder / start,
        )

    with Run([*flags, "--epochs", "1", "--out", str(folder / "run")]) as run:
        learner = SSRT(run.cfg, run.student, run.counts, run.images)
        optimizer = Optimizer(learner, run.cfg)
        run.restore(learner, learner.ema.teacher, optimizer)
        step, (_, first) = make_step(learner, optimizer), next(run.batches())

        def bare(steps: int) -> float:
            began = time.perf_counter()
            [step(first, 0) for _ in range(steps)][-1][0]["loss"].item()
            return (time.perf_counter() - began) / steps

        bare(3)  # warms up
        before, began = bare(100 if gpu else 2), time.perf_counter()
        for number, batch in run.batches():  # train.py's loop, with its logs, checkpoints and pictures
            run.record(*step(batch, number))
        whole, alone = (time.perf_counter() - began) / run.cfg.steps, (before + bare(100 if gpu else 2)) / 2
    print(
        f"epoch of {run.cfg.steps} steps: {whole:.4f} s a step, bare {alone:.4f} s, {100 * (whole / alone - 1):+.1f}%"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["index", "epoch", "eval"])
    parser.add_argument("--model", default="l")
    parser.add_argument("--size", default="640")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["SSRT_CACHE"] = str(folder / "cache")
        model = calibrated(RTDETR(args.model, list(CLASSES.values())), torch.device("cpu"))
        (weights := folder / "random.safetensors").write_bytes(to_safetensors(model))
        if "index" in args.parts:
            index(folder)
        if "epoch" in args.parts:
            epoch(folder, args.model, args.size, weights)
        for count in (500, 5000) if "eval" in args.parts else ():
            write_cityscapes(folder / str(count), val=count)
            timed(f"eval.py on {count} images", "eval.py", weights, "--data", folder / str(count), "--size", args.size)


if __name__ == "__main__":
    main()
