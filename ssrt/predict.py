"""Detect objects in images: draw them, and write them as a COCO data set that a labelling tool can open."""

import os
import shutil
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from rtdetr import RTDETR
from rtdetr.weights import Weights

from .config import add_flags
from .data.images import UNREAD, in_parallel, read_image, to_pixels, to_rgb
from .data.tree import MODEL_LABELLED, Tree
from .scoring import draw, metrics
from .system.console import say
from .system.device import pick_device
from .system.errors import Parser, plain_errors
from .system.files import atomic, write_json


class Detection(NamedTuple):
    name: str
    score: float
    box: tuple[float, float, float, float]  # x1, y1, x2, y2 in pixels of the upright image


def load_model(checkpoint: str | Path | Weights, device: torch.device) -> RTDETR:
    """A checkpoint's teacher, ready for inference."""
    model = RTDETR.from_weights(checkpoint) if isinstance(checkpoint, Weights) else RTDETR.from_pretrained(checkpoint)
    return model.fuse().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


class Detector:
    def __init__(self, checkpoint: str | Path, device: str = "auto") -> None:
        self.model = load_model(checkpoint, pick_device(device, tune=False))

    def __call__(self, image: Image.Image, threshold: float = 0.5) -> list[Detection]:
        """Best first."""
        image = to_rgb(image)
        (rows,) = metrics.detect(self.model, [to_pixels(image, self.model.size)])
        rows = rows[rows[:, 4] >= threshold] * [*image.size, *image.size, 1, 1]
        return [
            Detection(self.model.classes[int(c)], score, (x1, y1, x2, y2)) for x1, y1, x2, y2, score, c in rows.tolist()
        ]


def find_images(places: list[Path]) -> list[Path]:
    files = []
    for place in places:
        tree = Tree(place) if place.is_dir() else None
        files += (found := tree.images() if tree else [place] * place.exists())
        if tree and (unread := tree.files(*UNREAD)):
            say(f"{len(unread):,} images are left out, in a format that Pillow does not open (first {unread[0]})")
        if not found:
            raise FileNotFoundError(f"no images at {place}")
    return list(dict.fromkeys(files))


def detect_files(
    model: RTDETR, files: list[Path], failures: list[str]
) -> Iterator[tuple[Path, Image.Image, np.ndarray]]:
    """Each file with its image and its detections. Only a batch of full images is in memory at a time."""
    waiting: deque[tuple[Path, Image.Image]] = deque()

    def read(file: Path) -> tuple[Path, Image.Image, np.ndarray] | None:
        try:
            return file, (image := read_image(file)), to_pixels(image, model.size)
        except ValueError as error:  # one damaged file should not cost the results of all the others
            failures.append(str(error))
            return None

    def pixels() -> Iterator[np.ndarray]:
        for file, image, small in filter(None, in_parallel(read, files, "detecting")):
            waiting.append((file, image))
            yield small

    for rows in metrics.detect(model, pixels()):
        yield *waiting.popleft(), rows


def main(argv: list[str] | None = None) -> None:
    parser = Parser(prog="python -m ssrt.predict", description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("images", nargs="+", type=Path, help="files or folders")
    parser.add_argument("--out", required=True, type=Path, help="gets annotations.json and drawn/")
    parser.add_argument("--threshold", type=float, default=0.5, help="the lowest score to keep (default: 0.5)")
    add_flags(parser, "device")
    args = parser.parse_args(argv)
    if not 0 <= args.threshold <= 1:
        parser.error("--threshold must lie in 0..1")

    with plain_errors():
        out = args.out.resolve()
        for name in ("annotations.json", "drawn"):  # someone may have corrected the labels by now
            if (out / name).is_file() or any((out / name).glob("*")):
                raise FileExistsError(f"{out / name} exists: choose another --out")
        files = find_images([Path(os.path.normpath(place.absolute())) for place in args.images])
        root = Path(os.path.commonpath([file.parent for file in files]))
        model = load_model(args.checkpoint, pick_device(args.device))
        shutil.rmtree(unfinished := out / ".drawn.partial", ignore_errors=True)  # what an interrupted attempt left

        failures: list[str] = []
        images: list[dict[str, Any]] = []
        boxes: list[dict[str, Any]] = []
        for id, (file, image, rows) in enumerate(detect_files(model, files, failures), 1):
            name = file.relative_to(root).as_posix()
            images.append({"id": id, "file_name": name, "width": image.width, "height": image.height})
            for row in (rows[rows[:, 4] >= args.threshold] * [*image.size, *image.size, 1, 1]).tolist():
                box = metrics.xywh(row[:4])
                fields = {"category_id": int(row[5]) + 1, "bbox": box, "area": box[2] * box[3], "score": row[4]}
                boxes.append({"id": len(boxes) + 1, "image_id": id, "iscrowd": 0, **fields})
            drawn = unfinished / f"{name}.jpg"  # a.png and a.jpg stay apart
            drawn.parent.mkdir(parents=True, exist_ok=True)
            draw.save(draw.annotate(image, draw.detection_marks(rows, model.classes, args.threshold)), drawn, atomic)

        if images:
            info = {"description": MODEL_LABELLED, "images": Path(os.path.relpath(root.resolve(), out)).as_posix()}
            categories = [{"id": i, "name": name} for i, name in enumerate(model.classes, 1)]
            coco = {"info": info, "images": images, "annotations": boxes, "categories": categories}
            write_json(out / "annotations.json", coco, indent=None)
            unfinished.replace(out / "drawn")
            say(f"{len(boxes):,} objects in {len(images):,} images: {out / 'annotations.json'}, {out / 'drawn'}")
        if failures:
            raise ValueError("could not read " + "; ".join(failures))


if __name__ == "__main__":
    main()
