"""Make a COCO data set out of a labelled one, to measure a feature with.

few       --count frames of its training split, at random: what a user might label of the target
mosaics   every split as 3x3 mosaics of --side pixels an image: small objects in large frames
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))

from ssrt.data import catalog, index
from ssrt.data.images import read_image
from ssrt.data.records import Dataset
from ssrt.scoring.metrics import xywh
from ssrt.system.errors import plain_errors
from ssrt.system.files import write_json


def write(data: Dataset, frames: np.ndarray, side: int, folder: Path) -> None:
    """`frames` (count, n, n) are the images that make up each frame. With no `side`, an image keeps its size."""
    folder.mkdir(parents=True)
    images: list[dict[str, Any]] = []
    boxes: list[dict[str, Any]] = []
    for id, grid in enumerate(frames):
        size = np.array([side, side]) if side else data.sizes[grid[0, 0]]
        frame = Image.new("RGB", (*(size * len(grid)).tolist(),))
        for (line, column), i in np.ndenumerate(grid):
            corner = size * [column, line]
            frame.paste(read_image(data.paths[i]).resize((*size.tolist(),)), (*corner.tolist(),))
            rows = data.rows(i)
            moved = data.boxes[rows] * np.tile(size / data.sizes[i], 2) + np.tile(corner, 2)
            for box, label, ignore in zip(moved, data.labels[rows].tolist(), data.ignore[rows].tolist(), strict=True):
                ids = {"id": len(boxes) + 1, "image_id": id, "category_id": label}
                boxes.append(ids | {"bbox": xywh(box), "iscrowd": int(ignore)})
        frame.save(folder / f"{id}.png")
        images.append({"id": id, "file_name": f"{id}.png"})
    categories = [{"id": i, "name": name} for i, name in enumerate(data.classes)]
    write_json(folder / "annotations.json", {"images": images, "annotations": boxes, "categories": categories}, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=["few", "mosaics"])
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--side", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    source = catalog.find(args.data)
    for split in ["train"] if args.kind == "few" else source.splits:
        data = index.load(source, split)
        order = np.random.default_rng(args.seed).permutation(len(data))
        if args.kind == "few":
            write(data, order[: args.count].reshape(-1, 1, 1), 0, args.out / split)
        else:  # the last mosaic is filled up from the first images
            write(data, np.resize(order, (-(-len(data) // 9), 3, 3)), args.side, args.out / split)


if __name__ == "__main__":
    with plain_errors():
        main()
