"""Train RT-DETR on a labelled source domain, and adapt it to an unlabelled target domain.

    python train.py --src cityscapes --tgt foggy

This is Algorithm 1 of SSRT-DETR, top to bottom. Every other method is the same step with other
switches (ssrt/config.py). Shapes are named as in rtdetr/__init__.py.

    L = L_SR + L_SF + λ · q̄ · L_det(target, pseudo-labels) + α · |L_SR - L_SF|        (§3.6)
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rtdetr import RTDETR, Output, Targets
from rtdetr.assign import assign, matching_cost
from rtdetr.loss import detection_loss
from ssrt import runtime
from ssrt.aqt import AQT
from ssrt.cap import CAP, PseudoLabels, View
from ssrt.cli import plain_errors
from ssrt.config import Config
from ssrt.data import augment
from ssrt.data.loader import Batch
from ssrt.dense import DenseHead
from ssrt.ema import EMA, momentum
from ssrt.matcher import domain_aware_cost
from ssrt.mic import confident_labels
from ssrt.optim import Optimizer
from ssrt.prototypes import Prototypes
from ssrt.report import Teaching, teaching_stats
from ssrt.run import Run
from ssrt.runtime import processes, total
from ssrt.views import make_views, student_view

Stats = dict[str, Tensor]  # named values, as a step logs them


class Prediction(NamedTuple):
    """The student's pass over all branches, which lie one after another along the batch."""

    branches: list[str]
    out: Output
    targets: Targets
    cost: Tensor  # (L, images, Q, M)
    teaching: Teaching | None
    terms: Stats  # of the objective, from the heads that only training has
    stats: Stats


def box_count(mask: Tensor) -> Tensor:
    """As in RT-DETR, a branch's loss is divided by its number of boxes, averaged over the processes."""
    return total(mask.sum()).clamp(min=1) / processes()


class SSRT(nn.Module):
    """The step on either side of its one visit to the host: `forward` up to the matching cost, then `loss`."""

    def __init__(self, cfg: Config, student: RTDETR, counts: Tensor) -> None:
        super().__init__()
        spec, device = student.spec, student.backbone.mean.device
        self.cfg, self.student, self.ema = cfg, student, EMA(student)
        self.prototypes = Prototypes(len(counts), spec.dim, cfg.beta, cfg.tau_src)
        self.cap = CAP(counts, cfg.tau_cls, cfg.tau_box, cfg.tau_proto, cfg.tau_q, cfg.kappa, cfg.temperature)
        self.aqt = AQT(spec.encoder_dim, spec.dim, 2, spec.layers, cfg.aqt_weights, cfg.aqt_gamma) if cfg.aqt else None
        self.dense = DenseHead(spec.encoder_dim, len(counts), mal=cfg.mal) if cfg.dense else None
        self.mixed_precision = runtime.has_bfloat16(device)
        self.to(device).train()

    def autocast(self, like: Tensor) -> torch.autocast:
        """Only networks run in bfloat16. Boxes, costs and losses stay in float32."""
        return torch.autocast(like.device.type, torch.bfloat16, enabled=self.mixed_precision)

    @torch.no_grad()
    def teach(self, real: Tensor, fake: Tensor, slots: int) -> tuple[Teaching, list[Tensor]]:
        """The teacher labels the target. Also returns its encoder's maps of the real view, for DAM."""
        B, teacher = len(real), self.ema.teacher
        with self.autocast(real):
            _, pyramid = teacher.encode(torch.cat([real, fake]) if self.cfg.cap else real)
            out = teacher.decoder(pyramid)
        on_real = View(out.logits[:B], out.boxes[:B], out.queries[-1, :B])
        on_fake = View(out.logits[-B:], out.boxes[-B:], out.queries[-1, -B:])  # without CAP, the real view again
        if self.cfg.cap:  # §3.4
            pseudo = self.cap(on_real, on_fake, self.prototypes.vectors, slots, self.prototypes.level)
        else:
            boxes, labels, mask = confident_labels(on_real.logits, on_real.boxes, self.cfg.threshold, slots)
            pseudo = PseudoLabels(boxes, labels, mask, quality=mask.any(1).float())
        return Teaching(real, fake, on_fake, pseudo), [x[:B] for x in pyramid]

    def forward(self, batch: Batch, t: Tensor) -> Prediction:
        """`t` runs from 0 to 1 over the adaptation."""
        cfg, (B, M), teaching = self.cfg, batch.targets.mask.shape, None
        terms: Stats = {}
        stats: Stats = {}
        view, truth = make_views(batch, cfg)
        disturb = augment.strong if cfg.strong else nn.Identity()

        # 1. The branches: what the student will see, and what it should find there. The burn-in has only the first.
        branches = {"source": (disturb(view.source), truth)}
        if batch.adapting and cfg.fake:
            branches["fake"] = disturb(view.source_fake), truth
        if batch.adapting and cfg.self_train:
            teaching, teacher_pyramid = self.teach(view.target, view.target_fake, M)
            pseudo = Targets(teaching.pseudo.boxes, teaching.pseudo.labels, teaching.pseudo.mask).padded(M)
            branches["target"] = student_view(view.target, pseudo, cfg)
        if batch.adapting and cfg.aqt:  # for the discriminators alone
            branches["unlabelled"] = view.target, truth._replace(mask=torch.zeros_like(truth.mask))
        rows = {name: slice(i * B, (i + 1) * B) for i, name in enumerate(branches)}

        # 2. The student sees them as one batch, so BatchNorm learns one set of statistics for both domains.
        images = torch.cat([images for images, _ in branches.values()])
        targets = Targets(*map(torch.cat, zip(*(labels for _, labels in branches.values()), strict=True)))
        with self.autocast(images):
            projected, pyramid = self.student.encode(images)
            out = self.student.decoder(pyramid, targets)

            # Heads that only training has: plus's, then AQT's.
            if self.dense:  # on true labels alone, or it would learn all that the teacher missed as background
                labelled = slice(2 * B if "fake" in branches else B)
                dense = self.dense([x[labelled] for x in pyramid], Targets(*(x[labelled] for x in targets)))
                terms["dense"] = dense.sum() / box_count(truth.mask)
            if batch.adapting and self.aqt:
                s, u = rows["source"], rows["unlabelled"]
                stages = [[torch.cat([x[s], x[u]]) for x in maps] for maps in (projected, pyramid)]
                queries = torch.cat([out.queries[:, s], out.queries[:, u]], 1)
                domain = torch.cat([t.new_zeros(B), t.new_ones(B)])
                terms["adversarial"], accuracy = self.aqt(stages, queries, domain)
                stats |= {f"accuracy_{kind}": x for kind, x in accuracy.items()}

        # 3. The matching cost. DAM (§3.3) compares queries, so the teacher decodes the student's tokens.
        cost = matching_cost(out.layer_logits, out.layer_boxes, targets)
        if teaching and cfg.dam:
            target = rows["target"]
            with torch.no_grad(), self.autocast(images):
                if cfg.weak_strong:  # the student's tokens lie in its own frame
                    _, teacher_pyramid = self.ema.teacher.encode(images[target])
                aligned = self.ema.teacher.decoder(teacher_pyramid, selected=out.selected[target])
            standard, mask = cost[1:, target], targets.mask[target]  # not layer 0, the encoder head
            aware = domain_aware_cost(
                standard, mask, out.queries[:, target], aligned.queries, t, cfg.rho, cfg.dam_scale, total
            )
            stats["dam_changed"] = ((aware.argmin(2) != standard.argmin(2)) & mask).sum() / len(aware)
            cost[1:, target] = aware
        return Prediction(list(branches), out, targets, cost, teaching, terms, stats)

    def loss(self, p: Prediction, match: Tensor) -> tuple[Tensor, Stats]:
        """The objective (§3.6), given `assign`'s match. Also updates the prototypes."""
        cfg, B, terms, stats = self.cfg, self.cfg.batch_size, dict(p.terms), dict(p.stats)
        per_image = detection_loss(p.out, p.targets, match, cfg.mal)
        mask = dict(zip(p.branches, p.targets.mask.split(B), strict=True))
        L_det = {name: x / box_count(mask[name]) for name, x in zip(mask, per_image.split(B), strict=True)}  # each (B,)

        # 4. The source, real and fake, and the consistency between the two.
        terms["source"] = L_det["source"].sum()
        if "fake" in L_det:
            terms["fake"] = L_det["fake"].sum()
            gap = terms["source"] - terms["fake"]
            terms["consistency"] = cfg.alpha * gap * total(gap).sign()  # |gap|, of all processes together

        # 5. The target (§3.5). An image without pseudo-labels has q̄ = 0: it is unknown, not background.
        if p.teaching:
            quality = p.teaching.pseudo.quality * mask["target"].any(1)  # all may have left the student's frame
            terms["target"] = cfg.lam * (quality * L_det["target"]).sum()
            stats |= teaching_stats(p.teaching)

        loss = torch.stack(list(terms.values())).sum()
        stats |= {f"loss_{name}": term for name, term in terms.items()} | {"loss": loss}

        # 6. The prototypes (§3.4) follow the last layer's queries that were matched to true source boxes.
        matched, labels = match[-1, :B], p.targets.labels[:B]  # (B, M)
        image, query = torch.arange(B, device=match.device)[:, None], matched.clamp(min=0)
        confidence = p.out.logits[image, query, labels].sigmoid()
        self.prototypes.update(p.out.queries[-1, image, query], labels, confidence, matched >= 0, total)

        return loss, {name: value.detach().float() for name, value in stats.items()}


