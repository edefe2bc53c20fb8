"""Train RT-DETR on a labelled source domain, and adapt it to an unlabelled target domain.

    python train.py --src cityscapes --tgt foggy

`SSRT.forward` is Algorithm 1 of SSRT-DETR, top to bottom. Every other method is the same step with
other switches (ssrt/config.py). Shapes are named as in rtdetr/__init__.py. "Target" is always the
domain; boxes with their classes are "labels", and the source's are the "truth".

    L = L_SR + L_SF + λ · L_det(target, as ssrt/teacher.py teaches it) + α · |L_SR - L_SF|        (§3.6)
"""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from rtdetr import RTDETR, Output, Targets
from rtdetr.assign import assign, matching_cost
from rtdetr.boxes import iou_giou
from rtdetr.loss import detection_loss
from ssrt.aqt import AQT
from ssrt.branches import Branch, labelled, stack, unlabelled
from ssrt.config import Config
from ssrt.data.loader import Batch
from ssrt.dense import DenseHead
from ssrt.ema import EMA, momentum
from ssrt.matcher import domain_aware_cost
from ssrt.prototypes import Prototypes
from ssrt.run.log import teaching_stats
from ssrt.run.optim import Optimizer
from ssrt.run.run import Run
from ssrt.system.capture import Captured
from ssrt.system.device import has_bfloat16
from ssrt.system.errors import plain_errors
from ssrt.system.processes import all_sum, distributed
from ssrt.teacher import Teaching, Tutor
from ssrt.views import disturb, like_source, make_views

Stats = dict[str, Tensor]  # named values, each of which the run logs
Step = Callable[[Batch, int], tuple[Stats, Teaching | None]]


class SSRT(nn.Module):
    def __init__(self, cfg: Config, student: RTDETR, counts: Tensor, images: int) -> None:
        """`counts` (K,) are the boxes of each class in the source's `images`."""
        super().__init__()
        spec, K = student.spec, len(counts)
        self.cfg, self.student, self.ema = cfg, student, EMA(student)
        self.prototypes = Prototypes(K, spec.dim, cfg.beta, cfg.tau_src)
        self.tutor = Tutor(cfg, counts, images)
        self.aqt = AQT(spec.encoder_dim, spec.dim, 2, spec.layers, cfg.aqt_weights, cfg.aqt_gamma) if cfg.aqt else None
        self.dense = DenseHead(spec.encoder_dim, K, mal=cfg.mal) if cfg.dense else None
        self.to(student.backbone.mean.device).train()

    def forward(self, batch: Batch, t: Tensor) -> tuple[Tensor, Stats, Teaching | None]:
        """The loss of one step. `t` runs from 0 to 1 over the adaptation."""
        cfg, teaching = self.cfg, None
        stats: Stats = {}

        # 1. Views. A branch is images, what to find in them, and their weight. The burn-in has only the first.
        source, target, truth = make_views(batch, cfg)
        branches = {"source": labelled(disturb(source.real, cfg), truth)}
        if batch.adapting and cfg.fake:
            branches["fake"] = labelled(disturb(source.fake, cfg), truth)

        # 2. The teacher labels the target (§3.4-3.5), unless a fixed labeller has done so already.
        if batch.pseudo:
            teaching = self.tutor.recall(target, batch.pseudo)
        elif batch.adapting and cfg.self_train:
            teaching = self.tutor.label(self.ema.teacher, target, self.prototypes, slots=truth.labels.mask.shape[1])
        if teaching:
            branches["target"] = self.tutor.lesson(teaching, truth.labels)
            stats |= teaching_stats(teaching, len(self.student.classes)) | {"trust": self.tutor.trust()}
        if batch.adapting and cfg.aqt:
            branches["unlabelled"] = unlabelled(like_source(target.real, cfg), like=branches["source"])

        # 3. The student sees all branches as one batch, so BatchNorm learns one set of statistics for both domains.
        seen, rows = stack(branches)
        projected, pyramid = self.student.encode(seen.images)
        out = self.student.decoder(pyramid, seen.labels)

        # 4. Match queries to boxes, with DAM on the target (§3.3).
        cost = matching_cost(out.layer_logits, out.layer_boxes, seen.labels)  # (L, images, Q, M)
        if teaching and cfg.dam:
            stats["dam_changed"] = self.add_dam(cost, out, seen, rows["target"], teaching, t)
        match = assign(cost, seen.labels.mask)  # (L, images, M); the step's one visit to the host

        # 5. The objective (§3.6), then the heads that only training has.
        per_image = seen.weight * detection_loss(out, seen.labels, match, cfg.mal, seen.doubts, seen.box_weight)
        terms = {name: per_image[rows[name]].sum() for name in rows if name != "unlabelled"}
        if "fake" in terms:
            gap = terms["source"] - terms["fake"]
            terms["consistency"] = cfg.alpha * gap * all_sum(gap).sign()  # |gap|, of all processes together
        if self.dense:
            terms["dense"] = self.dense_loss(pyramid, seen, rows)
        if self.aqt and batch.adapting:
            terms["adversarial"] = self.aqt_loss([projected, pyramid], out, rows, stats)
        loss = torch.stack(list(terms.values())).sum()

        # 6. The prototypes (§3.4) follow the last layer's queries that were matched to true source boxes.
        self.follow_source(out, match[-1, rows["source"]], seen.take(rows["source"]).labels)

        stats |= {f"loss_{name}": term for name, term in terms.items()} | {"loss": loss}
        return loss, {name: value.detach().float() for name, value in stats.items()}, teaching

    @torch.no_grad()
    def add_dam(self, cost: Tensor, out: Output, seen: Branch, rows: slice, teaching: Teaching, t: Tensor) -> Tensor:
        """Adds DAM's term to these rows of `cost`. Returns how many labels it gives another cheapest query."""
        cfg, teacher = self.cfg, self.ema.teacher
        # DAM compares queries, so the teacher decodes the student's tokens, which lie in the student's frame.
        pyramid = teacher.encode(seen.images[rows])[1] if cfg.reframes else teaching.pyramid
        aligned = teacher.decoder(pyramid, selected=out.selected[rows]).queries
        standard, mask = cost[1:, rows], seen.labels.mask[rows]  # not layer 0, the encoder head
        aware = domain_aware_cost(standard, mask, out.queries[:, rows], aligned, t, cfg.rho, cfg.dam_scale, all_sum)
        changed = (aware.argmin(2) != standard.argmin(2)) & mask
        cost[1:, rows] = aware
        return changed.sum() / len(aware)

    @torch.no_grad()
    def follow_source(self, out: Output, matched: Tensor, truth: Targets) -> None:
        """`matched` (B, M) is each true box's query. The source is the batch's first B images."""
        B, mask, query = len(matched), matched >= 0, matched.clamp(min=0)
        image = torch.arange(B, device=query.device)[:, None]
        confidence = out.logits[image, query, truth.labels].sigmoid()
        self.prototypes.update(out.queries[-1, image, query], truth.labels, confidence, mask, all_sum)
        iou, _ = iou_giou(out.boxes[image, query], truth.boxes)
        self.tutor.trust.update(out.logits[:B], query, truth.labels, iou, mask, all_sum)

    def dense_loss(self, pyramid: list[Tensor], seen: Branch, rows: dict[str, slice]) -> Tensor:
        """Only on the branches whose boxes come from elsewhere: the source's, and a fixed labeller's."""
        assert self.dense is not None
        names = ("source", "fake", "target") if self.cfg.teacher else ("source", "fake")
        first = slice(max(rows[name].stop for name in names if name in rows))
        known = seen.take(first)
        return (known.weight * self.dense([x[first] for x in pyramid], known.labels, known.doubts)).sum()

    def aqt_loss(self, stages: list[list[Tensor]], out: Output, rows: dict[str, slice], stats: Stats) -> Tensor:
        """Source against target. Adds the discriminators' accuracies to `stats`."""
        assert self.aqt is not None
        source, target = rows["source"], rows["unlabelled"]
        stages = [[torch.cat([x[source], x[target]]) for x in maps] for maps in stages]
        queries = torch.cat([out.queries[:, source], out.queries[:, target]], 1)
        domain = torch.arange(queries.shape[1], device=queries.device) >= source.stop
        loss, accuracy = self.aqt(stages, queries, domain.float())
        stats |= {f"accuracy_{kind}": x for kind, x in accuracy.items()}
        return loss


