"""From a batch of bytes to the four views of SSRT-DETR: source and target, each real and fake."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rtdetr import Targets

from .augment import colour_jitter, draw_geometry, reframe, sometimes, strong, warp, warp_targets
from .config import Config
from .data.loader import Batch
from .mic import mask_blocks
from .style import translate


class Pair(NamedTuple):
    """One domain's two views, each (B, 3, H, W) in 0..1. If the step has no use for a fake one, both are real."""

    real: Tensor
    fake: Tensor


def make_views(batch: Batch, cfg: Config) -> tuple[Pair, Pair, Targets]:
    """The source, the target, and the source's labels in its new frame.

    A fake view travels in channels 3 to 5 of its real one, so the two share their geometry and their boxes.
    """
    source = batch.source.permute(0, 3, 1, 2) / 255  # (B, 3, H, W), or (B, 6, H, W) with offline fakes
    if batch.target is not None:
        target = batch.target.permute(0, 3, 1, 2) / 255
        if (cfg.fake or not batch.adapting) and not cfg.src_fake:
            source = torch.cat([source, translate(source, target[:, :3])], 1)
        if not batch.adapting:  # --early-fake
            source = sometimes(0.5, source[:, 3:], source[:, :3])
        elif cfg.cap and not cfg.tgt_fake:
            target = torch.cat([target, translate(target, source[:, :3])], 1)

    geometry = draw_geometry(source)
    source, truth = warp(source, *geometry), warp_targets(batch.truth, *geometry)
    if not batch.adapting:
        target = source
    elif not (cfg.weak_strong and cfg.self_train):  # there the teacher gets the target as it is
        target = warp(target, *draw_geometry(target))
    return Pair(source[:, :3], source[:, -3:]), Pair(target[:, :3], target[:, -3:]), truth


def disturb(images: Tensor, cfg: Config) -> Tensor:
    return strong(images) if cfg.strong else images


def student_view(target: Tensor, pseudo: Targets, cfg: Config) -> tuple[Tensor, Targets]:
    """The target as the student gets it. The harder it is than the teacher's view, the more there is to learn."""
    if cfg.weak_strong:
        target, pseudo = reframe(target, pseudo)
    if cfg.weak_strong or cfg.strong:
        target = strong(target)
    if cfg.mask:  # MIC, whose blocks are 32 px at 640
        target = mask_blocks(colour_jitter(target), block=round(math.sqrt(math.prod(cfg.shape)) / 20))
    return target, pseudo