Step = Callable[[Batch, int], tuple[Stats, Teaching | None]]


def make_step(model: SSRT, optimizer: Optimizer) -> Step:
    """One training step. Speed and distribution are applied here, from outside."""
    cfg = model.cfg
    predict: Callable[..., Prediction] = model
    score = model.loss
    if cfg.compile:
        predict, score = runtime.compiled(model, cfg.cuda_graphs), runtime.compiled(score, cfg.cuda_graphs)
    if processes() > 1:  # AQT's parameters idle through the burn-in
        predict = DistributedDataParallel(predict, broadcast_buffers=False, find_unused_parameters=cfg.aqt)

    def step(batch: Batch, number: int) -> tuple[Stats, Teaching | None]:
        t = torch.full((), cfg.progress(number), device=batch.source.device)
        if cfg.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        optimizer.begin()
        p = predict(batch, t)
        match = assign(p.cost, p.targets.mask)  # the visit to the host
        loss, stats = score(p, match)
        loss.backward()
        stats["sound"] = optimizer.finish(loss, number).float()  # clip and AdamW, unless a value is not finite

        # 7. The teacher follows. Its memory is kept short enough to forget the burn-in.
        memory = (cfg.steps - cfg.burn_in) / 8 if number >= cfg.burn_in else math.inf
        model.ema.update(momentum(number, cfg.mu, memory))
        return stats, p.teaching

    return step


def main(argv: list[str] | None = None) -> None:
    with plain_errors(), Run(argv) as run:
        model = SSRT(run.cfg, run.student, run.counts)
        optimizer = Optimizer(model, run.cfg)
        run.restore(model, model.ema.teacher, optimizer)
        step = make_step(model, optimizer)
        for number, batch in run.batches():
            stats, teaching = step(batch, number)
            run.record(stats, teaching)  # logs, scores and saves, each when due


if __name__ == "__main__":
    main()
