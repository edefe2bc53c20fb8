"""The detector and its loss, against worked examples and plain loops."""

import math
from itertools import permutations

import pytest
import torch
import torch.nn.functional as F
from helpers import random_targets
from scipy.optimize import linear_sum_assignment
from torchvision.ops import box_convert, box_iou, generalized_box_iou

from rtdetr import RTDETR, SPECS, Targets
from rtdetr.assign import assign, matching_cost
from rtdetr.boxes import to_xyxy
from rtdetr.denoising import fill_slots, noised_queries
from rtdetr.loss import detection_loss, set_loss


def xyxy(boxes):
    return box_convert(boxes, "cxcywh", "xyxy")


def plain_loss(logits, boxes, true_boxes, true_labels, pairs=None):
    """One layer of one image, with no padding."""
    iou, giou = box_iou(xyxy(boxes), xyxy(true_boxes)), generalized_box_iou(xyxy(boxes), xyxy(true_boxes))
    l1, p = torch.cdist(boxes, true_boxes, p=1), logits.sigmoid()
    if pairs is None:
        own = p[:, true_labels]
        focal = -0.25 * (1 - own) ** 2 * own.log() + 0.75 * own**2 * (1 - own).log()
        pairs = zip(*linear_sum_assignment((2 * focal + 5 * l1 - 2 * giou).detach()), strict=True)
    goal, weight, loss = torch.zeros_like(p), 0.75 * p.detach() ** 2, 0
    for i, j in pairs:
        goal[i, true_labels[j]] = weight[i, true_labels[j]] = iou[i, j].detach()
        loss = loss + 5 * l1[i, j] + 2 * (1 - giou[i, j])
    return loss + F.binary_cross_entropy(p, goal, weight, reduction="sum")


def loss_of(model, images, targets):
    torch.manual_seed(1)
    out = model(images, targets)
    match = assign(matching_cost(out.layer_logits, out.layer_boxes, targets), targets.mask)
    return out, detection_loss(out, targets, match)


def test_worked_example():
    """Score ½, and a box that is the left half of the true one: IoU = GIoU = ½, L1 = 0.1 + 0.2."""
    logits, boxes = torch.zeros(1, 1, 1, 2), torch.tensor([0.4, 0.5, 0.2, 0.4]).view(1, 1, 1, 4)
    targets = Targets(torch.tensor([[[0.5, 0.5, 0.4, 0.4]]]), torch.tensor([[1]]), torch.tensor([[True]]))
    ln2 = math.log(2)
    assert matching_cost(logits, boxes, targets).item() == pytest.approx(2 * (0.25 - 0.75) / 4 * ln2 + 1.5 + 1)
    losses = set_loss(logits, boxes, targets, torch.zeros(1, 1, 1, dtype=torch.long))
    assert torch.cat(losses).tolist() == pytest.approx([0.5 * ln2 + 0.75 / 4 * ln2, 1.5 + 1])


@pytest.mark.parametrize("classes", [1, 3])
def test_padded_loss_equals_loops(classes):
    """With no boxes, a few, more than the denoising slots, and more than the queries."""
    counts, model = [0, 5, 17, 40], RTDETR("nano", list("abc")[:classes])
    targets = random_targets(counts, 44, classes)
    out, loss = loss_of(model, torch.rand(4, 3, 64, 96), targets)
    S, expected = model.spec.denoising, []
    for b, n in enumerate(counts):
        truth = targets.boxes[b, :n], targets.labels[b, :n]
        image = sum(plain_loss(z[b], x[b], *truth) for z, x in zip(out.layer_logits, out.layer_boxes, strict=True))
        for z, x in zip(out.denoised_logits, out.denoised_boxes, strict=True) if n else []:
            image = image + plain_loss(z[b], x[b], *truth, [(s, s % n) for s in range(S)]) * n / S
        expected.append(image)
    torch.testing.assert_close(loss, torch.stack(expected))
    heads = [*model.decoder.class_heads.parameters(), *model.decoder.box_heads.parameters()]
    ours = torch.autograd.grad(loss.sum(), heads, retain_graph=True)
    torch.testing.assert_close(ours, torch.autograd.grad(sum(expected), heads), rtol=1e-4, atol=1e-4)


