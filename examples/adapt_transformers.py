"""Adapt someone else's detector, Transformers' Conditional DETR, with four files copied from ssrt/.

Copy this file beside cap.py, ema.py, prototypes.py and style.py; it needs nothing else from this project.
"""

from collections.abc import Iterable
from typing import Any

import torch
from cap import CAP, View
from ema import EMA, momentum
from prototypes import Prototypes
from style import translate
from torch import Tensor
from transformers.loss.loss_deformable_detr import DeformableDetrHungarianMatcher

# Source images (B, 3, H, W) in 0..1; for each, its "class_labels" and cxcywh "boxes"; and target images.
Batch = tuple[Tensor, list[dict[str, Tensor]], Tensor]


def run(model: Any, images: Tensor, labels: list[dict[str, Tensor]] | None = None) -> Any:
    mean, std = images.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return model(pixel_values=(images - mean) / std, labels=labels)


def adapt(student: Any, batches: Iterable[Batch], counts: Tensor, lr: float = 1e-4, **thresholds: Any) -> Any:
    """`student` is already trained on the source, whose classes have `counts` boxes. Returns the teacher."""
    ema, matcher = EMA(student.train()), DeformableDetrHungarianMatcher(2, 5, 2)
    cap = CAP(counts, **thresholds).to(student.device)
    prototypes = Prototypes(len(counts), student.config.d_model).to(student.device)
    optimizer = torch.optim.AdamW(student.parameters(), lr)

    for step, (source, labels, target) in enumerate(batches):
        # The source, real and in the target's style.
        out = run(student, source, labels)
        loss = out.loss + run(student, translate(source, target), labels).loss

        # Prototypes follow the queries that were matched to true boxes.
        pairs = matcher({"logits": out.logits, "pred_boxes": out.pred_boxes}, labels)
        image = torch.cat([torch.full_like(queries, i) for i, (queries, _) in enumerate(pairs)])
        query = torch.cat([queries for queries, _ in pairs])
        classes = torch.cat([truth["class_labels"][boxes] for truth, (_, boxes) in zip(labels, pairs, strict=True)])
        scores = out.logits[image, query, classes].sigmoid()
        prototypes.update(out.last_hidden_state[image, query][None], classes[None], scores[None], classes[None] >= 0)

        # The teacher labels the target from two views, and each image counts as much as its labels' quality.
        with torch.no_grad():
            seen = [run(ema.teacher, view) for view in (target, translate(target, source))]
        real, fake = (View(x.logits, x.pred_boxes, x.last_hidden_state) for x in seen)
        pseudo = cap(real, fake, prototypes.vectors, slots=50, level=prototypes.level)
        for i, keep in enumerate(pseudo.mask):
            if keep.any():
                truth = {"class_labels": pseudo.labels[i, keep], "boxes": pseudo.boxes[i, keep]}
                loss = loss + 2 * pseudo.quality[i] * run(student, target[i : i + 1], [truth]).loss / len(target)

        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 0.1)
        optimizer.step()
        ema.update(momentum(step))
    return ema.teacher
