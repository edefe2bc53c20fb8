"""From a batch of bytes to the four views of SSRT-DETR: source and target, each real and fake."""

from typing import NamedTuple

import torch
from torch import Tensor

from .augment import IN_VIEW, colour_jitter, draw_geometry, draw_wider_geometry, sometimes, strong, warp, warp_boxes
from .config import Config
from .data.loader import Annotations, Batch
from .mic import mask_blocks
from .style import translate


class Pair(NamedTuple):
    """One domain's two views, each (B, 3, H, W) in 0..1. If the step has no use for a fake one, both are real."""

    real: Tensor
    fake: Tensor


def move(images: Tensor, known: Annotations, scale: Tensor, shift: Tensor) -> tuple[Tensor, Annotations]:
    """Images in a new frame, with their boxes. A label that has mostly left the frame becomes padding."""
    labels, doubts = known
    boxes, in_view = warp_boxes(labels.boxes, scale, shift)
    labels = labels._replace(boxes=boxes, mask=labels.mask & in_view)
    doubts = doubts._replace(boxes=warp_boxes(doubts.boxes, scale, shift)[0])
    return warp(images, scale, shift), Annotations(labels, doubts)


def make_views(batch: Batch, cfg: Config) -> tuple[Pair, Pair, Annotations]:
    """The source, the target as the teacher gets it, and the source's truth in its new frame.

    A fake view travels in channels 3 to 5 of its real one, so the two share their geometry and their boxes.
    """
    source = batch.source.permute(0, 3, 1, 2) / 255  # (B, 3, H, W), or (B, 6, H, W) with offline fakes
    if batch.target is not None:
        target = batch.target.permute(0, 3, 1, 2) / 255
        if (cfg.fake or cfg.early_fake) and not cfg.src_fake:
            source = torch.cat([source, translate(source, target[:, :3])], 1)
        if cfg.early_fake and not (cfg.fake and batch.adapting):  # fake views, without the cost of a branch
            source = sometimes(0.5, source[:, 3:], source[:, :3])
        if batch.adapting and cfg.cap and not cfg.tgt_fake:
            target = torch.cat([target, translate(target, source[:, :3])], 1)

    source, truth = move(source, batch.truth, *draw_geometry(source, cfg.zoom))
    if not batch.adapting:
        target = source
    elif not cfg.reframes:
        target = warp(target, *draw_geometry(target, cfg.zoom))
    return Pair(source[:, :3], source[:, -3:]), Pair(target[:, :3], target[:, -3:]), truth


def disturb(images: Tensor, cfg: Config) -> Tensor:
    return strong(images) if cfg.strong else images


def like_source(target: Tensor, cfg: Config) -> Tensor:
    """The target under the source's augmentation, so that a discriminator cannot tell them apart by that."""
    return disturb(warp(target, *draw_geometry(target, cfg.zoom)) if cfg.reframes else target, cfg)


def student_view(target: Tensor, pseudo: Annotations, cfg: Config) -> tuple[Tensor, Annotations]:
    """The target as the student gets it. The harder it is than the teacher's view, the more there is to learn."""
    if cfg.reframes:
        target, pseudo = move(target, pseudo, *draw_wider_geometry(target, cfg.zoom))
    if cfg.weak_strong or cfg.strong:
        target = strong(target)
    elif cfg.mask:
        target = colour_jitter(target)
    if cfg.mask:  # MIC
        labels = pseudo.labels
        target, showing = mask_blocks(target, labels.boxes)
        if not cfg.hard_labels:  # an object behind the blocks is like one that has left the frame
            pseudo = pseudo._replace(labels=labels._replace(mask=labels.mask & (showing > IN_VIEW)))
    return target, pseudo