def test_padding_changes_neither_loss_nor_gradient():
    model, images, tight = RTDETR("nano", ["a", "b"]), torch.rand(2, 3, 64, 96), random_targets([4, 2], 4)
    junk = Targets(torch.randn(2, 5, 4), torch.randint(2, (2, 5)), torch.zeros(2, 5, dtype=torch.bool))
    loose = Targets(*(torch.cat([j, t, j], 1) for j, t in zip(junk, tight, strict=True)))
    losses = [loss_of(model, images, targets)[1] for targets in (tight, loose)]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), list(model.parameters())) for loss in losses))


def test_assignment_is_the_cheapest():
    cost, mask = torch.randn(1, 1, 5, 4), torch.tensor([[True, False, True, True]])
    best = min(permutations(range(5), 3), key=lambda queries: cost[0, 0, list(queries), [0, 2, 3]].sum())
    assert assign(cost, mask)[0, 0].tolist() == [best[0], -1, *best[1:]]


def test_denoising_queries_leak_nothing():
    model, images = RTDETR("nano", ["a", "b"]).eval(), torch.rand(2, 3, 64, 96)
    torch.testing.assert_close(model(images, random_targets([3, 0], 4)).logits, model(images).logits)
    allowed = noised_queries(random_targets([2], 2), slots=3, queries=1, classes=2).allowed[0, 0]
    assert allowed[0].tolist() == [True, True, False, True, True, False, True]  # groups 0 0 1 0 0 1, then a query


def test_positives_are_near_and_negatives_far():
    targets = Targets(torch.tensor([[[0.5, 0.5, 0.2, 0.1]]]), torch.tensor([[0]]), torch.tensor([[True]]))
    noised = noised_queries(targets, 200, 1, 2)
    moved = (to_xyxy(noised.boxes) - to_xyxy(fill_slots(targets, 400)[0].boxes)).abs()[0] / torch.tensor(
        [0.1, 0.05] * 2
    )
    assert moved[:200].max() <= 1.001 and moved[200:].max() <= 2.001 and moved[200:].median() > 1.2


def test_fusing_keeps_the_output():
    model, images = RTDETR("nano", ["a"]), torch.rand(2, 3, 64, 96)
    model(images)  # gives the norms statistics
    pyramid = model.eval().encode(images)[1]
    for module in model.modules():  # the definition: convolution, then norm, with every branch apart
        if hasattr(module, "unfolded"):
            x = torch.randn(2, module.conv.in_channels, 8, 8)
            folded = F.conv2d(x, *module.folded(), module.conv.stride, module.conv.padding)
            torch.testing.assert_close(folded, module.unfolded(x), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.fuse().encode(images)[1], pyramid, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("size", "millions"), [("r18", 20), ("r34", 31), ("r50", 42), ("r101", 76), ("l", 32), ("x", 67)]
)
def test_sizes_match_the_published_ones(size, millions):
    with torch.device("meta"):
        model = RTDETR(size, [str(i) for i in range(80)])
    assert sum(p.numel() for p in model.parameters()) / 1e6 == pytest.approx(millions, abs=1)


def test_any_multiple_of_32_runs():
    model = RTDETR(SPECS["nano"], ["a"]).eval()
    assert model(torch.rand(1, 3, 96, 32)).boxes.shape == (1, 30, 4)
    assert model(torch.rand(1, 3, 32, 32)).boxes.shape == (1, 21, 4)  # fewer tokens than queries
    with pytest.raises(ValueError, match="multiples of 32"):
        model(torch.rand(1, 3, 100, 64))
