"""--teacher: a fixed model labels the target once, at its own input size, so the step needs no teacher pass.

It can be far larger and slower than the student, and it never learns from the student, so its
boxes are safe to regress to. No target label is needed to choose its thresholds: each class gets
the score at which the labeller finds as many objects in the source as there really are.
"""

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rtdetr import RTDETR, Doubts, Targets, weights
from rtdetr.boxes import to_cxcywh

from .data import tiles
from .data.images import in_parallel, read_image
from .data.loader import Annotations
from .data.records import Dataset, relabelling
from .scoring.inference import assemble, detect, inputs, load_model, regroup, reported
from .system.console import say
from .system.files import atomic, cache_folder, digest, stamp

Groups = dict[str, list[str]]  # the run's classes, and the names that count as each
SAMPLE = 500  # source images that set the thresholds


def detections(model: RTDETR, data: Dataset, groups: Groups) -> list[np.ndarray]:
    """Each image is read once, so none is cached."""
    parts = in_parallel(lambda path: inputs(model, read_image(path)), data.paths, "labelling")
    found = detect(model, (pixels for image in parts for pixels in image), fast=True)
    return regroup([assemble(found, size, model.tile) for size in data.sizes], model.classes, groups)


def break_even(model: RTDETR, source: Dataset, groups: Groups) -> np.ndarray:
    """(K,): the score of each class's n-th best detection, where the sample has n boxes of it."""
    sample = source.subset(source.spread(SAMPLE))
    rows = np.concatenate([reported(model, found, 0) for found in detections(model, sample, groups)])
    ranked = (np.sort(rows[rows[:, 5] == c, 4])[::-1] for c in range(len(groups)))
    return np.array([x[: max(1, n)][-1] if len(x) else 1 for x, n in zip(ranked, sample.counts, strict=True)])


def padded(images: list[tuple[np.ndarray, np.ndarray]]) -> tuple[Tensor, Tensor, Tensor]:
    """Each image's window and detections -> boxes (images, n, 4), labels and scores (images, n), 0 in padding."""
    scaled = (rows / [*(window[2:] - window[:2]), *(window[2:] - window[:2]), 1, 1] for window, rows in images)
    rows = pad_sequence([torch.zeros(1, 6), *(torch.from_numpy(x).float() for x in scaled)], batch_first=True)[1:]
    return to_cxcywh(rows[..., :4]), rows[..., 5].long(), rows[..., 4]


def label(model: RTDETR, source: Dataset, target: Dataset, groups: Groups, tile: int) -> tuple[Annotations, Tensor]:
    """The labels and doubts of each target image, or of each of its tiles; and the thresholds (K,)."""
    thresholds, sure, unsure = break_even(model, source, groups), [], []
    # A class that the labeller does not know may be anywhere.
    unknown = [c for c in range(len(groups)) if c not in relabelling(model.classes, groups)]
    for found, size in zip(detections(model, target, groups), target.sizes, strict=True):
        kept = reported(model, found[found[:, 4] >= thresholds[found[:, 5].astype(int)]], 0)
        for window in tiles.windows(size, tile).reshape(-1, 4):
            boxes, sliver = tiles.seen_through(window, kept[:, :4])
            sure.append((window, np.hstack([boxes, kept[:, 4:]])[~sliver & (tiles.area(boxes) > 0)]))
            boxes, _ = tiles.seen_through(window, found[:, :4])
            anywhere = np.array([[0, 0, *(window[2:] - window[:2]), 1, c] for c in unknown]).reshape(-1, 6)
            doubts = np.hstack([boxes, found[:, 4:]])[tiles.area(boxes) > 0][: model.spec.queries]
            unsure.append((window, np.vstack([anywhere, doubts])))

    (places, labels, scores), regions = padded(sure), padded(unsure)
    crowd = (torch.arange(regions[1].shape[1]) < len(unknown)).repeat(len(unsure), 1)
    return Annotations(Targets(places, labels, scores > 0), Doubts(*regions, crowd)), torch.from_numpy(thresholds)


def cached_labels(
    file: str, source: Dataset, target: Dataset, groups: Groups, tile: int, device: torch.device
) -> tuple[Annotations, str]:
    """The labels of the checkpoint `file`, whose classes are matched to `groups` by name; and its weights' digest."""
    found, paths = weights.read(file), [file, *source.paths, *target.paths]
    if (ours := relabelling(found.classes, groups)).max(initial=-1) < 0:
        raise ValueError(
            f"--teacher {file} has none of the classes {', '.join(groups)}, only {', '.join(found.classes)}: "
            "match them with --classes NAME=OTHER"
        )
    key = digest((paths, stamp([__file__, *paths]), groups, tile, source.counts.tolist()))
    cache = cache_folder() / f"labels-{key}.pt"
    with FileLock(cache.with_suffix(".lock")):  # other processes wait here, then find the work done
        if not cache.exists():
            say(f"{file} is labelling {len(target):,} target images, once")
            pseudo, thresholds = label(load_model(found, device), source, target, groups, tile)
            with atomic(cache) as stream:
                torch.save([[*pseudo.labels], [*pseudo.doubts], thresholds], stream)
        cache.touch()  # it is in use
        labels, doubts, thresholds = torch.load(cache, weights_only=True, mmap=True)

    pseudo = Annotations(Targets(*labels), Doubts(*doubts))
    counts = torch.bincount(pseudo.labels.labels[pseudo.labels.mask], minlength=len(groups))
    about = (
        f"{counts[c]:,} {name!r} from a score of {thresholds[c]:.2f}" if c in ours else f"no {name!r}, which it lacks"
        for c, name in enumerate(groups)
    )
    say(f"{file} labelled the target: {', '.join(about)}")
    return pseudo, found.digest()
