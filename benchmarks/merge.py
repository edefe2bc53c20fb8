"""Join the labelled training splits of several data sets into one COCO data set of links, for the oracle row.

python benchmarks/merge.py cityscapes foggy --out runs/both
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from ssrt.config import add_flags
from ssrt.data import catalog, index
from ssrt.data.records import parse_classes, scorable
from ssrt.scoring.metrics import xywh
from ssrt.system.errors import plain_errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="+", help="the first decides the classes")
    parser.add_argument("--out", type=Path, required=True)
    add_flags(parser, "classes", "data_root", "fog")
    args = parser.parse_args()
    parts = [index.load(catalog.find(name, args.data_root, args.fog), "train") for name in args.data]
    groups = parse_classes(args.classes or catalog.usual_classes(*args.data), parts[0].classes)
    parts = [scorable(data, groups) for data in parts]

    (args.out / "train").mkdir(parents=True)
    images: list[dict[str, Any]] = []
    boxes: list[dict[str, Any]] = []
    for data in parts:
        for i, box, label, ignore in zip(data.image, data.boxes, data.labels, data.ignore, strict=True):
            ids = {"id": len(boxes) + 1, "image_id": len(images) + int(i), "category_id": int(label)}
            boxes.append(ids | {"bbox": xywh(box), "iscrowd": int(ignore)})
        for path in map(Path, data.paths):
            (link := args.out / "train" / f"{len(images)}{path.suffix}").symlink_to(path)
            images.append({"id": len(images), "file_name": link.name})
    categories = [{"id": i, "name": name} for i, name in enumerate(groups)]
    coco = {"images": images, "annotations": boxes, "categories": categories}
    (args.out / "train/annotations.json").write_text(json.dumps(coco))
    print(f"{len(images):,} images and {len(boxes):,} boxes in {args.out}")


if __name__ == "__main__":
    with plain_errors():
        main()
