"""--teacher: a fixed model labels the target once, at its own input size, so the step needs no teacher pass.

It can be far larger and slower than the student, and it never learns from the student, so its
boxes are safe to regress to. No target label is needed to choose its thresholds: each class gets
the score at which the labeller finds as many objects in the source as there really are.
"""

import hashlib
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from rtdetr import RTDETR, Doubts, Targets

from .data.images import in_parallel, read_image, to_pixels
from .data.loader import Annotations
from .data.records import Dataset, relabelling
from .mic import confident_labels
from .quota import Quota
from .system.console import say
from .system.device import has_bfloat16
from .system.files import atomic, cache_folder, digest, stamp
from .teacher import as_doubts

SAMPLE = 500  # source images that set the thresholds


@torch.no_grad()
def detections(model: RTDETR, paths: list[str], ours: Tensor) -> tuple[Doubts, Tensor]:
    """Each image's detections, best first, and which are no duplicate. `ours` numbers its classes our way, or -1."""
    pixels = in_parallel(lambda path: to_pixels(read_image(path), model.size), paths, "labelling")
    device, found = model.backbone.mean.device, []
    while batch := list(islice(pixels, 8)):
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device)):
            out = model(torch.from_numpy(np.stack(batch)).to(device).permute(0, 3, 1, 2) / 255)
        logits, boxes = out.logits.cpu().where(ours >= 0, -torch.inf), out.boxes.cpu()
        scores = as_doubts(logits, boxes).scores.sort(descending=True).values
        boxes, labels, distinct = confident_labels(logits, boxes, threshold=0, slots=logits.shape[1], softmax=False)
        found.append((boxes, ours[labels], scores, distinct))
    boxes, labels, scores, distinct = map(torch.cat, zip(*found, strict=True))
    return Doubts(boxes, labels, scores, crowd=torch.zeros_like(distinct)), distinct


def label(model: RTDETR, source: Dataset, target: Dataset, ours: Tensor) -> tuple[Annotations, Tensor]:
    """The target's labels and doubts, with a row for each image, and the thresholds (K,)."""
    K = len(source.classes)
    sample = np.unique(np.linspace(0, len(source) - 1, SAMPLE).astype(int))
    counts = np.bincount(source.labels[np.isin(source.image, sample) & ~source.ignore], minlength=K)
    found, distinct = detections(model, [source.paths[i] for i in sample], ours)
    thresholds = Quota(torch.from_numpy(counts.clip(min=1) / len(sample)))(found.scores, found.labels, distinct)

    found, distinct = detections(model, target.paths, ours)
    sure = distinct & (found.scores >= thresholds[found.labels])
    first = (~sure).int().argsort(dim=1, stable=True)[:, : max(1, int(sure.sum(1).max()))]
    labels = Targets(*Targets(found.boxes, found.labels, sure).take(first), sure.gather(1, first))

    # A class that the labeller does not know may be anywhere.
    unknown = torch.tensor([c for c in range(K) if c not in ours], dtype=torch.int64).expand(len(target), -1)
    whole = torch.tensor([0.5, 0.5, 1.0, 1.0]).expand(*unknown.shape, 4)
    anywhere = Doubts(whole, unknown, torch.ones(unknown.shape), crowd=unknown >= 0)
    doubts = Doubts(*(torch.cat(parts, 1) for parts in zip(found, anywhere, strict=True)))
    return Annotations(labels, doubts), thresholds


def cached_labels(
    file: str, source: Dataset, target: Dataset, groups: dict[str, list[str]], device: torch.device
) -> tuple[Annotations, str]:
    """The labels of the checkpoint `file`, whose classes are matched to `groups` by name; and a digest of that file."""
    inputs = [file, *source.paths, *target.paths]
    key = digest((inputs, stamp([__file__, *inputs]), groups, source.counts.tolist()))
    cache = cache_folder() / f"labels-{key}.pt"
    with FileLock(cache.with_suffix(".lock")):  # other processes wait here, then find the work done
        if not cache.exists():
            model = RTDETR.from_pretrained(file).fuse().to(device)
            ours = torch.from_numpy(relabelling(model.classes, groups))
            if (ours < 0).all():
                raise ValueError(
                    f"--teacher {file} has none of the classes {', '.join(groups)}, only {', '.join(model.classes)}: "
                    "match them with --classes NAME=OTHER"
                )
            say(f"{file} is labelling {len(target):,} target images, once")
            pseudo, thresholds = label(model, source, target, ours)
            with Path(file).open("rb") as weights, atomic(cache) as stream:
                checksum = hashlib.file_digest(weights, "sha256").hexdigest()[:20]
                torch.save([[*pseudo.labels], [*pseudo.doubts], thresholds, ours, checksum], stream)
        cache.touch()  # it is in use
        labels, doubts, thresholds, ours, checksum = torch.load(cache, weights_only=True, mmap=True)

    pseudo = Annotations(Targets(*labels), Doubts(*doubts))
    counts = torch.bincount(pseudo.labels.labels[pseudo.labels.mask], minlength=len(groups))
    about = (
        f"{counts[c]:,} {name!r} from a score of {thresholds[c]:.2f}" if c in ours else f"no {name!r}, which it lacks"
        for c, name in enumerate(groups)
    )
    say(f"{file} labelled the target: {', '.join(about)}")
    return pseudo, checksum
