"""Four target images in one frame, while their labels are too large."""

import pytest
import torch
from helpers import learner, random_targets

from rtdetr import Doubts, Targets
from ssrt.cap import PseudoLabels
from ssrt.data.loader import Annotations
from ssrt.mosaic import mosaic, oversize
from ssrt.teacher import Teaching
from ssrt.views import Pair

T = torch.tensor


def squares(sides, labels, mask=None):
    """One image's boxes."""
    boxes = T([[[0.5, 0.5, side, side] for side in sides]])
    return Targets(boxes, T([labels]), T([mask or [True] * len(sides)]))


def test_oversize_compares_each_label_with_its_own_class():
    source = squares([0.1, 0.4, 0.0], [0, 1, 0], [True, True, False])
    assert oversize(squares([0.4, 0.9], [0, 0], [True, False]), source) == pytest.approx(2)
    assert oversize(squares([0.4], [1]), source) == pytest.approx(0)
    assert oversize(squares([0.2, 0.1], [0, 1]), source) == pytest.approx((1 - 2) / 2)
    assert oversize(squares([0.9], [2]), source) == oversize(squares([0.9], [0], [False]), source) == 0


@pytest.mark.parametrize("B", [1, 2, 5])
def test_labels_and_doubts_outline_their_objects_in_a_mosaic(B):
    """Image i has one rectangle, whose class is i and whose pixels are i + 1. They are painted again from the boxes."""

    def paint(labels):
        images = torch.zeros(B, 1, 32, 48)
        for i, slot in labels.mask.nonzero().tolist():
            x, y, w, h = (labels.boxes[i, slot] * T([48, 32, 48, 32])).tolist()
            rows, columns = slice(round(y - h / 2), round(y + h / 2)), slice(round(x - w / 2), round(x + w / 2))
            images[i, 0, rows, columns] = labels.labels[i, slot] + 1
        return images

    corner, size = 2 * torch.randint(8, (B, 6, 2)), 2 * torch.randint(1, 8, (B, 6, 2))
    boxes, classes = torch.cat([corner + size / 2, size], -1) / T([48, 32, 48, 32]), torch.arange(B)[:, None]
    labels = Targets(boxes, classes.expand(B, 6), torch.arange(6) == classes)
    known = Annotations(labels, Doubts(boxes, labels.labels, 0.3 * labels.mask, torch.zeros_like(labels.mask)))
    for chance, counts in ((-1.0, {1}), (0.5, {1, 4}), (1.0, {4})):
        images, (moved, doubts) = mosaic(paint(labels), known, T(chance))
        assert set(moved.mask.sum(1).tolist()) <= counts
        assert images.equal(paint(moved)) and images.equal(paint(Targets(*doubts[:2], doubts.scores > 0)))


def test_a_full_mosaic_keeps_its_surest_doubts():
    labels, scores = random_targets([3] * 4, 3), torch.rand(4, 3)
    known = Annotations(labels, Doubts(*labels[:2], scores, ~labels.mask))
    _, (moved, doubts) = mosaic(torch.rand(4, 3, 8, 8), known, T(1.0))
    assert moved.mask.all() and doubts.scores.tolist() == [sorted(scores.flatten().tolist(), reverse=True)[:3]] * 4


@pytest.mark.parametrize(
    ("side", "settings", "share"),
    [
        (0.4, {}, 0.5),
        (0.1 * 2**0.25, {}, 0.25),
        (0.4, {"mosaic": 0.2}, 0.2),
        (0.1, {}, 0),
        (0.05, {}, 0),
        (0.4, {"hard_labels": True}, 0),
        (0.4, {"weak_strong": False}, 0),
        (0.4, {"teacher": "cached", "weak_strong": True}, 0),
    ],
)
def test_the_share_of_mosaics_follows_the_size_of_the_teachers_own_labels(side, settings, share):
    """The source's boxes have a side of 0.1."""
    tutor, images = learner("mean-teacher", zoom=1, **settings)[0].tutor, torch.rand(400, 3, 8, 8)
    one = squares([side] * 4, [0] * 4, [True, False, False, False])
    labels = Targets(*(torch.cat([x] * 400) for x in one))
    doubts = Doubts(*labels[:2], torch.zeros(400, 4), ~labels.mask)
    teaching = Teaching(Pair(images, images), PseudoLabels(*labels, quality=torch.ones(400)), doubts)
    tiled = tutor.lesson(teaching, source=squares([0.1], [0])).labels.mask.sum(1) > 1
    assert tiled.float().mean().item() == pytest.approx(share, rel=0.25)
