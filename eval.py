"""Score checkpoints, or a COCO results file, on a labelled data set.

python eval.py runs/cityscapes-foggy-ssrt/last.pt --data foggy
"""

from pathlib import Path

import numpy as np

from rtdetr import RTDETR, weights
from ssrt.config import add_flags, parse_size
from ssrt.data import account, catalog, index
from ssrt.data.cache import Pixels
from ssrt.data.records import key, parse_classes, relabelling, scorable
from ssrt.predict import load_model
from ssrt.scoring import draw, metrics, results
from ssrt.system.console import say
from ssrt.system.device import pick_device
from ssrt.system.errors import Parser, plain_errors
from ssrt.system.files import check_outputs, write_json


def trained_classes(checkpoint: str, model: RTDETR, flag: str) -> dict[str, list[str]]:
    """The model's classes, renamed and merged as `flag` says."""
    groups = parse_classes(flag, model.classes)
    if unknown := [name for name in groups if key(name) not in map(key, model.classes)]:
        raise ValueError(f"{checkpoint} has no class {unknown[0]!r}, only {', '.join(model.classes)}")
    return groups


def regroup(found: list[np.ndarray], classes: list[str], groups: dict[str, list[str]]) -> list[np.ndarray]:
    """Detections whose labels number `classes` -> those of a class in `groups`, with labels that number these."""
    new_label = relabelling(classes, groups)
    relabelled = (np.column_stack([rows[:, :5], new_label[rows[:, 5].astype(int)]]) for rows in found)
    return [rows[rows[:, 5] >= 0] for rows in relabelled]


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("checkpoints", nargs="*", help="the teacher of each is scored; several make one table")
    parser.add_argument("--data", required=True, help="a benchmark's name or a path")
    parser.add_argument("--split", help="default: val, or the only one there is")
    parser.add_argument("--detections", type=Path, help="score this COCO results file instead")
    parser.add_argument("--size", help="default: the size that it was trained at")
    parser.add_argument("--float32", action="store_true", help="do not use bfloat16")
    parser.add_argument("--json", type=Path, help="write the scores here")
    parser.add_argument("--results", type=Path, help="write the detections here, as COCO results")
    parser.add_argument("--curves", type=Path, help="draw precision-recall curves in this image")
    parser.add_argument("--worst", type=Path, help="draw the images with most errors in this image")
    add_flags(parser, "classes", "data_root", "fog", "device")
    args = parser.parse_args(argv)
    if bool(args.checkpoints) == bool(args.detections):
        parser.error("give either checkpoints or --detections")
    if len(args.checkpoints) > 1 and (args.results or args.worst):
        parser.error("--results and --worst take one checkpoint")

    with plain_errors():
        outputs = args.json, args.results, args.curves, args.worst
        check_outputs(outputs, inputs=[*args.checkpoints, args.detections, args.data])
        if args.curves:
            from ssrt.scoring.plots import precision_recall
        source, device = catalog.find(args.data, args.data_root, args.fog), pick_device(args.device)
        files = {name: weights.read(name) for name in args.checkpoints}
        everything, rows = index.load(source, args.split), {}
        if args.detections:
            groups = parse_classes(args.classes or catalog.usual_classes(args.data), everything.classes)
            data = scorable(everything, groups)
            say(account.describe("scored on", data))
            found = regroup(results.read(args.detections, everything), everything.classes, groups)
            rows[str(args.detections)] = metrics.score(found, data)
        said: set[str] = set()
        for name, file in files.items():
            model = load_model(file, device)
            groups = trained_classes(name, model, args.classes or file.config.get("classes", ""))  # or as it trained
            data = scorable(everything, groups)
            for text in (account.describe("scored on", data), account.too_crowded(data, model.spec.queries)):
                if text and text not in said:
                    said.add(text)
                    say(text)
            pixels = Pixels(data.paths, parse_size(args.size) if args.size else model.size)
            found = regroup(metrics.detect_all(model, pixels, data, not args.float32), model.classes, groups)
            rows[name] = metrics.score(found, data)

        say(metrics.table(rows))
        last = [*rows.values()][-1]
        if args.json:
            write_json(
                args.json, {name: row.as_json() for name, row in rows.items()} if len(rows) > 1 else last.as_json()
            )
        if args.results:
            results.write(args.results, found, data)
        if args.curves:
            precision_recall(rows, args.curves)
        if args.worst:
            draw.save(draw.worst_sheet(data, found, last.errors), args.worst)


if __name__ == "__main__":
    main()
