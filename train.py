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
from ssrt.ema import EMA, momentum
from ssrt.matcher import domain_aware_cost
from ssrt.mic import confident_labels, mask_blocks
from ssrt.optim import Optimizer
from ssrt.prototypes import Prototypes
from ssrt.report import Teaching, teaching_stats
from ssrt.run import Run
from ssrt.runtime import processes, total
from ssrt.views import make_views


class Prediction(NamedTuple):
    """The student's pass over all branches, which lie one after another along the batch."""

    out: Output
    targets: Targets
    cost: Tensor  # (L, images, Q, M). With DAM, B more images follow: the target's cost without it
    mask: Tensor  # (images, M): the real boxes of each image in `cost`
    teaching: Teaching | None
    adversarial: Tensor  # (): AQT's loss
    accuracy: dict[str, Tensor]  # of its discriminators


class SSRT(nn.Module):
    """The step on either side of its one visit to the host: `forward` up to the matching cost, then `loss`."""

    def __init__(self, cfg: Config, student: RTDETR, counts: Tensor) -> None:
        super().__init__()
        spec, device = student.spec, student.backbone.mean.device
        self.cfg, self.student, self.ema = cfg, student, EMA(student)
        self.prototypes = Prototypes(len(counts), spec.dim, cfg.beta, cfg.tau_src)
        self.cap = CAP(counts, cfg.tau_cls, cfg.tau_box, cfg.tau_proto, cfg.tau_q, cfg.kappa, cfg.temperature)
        self.aqt = AQT(spec.encoder_dim, spec.dim, 2, spec.layers, cfg.aqt_weights, cfg.aqt_gamma) if cfg.aqt else None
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
            passed = (on_real.logits.amax(-1).sigmoid() >= self.cfg.threshold).long()
            pseudo = PseudoLabels(boxes, labels, mask, mask.any(1).float(), passed)
        return Teaching(real, fake, on_fake, pseudo), [x[:B] for x in pyramid]

    def forward(self, batch: Batch, t: Tensor) -> Prediction:
        """`t` runs from 0 to 1 over the adaptation. During the burn-in, the batch has no target images."""
        cfg, (B, M), adapting = self.cfg, batch.targets.mask.shape, batch.target is not None
        view, truth = make_views(batch, cfg)

        # 1. The branches: what the student will see, and what it should find there.
        branches = [(view.source, truth)]
        if adapting and cfg.fake:
            branches.append((view.source_fake, truth))
        teaching = None
        if adapting and cfg.self_train:
            teaching, teacher_pyramid = self.teach(view.target, view.target_fake, M)
            pseudo = teaching.pseudo
            branches.append((view.target, Targets(pseudo.boxes, pseudo.labels, pseudo.mask).padded(M)))
        target = slice((len(branches) - 1) * B, len(branches) * B)
        if cfg.strong:
            branches = [(augment.strong(images), labels) for images, labels in branches]
        if adapting and cfg.mask:
            images, labels = branches.pop()
            block = round((cfg.shape[0] * cfg.shape[1]) ** 0.5 / 20)  # 32 px at 640
            branches.append((mask_blocks(augment.colour_jitter(images), block), labels))
        if adapting and cfg.aqt:  # a plain target view without labels, for the discriminators alone
            branches.append((view.target, Targets(truth.boxes, truth.labels, torch.zeros_like(truth.mask))))

        # 2. The student sees them as one batch, so BatchNorm learns one set of statistics for both domains.
        images = torch.cat([images for images, _ in branches])
        targets = Targets(*map(torch.cat, zip(*(labels for _, labels in branches), strict=True)))
        with self.autocast(images):
            projected, pyramid = self.student.encode(images)
            out = self.student.decoder(pyramid, targets)

        adversarial, accuracy = t.new_zeros(()), {}
        if adapting and self.aqt:  # the discriminators compare the first branch with the last
            stages = [[torch.cat([x[:B], x[-B:]]) for x in maps] for maps in (projected, pyramid)]
            queries = torch.cat([out.queries[:, :B], out.queries[:, -B:]], 1)
            domain = torch.cat([t.new_zeros(B), t.new_ones(B)])
            with self.autocast(images):
                adversarial, accuracy = self.aqt(stages, queries, domain)

        # 3. The matching cost. DAM (§3.3) compares queries, so the teacher decodes the student's tokens.
        cost, mask = matching_cost(out.layer_logits, out.layer_boxes, targets), targets.mask
        if adapting and cfg.dam:
            with torch.no_grad(), self.autocast(images):
                aligned = self.ema.teacher.decoder(teacher_pyramid, selected=out.selected[target]).queries
            standard = cost[:, target].clone()
            cost[1:, target] = domain_aware_cost(  # not layer 0, the encoder head
                standard[1:], mask[target], out.queries[:, target], aligned, t, cfg.rho, cfg.dam_scale, total
            )
            cost, mask = torch.cat([cost, standard], 1), torch.cat([mask, mask[target]])
        return Prediction(out, targets, cost, mask, teaching, adversarial, accuracy)

    def loss(self, p: Prediction, match: Tensor, adapting: bool) -> tuple[Tensor, dict[str, Tensor]]:
        """The objective (§3.6), given `assign`'s match. Also updates the prototypes."""
        cfg, B, stats = self.cfg, self.cfg.batch_size, {}
        per_image = detection_loss(p.out, p.targets, match[:, : len(p.targets.mask)]).view(-1, B)  # (branches, B)
        boxes = total(p.targets.mask.view(len(per_image), -1).sum(1)).clamp(min=1) / processes()
        per_image = per_image / boxes[:, None]  # as in RT-DETR, a branch's loss is per box

        # 4. The source, real and fake, and the consistency between the two.
        loss = stats["loss_source"] = per_image[0].sum()
        if adapting and cfg.fake:
            stats["loss_fake"] = per_image[1].sum()
            gap = stats["loss_source"] - stats["loss_fake"]
            stats["loss_consistency"] = cfg.alpha * gap * total(gap).sign()  # |gap|, of all processes together
            loss = loss + stats["loss_fake"] + stats["loss_consistency"]

        # 5. The target (§3.5), and AQT. An image without pseudo-labels has q̄ = 0: it is unknown, not background.
        if p.teaching:
            branch = 1 + cfg.fake
            stats["loss_target"] = cfg.lam * (p.teaching.pseudo.quality * per_image[branch]).sum()
            loss = loss + stats["loss_target"]
            stats |= teaching_stats(p.teaching, cfg.cap)
            if cfg.dam:
                with_dam, without = match[1:, branch * B : (branch + 1) * B], match[1:, -B:]
                stats["dam_changed"] = (with_dam != without).sum() / len(with_dam)  # a decoder layer
        if p.accuracy:
            loss = loss + p.adversarial
            stats |= {"loss_adversarial": p.adversarial} | {f"accuracy_{kind}": x for kind, x in p.accuracy.items()}

        # 6. The prototypes (§3.4) follow the last layer's queries that were matched to true source boxes.
        matched, labels = match[-1, :B], p.targets.labels[:B]  # (B, M)
        image, query = torch.arange(B, device=match.device)[:, None], matched.clamp(min=0)
        confidence = p.out.logits[image, query, labels].sigmoid()
        self.prototypes.update(p.out.queries[-1, image, query], labels, confidence, matched >= 0, total)

        stats["loss"] = loss
        return loss, {name: value.detach().float() for name, value in stats.items()}


