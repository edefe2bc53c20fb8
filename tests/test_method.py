"""Each equation of the adaptation methods, against a worked example or a plain loop."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import learner, random_batch, spy
from torch import nn
from torchvision.ops import box_convert, box_iou

from rtdetr import Doubts, Targets
from rtdetr.loss import detection_loss, matchability_aware
from ssrt import aqt, augment
from ssrt.branches import labelled
from ssrt.cap import CAP, View, relative_frequency
from ssrt.cut.model import patch_nce
from ssrt.data.loader import Annotations
from ssrt.dense import DenseHead, cheapest_tokens
from ssrt.ema import EMA, momentum
from ssrt.matcher import domain_aware_cost
from ssrt.mic import confident_labels, mask_blocks
from ssrt.prototypes import Prototypes
from ssrt.run.optim import rate
from ssrt.run.settings import configure
from ssrt.style import translate
from ssrt.views import make_views, move, student_view

T = torch.tensor


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def test_dam_worked_example():
    standard = T([[2.0, 99.0], [5.0, 99.0]])[None, None]  # the second box is padding
    student, teacher = T([[1.0, 0], [0, 1]])[None, None], T([[1.0, 0], [1, 0]])[None, None]  # dom = 0 and 1
    mask = T([[True, False]])

    def added(t, **options):
        return (domain_aware_cost(standard, mask, student, teacher, T(t), 0.5, **options) - standard)[
            0, 0, :, 0
        ].tolist()

    assert added(0.0, scale="all") == pytest.approx([0, 0.5 * 3.5 / 0.5])
    assert added(0.5, scale="all") == pytest.approx([0, 0.5 * 3.5 / 0.5 / 2])
    assert added(0.0, scale="margin") == pytest.approx([0, 0.5 * (5 - 2) / 0.5])
    assert added(1.0) == pytest.approx([0, 0])


def test_dam_is_idle_where_gamma_is_undefined_or_negative():
    cost, queries, mask = torch.rand(2, 1, 5, 3), torch.randn(2, 1, 5, 8), torch.ones(1, 3, dtype=torch.bool)
    assert domain_aware_cost(cost, mask, queries, queries, T(0.0)).equal(cost)
    assert domain_aware_cost(cost, ~mask, queries, -queries, T(0.0)).equal(cost)
    assert domain_aware_cost(-cost, mask, queries, -queries, T(0.0), scale="all").equal(-cost)


def test_the_teacher_decodes_the_students_tokens():
    model, _ = learner()
    teacher = model.ema.teacher
    _, pyramid = teacher.encode(torch.rand(1, 3, 64, 96))
    own = teacher.decoder(pyramid)
    imposed = teacher.decoder(pyramid, selected=own.selected.flip(1))
    torch.testing.assert_close(imposed.queries, own.queries.flip(2), atol=1e-4, rtol=1e-4)


def test_relative_frequency():
    assert relative_frequency(T([10, 100, 1000, 0])).tolist() == pytest.approx([0, 0.5, 1, 0], abs=1e-5)
    assert relative_frequency(T([7])).tolist() == [0.5]
    assert relative_frequency(T([7, 7])).tolist() == [0.5, 0.5]


def test_cap_worked_example():
    real = View(T([[[2.0]]]), T([[[0.5, 0.5, 0.4, 0.4]]]), T([[[3.0, 0]]]))
    fake = View(T([[[1.0]]]), T([[[0.5, 0.5, 0.4, 0.3]]]), T([[[0, 5.0]]]))  # IoU ¾; the mean query lies at 45°
    base = math.sqrt(sigmoid(2 / 2) * sigmoid(1 / 2)) * 0.75
    pseudo = CAP(T([5]), tau_cls=(0.5, 0.5))(real, fake, T([[1.0, 0]]), 1)
    assert pseudo.quality.item() == pytest.approx(base * sigmoid((0.5**0.5 - 0.4) / 0.5))
    assert pseudo.boxes.equal(real.boxes)
    unseen = CAP(T([5]), tau_cls=(0.5, 0.5), tau_q=0)(real, fake, torch.zeros(1, 2), 1)
    assert unseen.quality.item() == pytest.approx(base / 2)
    printed = CAP(T([5]), tau_cls=(0.5, 0.5), tau_q=0.7)(real, fake, T([[1.0, 0]]), 1)
    assert not printed.mask.any() and printed.quality.item() == 0


def plain_cap(real, fake, prototypes, r, slots, level):
    """One image, as the paper words it. Returns (q, class, box), best first."""

    def iou(a, b):
        return box_iou(*(box_convert(x[None], "cxcywh", "xyxy") for x in (a, b))).item()

    def candidates(view):
        found = [
            (z.max().item(), z.argmax().item(), box, F.normalize(q, dim=0)) for z, box, q in zip(*view, strict=True)
        ]
        return [x for x in found if sigmoid(x[0]) >= (0.9 - 0.2 * r[x[1]]) * level]

    good = []
    for z, c, box, query in candidates(fake):
        if same := [x for x in candidates(real) if x[1] == c]:
            z_real, _, real_box, real_query = max(same, key=lambda x: iou(box, x[2]))
            s = F.cosine_similarity((query + real_query) / 2, prototypes[c], 0).item()
            gate = sigmoid((s - (0.1 + 0.3 * r[c])) / 0.5)
            q = math.sqrt(sigmoid(z / 2) * sigmoid(z_real / 2)) * iou(box, real_box) * gate
            if iou(box, real_box) >= 0.7 - 0.2 * r[c] and q >= 0.15:
                good.append((q, c, real_box))
    good.sort(key=lambda x: -x[0])
    return [x for i, x in enumerate(good) if all(iou(x[2], better[2]) <= 0.7 for better in good[:i])][:slots]


@pytest.mark.parametrize("slots", [3, 40])
def test_cap_equals_loops(slots):
    real = View(torch.randn(3, 24, 3), 0.3 + 0.25 * torch.rand(3, 24, 4), torch.randn(3, 24, 4))
    fake = View(real.logits + torch.randn(3, 24, 3) / 2, real.boxes + torch.randn(3, 24, 4) / 40, torch.randn(3, 24, 4))
    prototypes = F.normalize(torch.randn(3, 4))
    cap = CAP(T([10, 100, 1000]), (0.9, 0.7), (0.7, 0.5), (0.1, 0.4), tau_q=0.15)
    pseudo = cap(real, fake, prototypes, slots, level=0.7)
    assert set(pseudo.passed.flatten().tolist()) == {0, 1, 2, 3, 4}  # every stage turns something down
    for b in range(3):
        q, labels, boxes = zip(
            *plain_cap([x[b] for x in real], [x[b] for x in fake], prototypes, [0, 0.5, 1], slots, 0.7), strict=True
        )
        assert pseudo.labels[b][pseudo.mask[b]].tolist() == list(labels)
        assert pseudo.boxes[b][pseudo.mask[b]].equal(torch.stack(boxes))
        assert pseudo.quality[b].item() == pytest.approx(sum(q) / len(q), abs=1e-5)


def test_prototypes_worked_example():
    prototypes = Prototypes(2, 2)
    prototypes.vectors[:] = T([[1.0, 0], [0, 1]])
    queries = T([[[0, 9.0], [2, 0], [-1, 0], [-1, 0]]])  # the third is unsure and the fourth is padding
    prototypes.update(queries, T([[0, 0, 0, 1]]), T([[0.9, 0.8, 0.1, 0.9]]), T([[True, True, True, False]]))
    torch.testing.assert_close(prototypes.vectors, F.normalize(T([[0.3 + 0.7 * 0.5, 0.7 * 0.5], [0, 1]])))
    assert prototypes.level.tolist() == pytest.approx([0.5 + 0.05 * (0.6 - 0.5), 0.5])


def test_ema_averages_buffers_and_ramps():
    ema = EMA(student := nn.BatchNorm1d(1))
    student.running_mean += 10
    ema.update(0.9)
    assert ema.teacher.running_mean.item() == pytest.approx(1)
    assert [momentum(step) for step in (0, 100, 10**6)] == [0, 0.9, 0.9996]
    assert momentum(10**6, memory=100) == 0.99


def test_schedule():
    cfg = learner(steps=120, burn_in=20, warmup=10)[0].cfg
    assert [rate(step, cfg) for step in (0, 9, 20, 70, 120)] == pytest.approx([0.1, 1, 1, 0.5, 0])


def test_the_objective_as_printed(monkeypatch):
    inside = spy(monkeypatch, "detection_loss")
    loss, _, teaching = learner(alpha=0.3, lam=1.5, hard_labels=True)[0](random_batch(), T(0.0))
    out, labels, match, *_ = inside["detection_loss"].args
    per_image = detection_loss(out, labels, match)
    boxes, q = labels.mask.sum(1), teaching.pseudo.quality
    real, fake = per_image[:2].sum() / boxes[:2].sum(), per_image[2:4].sum() / boxes[2:4].sum()
    target = (q[0] * per_image[4] + q[1] * per_image[5]) / boxes[4:].sum()
    assert target > 0
    torch.testing.assert_close(loss, real + fake + 1.5 * target + 0.3 * (real - fake).abs())


@pytest.mark.parametrize("method", ["ssrt", "mic"])
def test_no_pseudo_labels_is_no_target_loss_as_printed(method):
    loss, stats, _ = learner(method, tau_q=1, threshold=1, hard_labels=True)[0](random_batch(counts=(0, 0)), T(0.0))
    assert stats["loss_target"] == 0 and loss.isfinite()


def test_batch_norm_sees_all_branches_and_frozen_norms_none():
    batch = random_batch()
    other = batch._replace(target=batch.target // 4)
    for frozen in (False, True):
        outputs = [learner("mean-teacher", freeze_norms=frozen)[0](b, T(0.0))[1]["loss_source"] for b in (batch, other)]
        assert torch.allclose(*outputs) == frozen


def test_aqt_reverses_the_detectors_gradient_only(monkeypatch):
    module = aqt.AQT(16, 8, stages=2, layers=2, weights=(0.1, 0.2, 0.3, 0.4), gamma=2)
    maps, queries = torch.randn(2, 2, 16, 4, 6, requires_grad=True), torch.randn(2, 2, 5, 8, requires_grad=True)

    def gradients():
        loss, _ = module([[maps[0]], [maps[1]]], queries, T([0.0, 1.0]))
        return torch.autograd.grad(loss, [maps, queries, *module.parameters()])

    ours = gradients()
    monkeypatch.setattr(aqt, "reverse_gradient", lambda x: x)
    plain = gradients()
    assert all(g.abs().sum() > 0 for g in ours[:2])
    torch.testing.assert_close(ours, (-plain[0], -plain[1], *plain[2:]))


def test_aqt_worked_example():
    module = aqt.AQT(16, 8, stages=1, layers=1, weights=(0.1, 0, 0, 0), gamma=2)
    nn.init.zeros_(module.judges["space"][-1].weight)
    nn.init.constant_(module.judges["space"][-1].bias, math.log(3))  # always "target", at 75%
    loss, accuracy = module([[torch.randn(2, 16, 4, 4)]], torch.randn(1, 2, 3, 8), T([0.0, 1.0]))
    assert loss.item() == pytest.approx(-0.1 * (0.75**2 * math.log(0.25) + 0.25**2 * math.log(0.75)) / 2)
    assert accuracy == {"space": 0.5}


def test_masking_hides_half_in_whole_blocks_and_keeps_the_mean_colour():
    images = torch.rand(20, 3, 64, 96) * T([0.2, 0.5, 1.0])[:, None, None]
    masked, _ = mask_blocks(images, torch.rand(20, 1, 4), block=8)
    blocks = F.avg_pool2d((masked != images).any(1, keepdim=True).float(), 8)
    assert set(blocks.unique().tolist()) == {0, 1} and blocks.mean().item() == pytest.approx(0.5, abs=0.05)
    torch.testing.assert_close(masked.mean((2, 3)), images.mean((2, 3)), atol=0.02, rtol=0)


def test_the_share_of_a_box_that_shows_is_that_of_its_pixels():
    images, corner, size = torch.rand(4, 3, 64, 96), torch.randint(32, (4, 9, 2)), torch.randint(1, 33, (4, 9, 2))
    masked, showing = mask_blocks(images, torch.cat([corner + size / 2, size], -1) / T([96, 64, 96, 64]), block=16)
    shown = (masked == images).all(1).float()
    for i, boxes in enumerate(torch.cat([corner, size], -1).tolist()):
        counted = [shown[i, y : y + h, x : x + w].mean().item() for x, y, w, h in boxes]
        assert showing[i].tolist() == pytest.approx(counted, abs=1e-4)


@pytest.mark.parametrize("as_printed", [False, True])
def test_a_hidden_object_is_a_doubt_and_not_a_label(as_printed):
    cfg, images = configure(method="mic", weak_strong=False, hard_labels=as_printed), torch.rand(40, 3, 64, 64)
    boxes, yes = T([0.25, 0.25, 0.2, 0.2]).repeat(40, 1, 1), torch.ones(40, 1, dtype=torch.bool)  # inside one block
    known = Annotations(Targets(boxes, 0 * yes, yes), Doubts(boxes, 0 * yes, 0.9 * yes, ~yes))
    branch = labelled(*student_view(images, known, cfg))
    shows = branch.images[:, 0, :32, :32].flatten(1).std(1) > 0.01
    assert 10 < shows.sum() < 30
    assert branch.labels.mask[:, 0].equal(shows | as_printed)
    assert branch.doubts.scores.equal(0.9 * ~branch.labels.mask)


def test_translation_takes_statistics_and_keeps_content():
    image, reference = torch.rand(1, 3, 32, 64), 0.6 + 0.2 * torch.rand(1, 3, 32, 64)
    fake = translate(image, reference, cells=1)
    torch.testing.assert_close(torch.std_mean(fake, (2, 3)), torch.std_mean(reference, (2, 3)), atol=1e-4, rtol=0)
    assert torch.corrcoef(torch.stack([fake[0, 0].flatten(), image[0, 0].flatten()]))[0, 1] > 0.999
    assert translate(torch.zeros_like(image), reference).isfinite().all()


def test_patch_nce_worked_example():
    patches = torch.eye(2)[None]
    assert patch_nce(patches, patches, temperature=0.5).item() == pytest.approx(math.log(1 + math.exp(-2)))


@pytest.mark.parametrize("draw", [augment.draw_geometry, lambda x: augment.draw_wider_geometry(x, 1.5)])
def test_boxes_follow_their_pixels(draw):
    images = torch.zeros(16, 3, 64, 128)
    images[:, :, 16:40, 32:56] = 1
    boxes = T([44 / 128, 28 / 64, 24 / 128, 24 / 64]).expand(16, 1, 4)
    true = torch.ones(16, 1, dtype=torch.bool)
    known = Annotations(Targets(boxes, true.long(), true), Doubts(boxes, true.long(), true.float(), true))
    images, (moved, doubts) = move(images, known, *draw(images))
    assert doubts.boxes.equal(moved.boxes)
    in_view = moved.mask[:, 0]
    assert in_view.sum() > 12
    for image, box in zip(images[in_view], moved.boxes[in_view, 0], strict=True):
        y, x = (image[0] > 0.5).nonzero().T
        extent = T([x.min(), y.min(), x.max() + 1, y.max() + 1])
        assert (box_convert(box, "cxcywh", "xyxy") * T([128, 64, 128, 64]) - extent).abs().max() <= 1


def test_real_and_fake_views_share_their_geometry():
    batch = random_batch()
    twice = batch._replace(source=batch.source.repeat(1, 1, 1, 2), target=batch.target.repeat(1, 1, 1, 2))
    source, target, _ = make_views(twice, learner(src_fake="a", tgt_fake="b")[0].cfg)
    assert source.real.equal(source.fake) and target.real.equal(target.fake)


def test_the_teacher_labels_the_plain_target_and_dam_compares_the_students_view():
    model, batch, seen = learner("plus", dam=True)[0], random_batch(), []
    for detector in (model.ema.teacher, model.student):
        detector.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(batch, T(0.0))
    labelling, learning, comparing = seen
    assert labelling[:2].equal(batch.target.permute(0, 3, 1, 2) / 255)
    assert comparing.equal(learning[4:]) and not comparing.equal(labelling[:2])


def test_an_image_whose_labels_left_the_frame_is_not_background(monkeypatch):
    monkeypatch.setattr(augment, "draw_geometry", lambda images, zoom: (torch.ones(2, 2), torch.full((2, 2), 9.0)))
    _, stats, teaching = learner("plus", hard_labels=True)[0](random_batch(), T(0.0))
    assert (teaching.pseudo.quality > 0).all() and stats["loss_target"] == 0


def test_plain_labels_lose_their_duplicates():
    boxes = T([[[0.5, 0.5, 0.2, 0.2], [0.5, 0.5, 0.2, 0.18], [0.5, 0.5, 0.2, 0.1], [0.1, 0.1, 0.1, 0.1]]])
    found, _, mask = confident_labels(T([[[1.0], [2.0], [3.0], [-1.0]]]), boxes, threshold=0.5, slots=4)
    assert found[mask].equal(boxes[0, [2, 1]])  # IoUs of 0.9 with a better box, and of 0.56


def test_mal_worked_example():
    p, goal = 0.75, 0.25**1.5
    loss = matchability_aware(T([math.log(3)] * 2), iou=T([0.25, 0]), positive=T([True, False]))
    expected = [-goal * math.log(p) - (1 - goal) * math.log(1 - p), -(p**1.5) * math.log(1 - p)]
    assert loss.tolist() == pytest.approx(expected)


def test_a_token_goes_to_one_box_at_most():
    cost = T([[[1.0, 9, 0], [2, 3, 0], [8, 1, 0], [9, 9, 0]]])  # both want token 1, and the third box is padding
    assert cheapest_tokens(cost, T([[True, True, False]]), k=2).tolist() == [[[0, 2, -1], [1, -1, -1]]]


def test_dense_loss_worked_example():
    """Four tokens whose anchors are 0.05 wide. The box is the first anchor; its second token is half the image off."""
    targets = Targets(T([[[0.25, 0.25, 0.05, 0.05]]]), T([[0]]), T([[True]]))
    head = DenseHead(8, classes=1, k=2, weight=1)
    nn.init.zeros_(head.class_head.weight)  # every score is 1%
    scores = -math.log(0.01) - 2 * 0.75 * 0.01**2 * math.log(0.99)  # a perfect match, one of IoU 0, two negatives
    boxes = 5 * 0.5 + 2 * (1 + 0.45 / 0.55)
    assert head([torch.zeros(1, 8, 2, 2)], targets).item() == pytest.approx((scores + boxes) / 2, rel=1e-4)


def test_early_fakes_restyle_about_half_of_the_burn_in():
    batch = random_batch((1,) * 64, adapting=False, early_fake=True)
    dark = batch._replace(target=batch.target // 16)
    source, *_ = make_views(dark, learner("plus", early_fake=True)[0].cfg)
    assert 20 < (source.real.amax((1, 2, 3)) < 0.2).sum() < 44
