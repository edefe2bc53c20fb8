"""Score checkpoints, or a COCO results file, on a labelled data set; or rank checkpoints on an unlabelled one.

python eval.py runs/cityscapes-foggy-ssrt/last.pt --data foggy
python eval.py source.pt adapted.pt --data frames --judge labeller.pt
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rtdetr import weights
from ssrt.config import add_flags, parse_size
from ssrt.data import account, catalog, index
from ssrt.data.records import Dataset, key, parse_classes, scorable
from ssrt.scoring import draw, judge, metrics, results, threshold
from ssrt.scoring.inference import detect_all, load_model, regroup, reported
from ssrt.system.console import say
from ssrt.system.device import pick_device
from ssrt.system.errors import Parser, plain_errors
from ssrt.system.files import check_outputs, write_json


class Entrant(NamedTuple):
    """A checkpoint or a results file."""

    name: str
    data: Dataset  # with its classes
    found: list[np.ndarray]  # every detection
    shown: list[np.ndarray]  # those that a user could be shown
    threshold: float
    warning: str | None = None


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoints", nargs="*", help="the teacher of each is scored; several make one table")
    parser.add_argument("--data", required=True, help="a benchmark's name or a path")
    parser.add_argument("--split", help="default: val, or the only one there is")
    parser.add_argument("--detections", type=Path, help="score this COCO results file instead")
    parser.add_argument("--judge", help="a stronger checkpoint, whose detections stand in for the labels")
    parser.add_argument("--size", help="default: the size that it was trained at")
    parser.add_argument("--tile", type=int, help="detect in tiles of this side; 0 for none (default: as it trained)")
    parser.add_argument("--threshold", type=float, help="in place of the checkpoint's own, or of the judge's")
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
    if args.judge and (args.detections or args.results):
        parser.error("--judge ranks checkpoints: leave out --detections and --results")
    if not 0 <= (args.threshold or 0) <= 1:
        parser.error("--threshold must lie in 0..1")
    return args


def entrants(args: argparse.Namespace, files: dict[str, weights.Weights], everything: Dataset) -> Iterator[Entrant]:
    if args.detections:
        groups = parse_classes(args.classes or catalog.usual_classes(args.data), everything.classes)
        found = regroup(results.read(args.detections, everything), everything.classes, groups)
        yield Entrant(str(args.detections), scorable(everything, groups), found, found, 0.5)
    for name, file in files.items():
        groups = parse_classes(args.classes or file.config.get("classes", ""), file.classes)  # or as it trained
        model = load_model(file, pick_device(args.device), args.tile)
        if unknown := [group for group in groups if key(group) not in map(key, model.classes)]:
            raise ValueError(f"{name} has no class {unknown[0]!r}, only {', '.join(model.classes)}")
        model.size = parse_size(args.size) if args.size else model.size
        data = scorable(everything, groups)
        found = regroup(detect_all(model, data, not args.float32), model.classes, groups)
        shown = [reported(model, rows, 0) for rows in found]
        crowded = None if model.tile else account.too_crowded(data, model.spec.queries)
        yield Entrant(name, data, found, shown, model.threshold, crowded)


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    with plain_errors():
        outputs = args.json, args.results, args.curves, args.worst
        check_outputs(outputs, inputs=[*args.checkpoints, args.judge, args.detections, args.data])
        if args.curves:
            from ssrt.scoring.plots import precision_recall
        source, device = catalog.find(args.data, args.data_root, args.fog), pick_device(args.device)
        files = {name: weights.read(name) for name in args.checkpoints}
        everything = index.load(source, args.split, labels=not args.judge)
        if args.judge:
            expert = load_model(expert_file := weights.read(args.judge), device)
            expert.threshold = expert.threshold if args.threshold is None else args.threshold
            everything = judge.labelled_by(expert, everything)

        scores, details, said = {}, {}, set()
        for last in entrants(args, files, everything):
            for text in (account.describe("scored on", last.data), last.warning):
                if text and text not in said:
                    said.add(text)
                    say(text)
            scores[last.name] = metrics.score(last.found, last.data)
            seen = threshold.outcomes(last.shown, last.data)
            lowest = last.threshold if args.threshold is None or args.judge else args.threshold
            if args.judge:
                details[last.name] = {"judge": args.judge}
            else:
                details[last.name] = threshold.report(seen, last.data, lowest)
                details[last.name]["map50_by_size"] = sizes = metrics.by_size(last.found, last.data)
                by_size = ", ".join(f"{size} {value:.1f}" for size, value in sizes.items())
                say(f"\n{last.name}\n{threshold.table(details[last.name])}\nmAP@0.5 by object size: {by_size}")

        if args.judge:
            scores = dict(sorted(scores.items(), key=lambda item: -item[1].map50))
        say("\n" + metrics.table(scores))
        if args.judge:
            say(judge.verdict(expert_file, files, scores))
        if args.json:
            rows = {name: row.as_json() | details[name] for name, row in scores.items()}
            write_json(args.json, rows if len(rows) > 1 else rows[last.name])
        if args.results:
            results.write(args.results, last.found, last.data)
        if args.curves:
            precision_recall(scores, args.curves)
        if args.worst:
            draw.save(draw.worst_sheet(last.data, seen.above(lowest)), args.worst)


if __name__ == "__main__":
    main()
