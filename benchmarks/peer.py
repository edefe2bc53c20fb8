"""The same work, assembled from the `ultralytics` package's RT-DETR-L. It is only called, never copied."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rtdetr import Targets
from ssrt.data.loader import Batch
from ssrt.system.device import has_bfloat16

os.environ["YOLO_OFFLINE"] = "true"


def build(device: torch.device) -> Any:
    from ultralytics.nn.tasks import RTDETRDetectionModel

    model = RTDETRDetectionModel("rtdetr-l.yaml", nc=8, verbose=False)
    model.nc = 8
    return model.to(device)


def as_batch(images: Tensor, targets: Targets) -> dict[str, Tensor]:
    index = targets.mask.nonzero()[:, 0]
    return {
        "img": images,
        "batch_idx": index,
        "cls": targets.labels[targets.mask],
        "bboxes": targets.boxes[targets.mask],
    }


def padded(targets: Targets, slots: int) -> Targets:
    return Targets(*(torch.cat([x, x.new_zeros(len(x), slots - x.shape[1], *x.shape[2:])], 1) for x in targets))


def training_step(
    model: Any, device: torch.device, tuned: bool, compile: bool, host: bool
) -> Callable[[Batch], object]:
    """It does less than our step: no augmentation, translation, CAP or DAM. Its best 18 detections are the labels.

    Tuned, it is like ours: the same precision, channels-last, branches in one batch, fused AdamW, and a frozen stem
    and backbone norms. With `host` it has no loss, matching or denoising, which need values that a null driver lacks.
    """
    from ultralytics.utils.torch_utils import ModelEMA, attempt_compile

    cuda = device.type == "cuda"
    layout = torch.channels_last if tuned else torch.contiguous_format
    model.train().to(memory_format=layout)
    ema = ModelEMA(model)
    if tuned:
        model.model[0].requires_grad_(False)
        for module in model.model[:10].modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval().requires_grad_(False)
    dtype = (torch.bfloat16 if has_bfloat16(device) else None) if tuned else (torch.float16 if cuda else None)
    autocast = torch.autocast(device.type, dtype, enabled=dtype is not None)
    scaler = torch.amp.GradScaler(enabled=dtype == torch.float16)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, fused=cuda or tuned)
    student, teacher = (attempt_compile(m, device, mode=compile) for m in (model, ema.ema))

    def loss(images: Tensor, targets: Targets) -> Tensor:
        if host:
            return torch.stack([x.float().mean() for x in student(images)[:4]]).sum()
        batch = as_batch(images, targets)
        truth = {"gt_groups": targets.mask.sum(1).tolist()} | {k: v for k, v in batch.items() if k != "img"}
        return model.loss(batch, student(images, batch=truth))[0]

    def step(batch: Batch) -> None:
        source, target = (
            (x.permute(0, 3, 1, 2) / 255).contiguous(memory_format=layout)
            for x in (batch.source, batch.source if batch.target is None else batch.target)
        )
        branches = [(source, batch.truth.labels)]
        with autocast:
            if batch.target is not None:
                views = [target, 1 - target]
                with torch.no_grad():
                    outputs = [teacher(x)[1] for x in ([torch.cat(views)] if tuned else views)]
                boxes, logits = outputs[0][:2]
                scores, labels = logits[-1, : len(target)].max(-1)
                best = scores.topk(18).indices
                pseudo = Targets(boxes[-1, : len(target)].float(), labels, labels >= 0).take(best)
                branches += [
                    (1 - source, batch.truth.labels),
                    (target, padded(Targets(*pseudo, best >= 0), batch.truth.labels.mask.shape[1])),
                ]
            if tuned:
                images, targets = zip(*branches, strict=True)
                branches = [(torch.cat(images), Targets(*map(torch.cat, zip(*targets, strict=True))))]
            total = torch.stack([loss(*branch) for branch in branches]).sum()
        optimizer.zero_grad()
        scaler.scale(total).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        ema.update(model)

    return step
