"""Detect objects in images: draw them, and write them as a COCO data set that a labelling tool can open."""

import json
import os
from collections.abc import Iterator
from itertools import tee
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from rtdetr import RTDETR

from .config import add_flags
from .data.images import in_parallel, read_image, to_pixels, to_rgb
from .data.tree import Tree
from .scoring import draw, metrics
from .system.device import pick_device
from .system.errors import Parser, plain_errors


class Detection(NamedTuple):
    name: str
    score: float
    box: tuple[float, float, float, float]  # x1, y1, x2, y2 in pixels of the upright image


def load_model(checkpoint: str | Path, device: torch.device) -> RTDETR:
    """A checkpoint's teacher, ready for inference."""
    return RTDETR.from_pretrained(checkpoint).fuse().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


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


def find_images(places: list[Path], out: Path) -> list[Path]:
    files = []
    for place in places:
        found = Tree(place).images() if place.is_dir() else [place] * place.exists()
        files += (found := [f for f in found if not f.is_relative_to(out / "drawn")])
        if not found:
            raise FileNotFoundError(f"no images at {place}")
    return list(dict.fromkeys(files))


def readable(files: list[Path], failures: list[str]) -> Iterator[tuple[Path, Image.Image]]:
    """One damaged file should not cost the results of all the others."""

    def attempt(file: Path) -> Image.Image | None:
        try:
            return read_image(file)
        except ValueError as error:
            failures.append(str(error))
            return None

    return ((file, image) for file, image in zip(files, in_parallel(attempt, files, "detecting"), strict=True) if image)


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
        if (out / "annotations.json").exists():  # someone may have corrected it by now
            raise FileExistsError(f"{out / 'annotations.json'} exists: choose another --out")
        files = find_images([Path(os.path.normpath(place.absolute())) for place in args.images], out)
        root = Path(os.path.commonpath([file.parent for file in files]))
        model = load_model(args.checkpoint, pick_device(args.device))
        out.mkdir(parents=True, exist_ok=True)

        failures: list[str] = []
        images: list[dict[str, Any]] = []
        boxes: list[dict[str, Any]] = []
        to_draw, to_detect = tee(readable(files, failures))
        detections = metrics.detect(model, (to_pixels(image, model.size) for _, image in to_detect))
        for id, ((file, image), rows) in enumerate(zip(to_draw, detections, strict=True), 1):
            name = file.relative_to(root).as_posix()
            images.append({"id": id, "file_name": name, "width": image.width, "height": image.height})
            for row in (rows[rows[:, 4] >= args.threshold] * [*image.size, *image.size, 1, 1]).tolist():
                box = metrics.xywh(row[:4])
                fields = {"category_id": int(row[5]) + 1, "bbox": box, "area": box[2] * box[3], "score": row[4]}
                boxes.append({"id": len(boxes) + 1, "image_id": id, "iscrowd": 0, **fields})
            drawn = out / "drawn" / f"{name}.jpg"  # a.png and a.jpg stay apart
            drawn.parent.mkdir(parents=True, exist_ok=True)
            draw.annotate(image, draw.detection_marks(rows, model.classes, args.threshold)).save(drawn, quality=90)

        categories = [{"id": i, "name": name} for i, name in enumerate(model.classes, 1)]
        coco = {
            "info": {"description": "model-labelled"},
            "images": images,
            "annotations": boxes,
            "categories": categories,
        }
        (out / "annotations.json").write_text(json.dumps(coco))
        print(f"{len(boxes):,} objects in {len(images):,} images: {out / 'annotations.json'}, {out / 'drawn'}")
        if failures:
            raise ValueError("could not read " + "; ".join(failures))


if __name__ == "__main__":
    main()
