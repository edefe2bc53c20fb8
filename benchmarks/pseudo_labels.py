"""Precision and recall of a teacher's pseudo-labels on the target's labelled val split, for a range of thresholds.

    python benchmarks/pseudo_labels.py runs/NAME/burn-in.pt [--figure cap.jpg]

A label is right if it is the first to overlap a true box of its class at IoU 0.5. Those on ignore regions do not count.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pycocotools.mask import iou as coco_iou
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))

from rtdetr import RTDETR
from rtdetr.boxes import to_xyxy
from ssrt.cap import CAP, STAGES, View
from ssrt.config import Config
from ssrt.data.cache import Pixels
from ssrt.data.records import Dataset
from ssrt.mic import confident_labels
from ssrt.quota import Quota
from ssrt.run import checkpoint, prepare
from ssrt.run.settings import configure
from ssrt.scoring import draw
from ssrt.scoring.metrics import xywh
from ssrt.style import translate
from ssrt.system.device import has_bfloat16, pick_device


def judge(boxes: Tensor, labels: Tensor, mask: Tensor, data: Dataset) -> str:
    right = wrong = 0
    for i in range(len(data)):
        rows = data.rows(i)
        truth, ignore, taken = [xywh(box) for box in data.boxes[rows]], data.ignore[rows], set()
        for box, label in zip(to_xyxy(boxes[i][mask[i]]).numpy(), labels[i][mask[i]].tolist(), strict=True):
            overlap = np.ravel(coco_iou([xywh(box * np.tile(data.sizes[i], 2))], truth, ignore.tolist()))
            hits = [j for j in np.argsort(-overlap) if overlap[j] >= 0.5 and data.labels[rows][j] == label]
            if free := [j for j in hits if not ignore[j] and j not in taken]:
                taken.add(free[0])
            right += bool(free)
            wrong += not free and not ignore[hits].any()
    precision, recall = 100 * right / max(1, right + wrong), 100 * right / data.counts.sum()
    counts = labels[mask].bincount(minlength=len(data.classes)) / len(data)
    side = boxes[mask][:, 2:].prod(1).sqrt().median()
    return f"{', '.join(f'{count:.2f}' for count in counts)} | {precision:.0f} | {recall:.0f} | {side:.2f}"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--figure", type=Path, help="draw one image going through CAP, stage by stage")
    args = parser.parse_args()
    saved, device = checkpoint.load(args.checkpoint), pick_device()
    cfg, teacher = configure(**saved["config"]), RTDETR.from_pretrained(args.checkpoint).fuse().to(device)
    (source, *_), _, val, *_ = prepare.load_data(cfg, *prepare.find_data(cfg))
    assert val is not None, "the run's target has no labelled val split"
    sources, targets = Pixels(source.paths, cfg.shape), Pixels(val.paths, cfg.shape)

    def views(i: int) -> Tensor:
        real, style = (torch.from_numpy(x).permute(2, 0, 1)[None] / 255 for x in (targets[i], sources[i % len(source)]))
        return torch.cat([real, translate(real, style)])

    with torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device)):
        outputs = (teacher(views(i).to(device)) for i in range(len(val)))
        both = [
            torch.stack(x, 1).cpu() for x in zip(*((o.logits, o.boxes, o.queries[-1]) for o in outputs), strict=True)
        ]
    real, fake = (View(*(x[view] for x in both)) for view in (0, 1))
    prototypes, level = saved["model"]["prototypes.vectors"], saved["model"]["prototypes.level"]
    counts, Q = torch.from_numpy(source.counts), real.logits.shape[1]

    def quota(share: float) -> Quota:
        return Quota(share * counts / len(source))

    sides = np.sqrt(((val.boxes[:, 2:] - val.boxes[:, :2]) / val.sizes[val.image]).prod(1))[~val.ignore]
    print(f"| Rule | Labels an image: {', '.join(val.classes)} | Precision (%) | Recall (%) | Median side |")
    print("|---" * 5 + "|")
    print(f"| the truth | {', '.join(f'{n / len(val):.2f}' for n in val.counts)} | | | {np.median(sides):.2f} |")
    for threshold, iou in [(0.3, 0.7), (0.3, 1), (0.5, 0.7), (0.8, 0.7)]:
        rule = f"score ≥ {threshold}" + ", keeping duplicates" * (iou == 1)
        print(f"| {rule} | {judge(*confident_labels(real.logits, real.boxes, threshold, Q, iou), val)} |")
    rules: dict[str, Any] = {f"τ_q {q}": q for q in (0.3, 0.7)} | {f"quota {s}": quota(s) for s in (0.35, 0.7, 1)}
    for rule, tau_q in rules.items():
        pseudo = CAP(counts, tau_q=tau_q)(real, fake, prototypes, Q, level)
        print(f"| CAP, {rule} | {judge(pseudo.boxes, pseudo.labels, pseudo.mask, val)} |")

    if args.figure:  # the image on which the most stages have something to do
        pseudo = CAP(counts, tau_q=quota(Config.quota))(real, fake, prototypes, Q, level)
        i = max(range(len(val)), key=lambda i: (len(pseudo.passed[i].unique()), pseudo.mask[i].sum()))
        tiles = []
        for stage, name in enumerate(STAGES):
            last, alive = name == STAGES[-1], pseudo.passed[i] > stage
            boxes, labels = (pseudo.boxes[i], pseudo.labels[i]) if last else (fake.boxes[i], fake.logits[i].argmax(-1))
            found = zip(*(x[pseudo.mask[i] if last else alive].tolist() for x in (to_xyxy(boxes), labels)), strict=True)
            marks = [(box, source.classes[label], draw.colour(label)) for box, label in found]
            title = f"{stage + 1}. {name}: {len(marks)} ({'real' if last else 'fake'} view)"
            tiles.append(draw.annotate(draw.to_image(views(i)[0 if last else 1]), marks, title, 560))
        draw.sheet(tiles, 2).save(args.figure, quality=88)


if __name__ == "__main__":
    main()
