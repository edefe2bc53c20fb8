"""`make demo`: source-only against SSRT-DETR in a drawn, foggy street world. No downloads, no GPU."""

import argparse
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from examples.street_world import H, W, write_world
from ssrt.predict import detect_files
from ssrt.scoring import draw
from ssrt.scoring.inference import load_model
from ssrt.system.device import pick_device


def python(*arguments: object) -> None:
    command = [str(argument) for argument in arguments]
    print(f"\n$ python {shlex.join(command)}", flush=True)
    subprocess.run([sys.executable, *command], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the world and of training")
    seed = parser.parse_args().seed
    Path("runs").mkdir(exist_ok=True)
    out = Path("runs", Path(tempfile.mkdtemp(prefix="demo-", dir="runs")).name)
    write_world(out / "data", seed)

    # Both runs share one burn-in, and then take the same number of steps.
    train = ["train.py", "--src", "cityscapes", "--tgt", "foggy", "--data-root", out / "data", "--seed", seed]
    train += ["--model", "nano", "--size", f"{H}x{W}", "--batch-size", 8, "--steps", 1200, "--burn-in", 800]
    python(*train, "--method", "source", "--out", out / "source")
    python(*train, "--method", "ssrt", "--out", out / "ssrt", "--start-from", out / "source/burn-in.pt")
    python("eval.py", out / "source/last.pt", out / "ssrt/last.pt", "--data", "foggy", "--data-root", out / "data")

    images = sorted(out.glob("data/foggy/*/val/*/*.png"))[:3]
    tiles = []
    for method in ("source", "ssrt"):
        model = load_model(out / method / "last.pt", pick_device())
        for _, image, rows in detect_files(model, images, model.threshold, failures=[]):
            tiles.append(draw.annotate(image, draw.detection_marks(rows, model.classes, image.size), method, 2 * W))
    draw.sheet(tiles, len(images)).save(out / "detections.png")
    print(f"\nDetections in fog, source-only above and SSRT below: {out / 'detections.png'}")


if __name__ == "__main__":
    main()
