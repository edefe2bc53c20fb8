"""Time what surrounds the step, on generated data of the real benchmarks' size.

index   the first and second start on Cityscapes' 3,475 masks and on BDD100K's 70,000 frames in a 1.4 GB file
epoch   a whole train.py epoch from 2048x1024 PNGs, with a warm cache, against bare steps; and the start-up
detect  eval.py and ssrt.predict on 100 images each of three sizes

--host is for a null CUDA driver, as in train_step.py.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.train_step import calibrated, launches
from rtdetr import RTDETR
from ssrt.config import parse_size
from ssrt.data.cityscapes import CLASSES
from ssrt.export import to_safetensors
from ssrt.run import log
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


def epoch(folder: Path, model: str, size: str, weights: Path, host: bool) -> None:
    gpu = torch.cuda.is_available()
    write_cityscapes(folder / "epoch", train=600 if gpu else 12)
    flags = f"--src cityscapes --tgt foggy --model {model} --size {size} --burn-in 0".split()
    flags += ["--tau-cls", "0", "0", "--tau-box", "0", "0", "--tau-q", "0"]  # so that pseudo-labels flow
    flags += ["--data-root", str(folder / "epoch"), "--weights", str(weights)]
    # The estimate is printed once both phases have taken steps at full speed.
    command = [sys.executable, "train.py", *flags, "--burn-in", "100", "--out", str(folder / "start")]
    began = time.perf_counter()
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout and any(line.startswith("this will take") for line in process.stdout)
        print(f"from launch to fast steps in both phases, nothing cached: {time.perf_counter() - began:.1f} s")
        process.kill()
    if host:
        log.PATIENCE = sys.maxsize  # every step reads as not finite

    with Run([*flags, "--epochs", "1", "--out", str(folder / "run")]) as run:
        learner = SSRT(run.cfg, run.student, run.counts, run.images)
        optimizer = Optimizer(learner, run.cfg)
        run.restore(learner, learner.ema.teacher, optimizer)
        step, batches = make_step(learner, optimizer), run.batches()
        _, first = next(batches)

        def bare(steps: int) -> float:
            began = time.perf_counter()
            [step(first, 0) for _ in range(steps)][-1][0]["loss"].item()
            return (time.perf_counter() - began) / steps

        bare(3)  # warms up
        before, began = bare(100 if gpu else 2), time.perf_counter()
        marks = []
        for number, batch in chain([(0, first)], batches):  # train.py's loop, with its logs, checkpoints and pictures
            marks.append([time.perf_counter(), host and launches()])
            run.record(*step(batch, number))
        whole, alone = (time.perf_counter() - began) / run.cfg.steps, (before + bare(100 if gpu else 2)) / 2
    seconds, count = np.diff(marks, axis=0).mean(0)
    print(f"the loop without its final checkpoint: {seconds:.4f} s a step" + f", {count:.0f} launches" * host)
    print(
        f"epoch of {run.cfg.steps} steps: {whole:.4f} s a step, bare {alone:.4f} s, {100 * (whole / alone - 1):+.1f}%"
    )


def detect(folder: Path, weights: Path) -> None:
    write_cityscapes(folder / "street", val=1)
    for shape, suffix in [((320, 240), "jpg"), ((2048, 1024), "png"), ((4000, 3000), "jpg")]:
        (images := folder / f"{shape[0]}/images").mkdir(parents=True)
        Image.open(folder / "street/image.png").resize(shape).save(first := images / f"0.{suffix}")
        for i in range(1, 100):
            (images / f"{i}.{suffix}").hardlink_to(first)
        coco = {
            "images": [{"id": i, "file_name": f"{i}.{suffix}"} for i in range(100)],
            "annotations": [{"image_id": i, "category_id": 1, "bbox": [9, 9, 99, 99]} for i in range(100)],
            "categories": [{"id": 1, "name": "car"}],
        }
        (images / "labels.json").write_text(json.dumps(coco))
        title = f"100 {suffix} files of {shape[0]}x{shape[1]}"
        timed(f"eval.py on {title}", "eval.py", weights, "--data", images)
        timed(f"predict on {title}", "-m", "ssrt.predict", weights, images, "--out", images.with_name("out"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["index", "epoch", "detect"])
    parser.add_argument("--model", default="l")
    parser.add_argument("--size", default="640")
    parser.add_argument("--host", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["SSRT_CACHE"] = str(folder / "cache")
        model = calibrated(RTDETR(args.model, list(CLASSES.values()), parse_size(args.size)), torch.device("cpu"))
        (weights := folder / "random.safetensors").write_bytes(to_safetensors(model))
        if "index" in args.parts:
            index(folder)
        if "epoch" in args.parts:
            epoch(folder, args.model, args.size, weights, args.host)
        if "detect" in args.parts:
            detect(folder, weights)


if __name__ == "__main__":
    main()
