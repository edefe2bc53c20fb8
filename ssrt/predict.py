"""Detect objects in images: draw them, and write them as a COCO data set that a labelling tool can open."""

import os
import shutil
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from PIL import Image

from rtdetr import RTDETR
from rtdetr.weights import Weights

from .config import add_flags
from .data.images import UNREAD, VIDEOS, in_parallel, read_image, refuse_videos, to_rgb
from .data.tree import MODEL_LABELLED, Tree
from .scoring import draw
from .scoring.inference import assemble, detect, inputs, load_model, reported
from .scoring.metrics import xywh
from .system.capture import Captured
from .system.console import say
from .system.device import pick_device
from .system.errors import Parser, plain_errors
from .system.files import atomic, write_json

Picture = str | os.PathLike[str] | Image.Image | np.ndarray


class Detection(NamedTuple):
    name: str
    score: float
    box: tuple[float, float, float, float]  # x1, y1, x2, y2 in pixels of the upright image


def as_image(picture: Picture) -> Image.Image:
    if isinstance(picture, np.ndarray):
        colour = picture.ndim == 3 and picture.shape[2] in (3, 4) and picture.dtype == np.uint8
        if not (colour or (picture.ndim == 2 and picture.dtype in (np.uint8, np.uint16))) or not picture.size:
            raise ValueError(
                f"an array must be (H, W, 3) uint8 RGB or (H, W) grey, not {picture.shape} {picture.dtype}"
            )
        picture = Image.fromarray(picture)
    return to_rgb(picture) if isinstance(picture, Image.Image) else read_image(os.fspath(picture))


def detect_each[Tag](
    model: RTDETR, images: Iterable[tuple[Tag, Image.Image, list[np.ndarray]]], threshold: float
) -> Iterator[tuple[Tag, Image.Image, np.ndarray]]:
    """Images with their `inputs` -> with their detections. Only a batch of full images is in memory at a time."""
    waiting: deque[tuple[Tag, Image.Image]] = deque()

    def pixels() -> Iterator[np.ndarray]:
        for tag, image, parts in images:
            waiting.append((tag, image))
            yield from parts

    for first in (found := detect(model, pixels())):
        tag, image = waiting.popleft()
        yield tag, image, reported(model, assemble(chain([first], found), image.size, model.tile), threshold)


class Detector:
    """`tile` replaces the checkpoint's. On a GPU, each batch size is replayed as a CUDA graph from its third use."""

    def __init__(self, checkpoint: str | Path | Weights, device: str = "auto", tile: int | None = None) -> None:
        where = pick_device(device, tune=False)
        self.model, self.gpu = load_model(checkpoint, where, tile), where.index if where.type == "cuda" else -1
        self.threshold, self.lock = self.model.threshold, threading.Lock()  # a graph has one set of buffers
        if where.type == "cuda":
            with torch.cuda.device(self.gpu):
                self.model.detect = Captured(self.model.detect, state=[])  # type: ignore[method-assign, assignment]

    @overload
    def __call__(self, image: Picture, threshold: float | None = None) -> list[Detection]: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, image: Sequence[Picture], threshold: float | None = None) -> list[list[Detection]]: ...

    def __call__(self, image: Any, threshold: float | None = None) -> Any:
        """An image's detections, best first; or for a list of images, a list of those."""
        several, names = isinstance(image, list | tuple), self.model.classes
        images = ((None, x, inputs(self.model, x)) for x in map(as_image, image if several else [image]))
        with self.lock, torch.cuda.device(self.gpu):
            found = detect_each(self.model, images, self.threshold if threshold is None else threshold)
            results = [[Detection(names[int(r[5])], r[4], (*r[:4],)) for r in rows.tolist()] for *_, rows in found]
        return results if several else results[0]