def make_step(model: SSRT, optimizer: Optimizer) -> Step:
    """Gradients, update, moving average. Precision, speed and distribution are applied here, from outside."""
    cfg, device, parameters = model.cfg, model.student.backbone.mean.device, [*optimizer.parameters.values()]
    forward = torch.compile(model, fullgraph=True, dynamic=False) if cfg.compile else model
    forward = distributed(forward, some_idle=len([*model.parameters()]) > len([*model.student.parameters()]))
    # Only the networks' products run in bfloat16. Boxes, costs and losses stay in float32.
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device))

    def backward(batch: Batch, t: Tensor) -> tuple[Stats, Teaching | None, list[Tensor | None]]:
        optimizer.adamw.zero_grad()
        with autocast:
            loss, stats, teaching = forward(batch, t)
        loss.backward()
        return stats, teaching, [p.grad for p in parameters]

    differentiate = Captured(backward, state=[*model.buffers()]) if cfg.cuda_graphs else backward

    def step(batch: Batch, number: int) -> tuple[Stats, Teaching | None]:
        if cfg.aqt:  # normalised beside the source, a target without any loss would lie where no label reaches
            model.student.update_statistics(not batch.adapting)
        optimizer.begin()
        stats, teaching, gradients = differentiate(batch, torch.full((), cfg.progress(number), device=device))
        sound = optimizer.finish(gradients, stats["loss"], number)  # clip and AdamW, unless a value is not finite

        # 7. The teacher follows. Its memory is kept short enough to forget the burn-in.
        memory = (cfg.steps - cfg.burn_in) / 8 if number >= cfg.burn_in else torch.inf
        model.ema.update(momentum(number, cfg.mu, memory))
        return stats | {"sound": sound.float()}, teaching

    return step


def main(argv: list[str] | None = None) -> Path:
    with plain_errors(), Run(argv) as run:
        model = SSRT(run.cfg, run.student, run.counts, run.images)
        optimizer = Optimizer(model, run.cfg)
        run.restore(model, model.ema.teacher, optimizer)
        step = make_step(model, optimizer)
        run.rehearse(step)  # says what the run will cost
        for number, batch in run.batches():
            stats, teaching = step(batch, number)
            run.record(stats, teaching)  # logs, scores and saves, each when due
    return run.out  # the run's folder


def command() -> None:  # ssrt-train, which would take a returned value for an error
    main()


if __name__ == "__main__":
    main()