Step = Callable[[Batch, int], tuple[dict[str, Tensor], Teaching | None]]


def make_step(model: SSRT, optimizer: Optimizer) -> Step:
    """One training step. Speed and distribution are applied here, from outside."""
    cfg = model.cfg
    predict: Callable[..., Prediction] = model
    score = model.loss
    if cfg.compile:
        predict, score = runtime.compiled(model, cfg.cuda_graphs), runtime.compiled(score, cfg.cuda_graphs)
    if processes() > 1:  # AQT's parameters idle through the burn-in
        predict = DistributedDataParallel(predict, broadcast_buffers=False, find_unused_parameters=cfg.aqt)

    def step(batch: Batch, number: int) -> tuple[dict[str, Tensor], Teaching | None]:
        adaptation = cfg.steps - cfg.burn_in
        t = torch.full((), max(0, number - cfg.burn_in) / max(1, adaptation), device=batch.source.device)
        if cfg.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        optimizer.begin()
        p = predict(batch, t)
        match = assign(p.cost, p.mask)  # the visit to the host
        loss, stats = score(p, match, batch.target is not None)
        loss.backward()
        stats["sound"] = optimizer.finish(loss, number).float()  # clip and AdamW, unless a value is not finite

        # 7. The teacher follows. Its memory is kept short enough to forget the burn-in.
        memory = adaptation / 8 if number >= cfg.burn_in else math.inf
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
