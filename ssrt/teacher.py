"""From the teacher's detections to a branch that the student can learn from (§3.5).

A teacher that is the student's own average errs in the student's own ways, and training on its
labels as if they were true feeds those errors back. So it may teach only what it knows:

    how many   a class gets as many labels as the source has boxes of it, times its trust (quota.py, trust.py)
    the rest   a detection that gets no label is a doubt, not background (rtdetr/doubts.py)
    boxes      the box loss counts by trust squared: a poor detector that copies its own boxes breeds larger ones
    size       labels that are larger than the source's boxes are also shown small, four images to a frame (mosaic.py)
    weight     the loss is divided by at least the source's usual number of boxes, so few labels weigh little

--hard-labels gives the paper's loss instead: λ · q̄ · L_det, with pseudo-labels taken for true ones.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rtdetr import RTDETR, Doubts, Targets

from .branches import Branch, labelled
from .cap import CAP, PseudoLabels, View
from .config import Config
from .data.loader import Annotations
from .mic import confident_labels
from .mosaic import mosaic, oversize
from .prototypes import Prototypes
from .quota import Quota
from .system.processes import all_sum
from .trust import Trust
from .views import Pair, student_view


class Teaching(NamedTuple):
    """What the teacher saw in a step, and what came of it. A fixed labeller has only the first three."""

    target: Pair
    pseudo: PseudoLabels
    doubts: Doubts
    candidates: View | None = None  # its detections, on the fake view if CAP is on
    pyramid: list[Tensor] | None = None  # its encoder's maps of the real view


def as_doubts(logits: Tensor, boxes: Tensor) -> Doubts:
    """(B, Q, K), (B, Q, 4): every detection, at its own score."""
    scores, labels = logits.sigmoid().max(-1)
    return Doubts(boxes, labels, scores, crowd=torch.zeros_like(labels, dtype=torch.bool))


class Tutor(nn.Module):
    """Chooses the target's labels, and how the student learns from them."""

    def __init__(self, cfg: Config, counts: Tensor, images: int) -> None:
        """`counts` (K,) are the boxes of each class in the source's `images`."""
        super().__init__()
        self.cfg, self.usual_boxes = cfg, max(1.0, cfg.batch_size * counts.sum().item() / images)  # in a batch
        self.trust = Trust(len(counts))
        self.quota = Quota(cfg.quota * counts / images, all_sum=all_sum)
        tau_q = self.within_quota if cfg.quota else cfg.tau_q
        self.cap = CAP(
            counts, cfg.tau_cls, cfg.tau_box, cfg.tau_proto, tau_q, cfg.kappa, cfg.temperature, softmax=False
        )

    def within_quota(self, values: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
        return self.quota(values, labels, mask, share=self.trust())

    @torch.no_grad()
    def label(self, teacher: RTDETR, target: Pair, prototypes: Prototypes, slots: int) -> Teaching:
        """With CAP the teacher sees both views; without it, the real one serves twice."""
        cfg, B = self.cfg, len(target.real)
        _, pyramid = teacher.encode(torch.cat(target) if cfg.cap else target.real)
        out = teacher.decoder(pyramid)
        real = View(out.logits[:B], out.boxes[:B], out.queries[-1, :B])
        fake = View(out.logits[-B:], out.boxes[-B:], out.queries[-1, -B:])

        def above_floor(scores: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
            """As in CAP, τ_cls keeps a class that the target lacks from filling its quota with noise."""
            return self.within_quota(scores, labels, mask).maximum(self.cap.tau[0] * prototypes.level)

        if cfg.cap:  # §3.4
            pseudo = self.cap(real, fake, prototypes.vectors, slots, prototypes.level)
        else:
            threshold = above_floor if cfg.quota else cfg.threshold
            boxes, labels, mask = confident_labels(real.logits, real.boxes, threshold, slots, softmax=False)
            pseudo = PseudoLabels(boxes, labels, mask, quality=mask.any(1).float())
        return Teaching(target, pseudo, as_doubts(real.logits, real.boxes), fake, [x[:B] for x in pyramid])

    def recall(self, target: Pair, cached: Annotations) -> Teaching:
        """A fixed labeller's answer (labeller.py), which needs no pass."""
        return Teaching(target, PseudoLabels(*cached.labels, cached.labels.mask.any(1).float()), cached.doubts)

    def lesson(self, teaching: Teaching, source: Targets) -> Branch:
        """The target's branch. `source` are the step's true boxes."""
        cfg, pseudo = self.cfg, teaching.pseudo
        images, known = teaching.target.real, Annotations(Targets(*pseudo[:3]), teaching.doubts)
        if cfg.mosaic and cfg.weak_strong and not (cfg.hard_labels or cfg.teacher):
            # Some images stay whole, since the target's objects may truly be larger.
            images, known = mosaic(images, known, chance=oversize(known.labels, source).clamp(max=cfg.mosaic))
        branch = labelled(*student_view(images, known, cfg))
        if cfg.hard_labels:  # an image without labels has q̄ = 0: it is unknown, not background
            quality = pseudo.quality * branch.labels.mask.any(1)
            no_doubts = branch.doubts._replace(scores=0 * branch.doubts.scores)
            return branch._replace(doubts=no_doubts, weight=cfg.lam * quality * branch.weight)
        weight = cfg.lam * branch.weight.clamp(max=1 / self.usual_boxes)
        if cfg.teacher:  # whose boxes are not the student's own
            return branch._replace(weight=weight)
        trust = self.trust()[branch.labels.labels] * branch.labels.mask  # (B, M)
        return branch._replace(weight=weight, box_weight=(trust**2).sum(1) / branch.labels.mask.sum(1).clamp(min=1))