def find_images(places: list[Path]) -> list[Path]:
    refuse_videos(filter(Path.is_file, places))
    files = []
    for place in places:
        tree = Tree(place) if place.is_dir() else None
        files += (found := tree.images() if tree else [place] * place.exists())
        if not found:
            refuse_videos(tree.files(*VIDEOS) if tree else [])
        if tree and (unread := tree.files(*UNREAD, *VIDEOS)):
            say(f"{len(unread):,} files are left out, in a format that Pillow does not open (first {unread[0]})")
        if not found:
            raise FileNotFoundError(f"no images at {place}")
    return list(dict.fromkeys(files))


def detect_files(
    model: RTDETR, files: list[Path], threshold: float, failures: list[str]
) -> Iterator[tuple[Path, Image.Image, np.ndarray]]:
    def read(file: Path) -> tuple[Path, Image.Image, list[np.ndarray]] | None:
        try:
            return file, (image := read_image(file)), inputs(model, image)
        except ValueError as error:  # one damaged file should not cost the results of all the others
            failures.append(str(error))
            return None

    return detect_each(model, filter(None, in_parallel(read, files, "detecting")), threshold)


def main(argv: list[str] | None = None) -> None:
    parser = Parser(prog="python -m ssrt.predict", description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("images", nargs="+", type=Path, help="files or folders")
    parser.add_argument("--out", required=True, type=Path, help="gets annotations.json and drawn/")
    parser.add_argument("--threshold", type=float, help="the lowest score to keep (default: the checkpoint's own)")
    parser.add_argument("--tile", type=int, help="detect in tiles of this side; 0 for none (default: as it trained)")
    add_flags(parser, "device")
    args = parser.parse_args(argv)
    if not 0 <= (args.threshold or 0) <= 1:
        parser.error("--threshold must lie in 0..1")

    with plain_errors():
        out = args.out.resolve()
        for name in ("annotations.json", "drawn"):  # someone may have corrected the labels by now
            if (out / name).is_file() or any((out / name).glob("*")):
                raise FileExistsError(f"{out / name} exists: choose another --out")
        files = find_images([Path(os.path.normpath(place.absolute())) for place in args.images])
        root = Path(os.path.commonpath([file.parent for file in files]))
        model = load_model(args.checkpoint, pick_device(args.device), args.tile)
        threshold = model.threshold if args.threshold is None else args.threshold
        shutil.rmtree(unfinished := out / ".drawn.partial", ignore_errors=True)  # what an interrupted attempt left

        failures: list[str] = []
        images: list[dict[str, Any]] = []
        boxes: list[dict[str, Any]] = []
        for id, (file, image, rows) in enumerate(detect_files(model, files, threshold, failures), 1):
            name = file.relative_to(root).as_posix()
            images.append({"id": id, "file_name": name, "width": image.width, "height": image.height})
            for row in rows.tolist():
                box = xywh(row[:4])
                fields = {"category_id": int(row[5]) + 1, "bbox": box, "area": box[2] * box[3], "score": row[4]}
                boxes.append({"id": len(boxes) + 1, "image_id": id, "iscrowd": 0, **fields})
            drawn = unfinished / f"{name}.jpg"  # a.png and a.jpg stay apart
            drawn.parent.mkdir(parents=True, exist_ok=True)
            draw.save(draw.annotate(image, draw.detection_marks(rows, model.classes, image.size)), drawn, atomic)

        if images:
            info = {"description": MODEL_LABELLED, "images": Path(os.path.relpath(root.resolve(), out)).as_posix()}
            categories = [{"id": i, "name": name} for i, name in enumerate(model.classes, 1)]
            coco = {"info": info, "images": images, "annotations": boxes, "categories": categories}
            write_json(out / "annotations.json", coco, indent=None)
            unfinished.replace(out / "drawn")
            counts = f"{len(boxes):,} objects from a score of {threshold:.2f} in {len(images):,} images"
            say(f"{counts}: {out / 'annotations.json'}, {out / 'drawn'}")
        if failures:
            raise ValueError("could not read " + "; ".join(failures))


if __name__ == "__main__":
    main()
