"""What a teacher may teach: the quota, doubts, and the fixed labeller."""

import json
import math

import pytest
import torch
from helpers import flags, learner, load, random_batch, spy, write_coco

import train
from rtdetr import RTDETR, Doubts, Targets
from rtdetr.doubts import allowance
from rtdetr.loss import detection_loss, set_loss
from ssrt import labeller
from ssrt.cap import CAP, View
from ssrt.data import catalog, index
from ssrt.export import to_safetensors
from ssrt.quota import Quota
from ssrt.run.settings import configure
from ssrt.trust import Trust
from ssrt.views import make_views

T = torch.tensor


@pytest.mark.parametrize("timidity", [0, 4])
def test_each_class_fills_its_quota_with_its_best_however_timid(timidity):
    quota, kept = Quota(T([3.0, 0.2, 0.0])), []
    for _ in range(200):
        labels, z = torch.randint(3, (4, 30)), torch.randn(4, 30)
        scores = (z - timidity * (1 + labels) / 2).sigmoid()
        keep = scores >= quota(scores, labels, torch.ones(4, 30, dtype=torch.bool))[labels]
        kept.append(torch.stack([labels[keep], z[keep]]))
    labels, z = torch.cat(kept[50:], 1)
    assert (labels.long().bincount(minlength=3) / 600).tolist() == pytest.approx([3, 0.2, 0], rel=0.15)
    # Of 10 normal draws an image, the best 30% start at 0.52, and the best 2% at 2.05.
    assert [z[labels == c].min().item() for c in (0, 1)] == pytest.approx([0.52, 2.05], abs=0.15)


def test_cap_keeps_a_timid_class_but_not_one_that_the_target_lacks():
    """Three classes, whose source objects score 0.9, 0.1 and 0.9. The target's best of the third is noise."""
    logits = torch.full((1, 3, 3), -9.0)
    logits[0, [0, 1, 2], [0, 1, 2]] = T([0.9, 0.1, 0.1]).logit()
    view = View(logits, T([[[x, 0.5, 0.1, 0.1] for x in (0.2, 0.5, 0.8)]]), torch.ones(1, 3, 2))
    for tau_q, expected in ((0.3, [0]), (Quota(torch.ones(3)), [0, 1])):
        pseudo = CAP(T([9, 9, 9]), tau_q=tau_q)(view, view, torch.zeros(3, 2), 3, level=T([0.9, 0.1, 0.9]))
        assert pseudo.labels[pseudo.mask].tolist() == expected


@pytest.mark.parametrize("method", ["mean-teacher", "ssrt"])
def test_the_step_keeps_to_its_quota_above_a_floor(method):
    """The source has 1.5 and 0.5 boxes an image, of which this teacher finds half. It scores about 0.01."""
    kept = []
    for level in (0.0, 0.5):
        model, _ = learner(method, quota=4, tau_cls=(0.8, 0.7))
        model.tutor.trust.counts[:] = T([100, 50])
        scores = torch.randn(30, 2) - 5
        model.ema.teacher.decoder.class_heads[-1].register_forward_hook(lambda *call, z=scores: z.expand_as(call[-1]))
        model.prototypes.level[:] = level
        kept.append(model(random_batch(), T(0.0))[1]["kept"])
    assert kept[0].tolist() == pytest.approx([6, 2], abs=1) and kept[1].sum() == 0


def test_trust_worked_example():
    """Class 0 has two boxes: one is its best guess, and one its third. Class 1's is its best guess, but loose."""
    logits, labels = T([[[3.0, 0], [2, 0], [1, 0], [0, 5]]]), T([[0, 0, 1, 0]])
    for timidity in (0, 9):
        trust = Trust(3)
        trust.update(logits - timidity, T([[0, 2, 3, 1]]), labels, T([[0.9, 0.9, 0.4, 1]]), T([[True] * 3 + [False]]))
        assert trust().tolist() == [0.5, 0, 0] and trust.counts[:, 0].tolist() == [2, 1, 0]


def test_the_step_measures_trust_on_the_real_source_alone():
    model, batch = learner("ssrt")[0], random_batch()
    torch.manual_seed(1)
    truth = make_views(batch, model.cfg)[2].labels
    torch.manual_seed(1)
    model(batch, T(0.0))
    assert model.tutor.trust.counts[:, 0].tolist() == truth.labels[truth.mask].bincount(minlength=2).tolist()


def test_pseudo_boxes_count_by_trust_squared(monkeypatch):
    inside, (model, _) = spy(monkeypatch, "detection_loss"), learner("mean-teacher")
    model.tutor.trust.counts[:] = T([100, 30])
    _, stats, _ = model(random_batch(), T(0.0))
    out, labels, match, mal, doubts, _ = inside["detection_loss"].args
    classes = set_loss(out.layer_logits, out.layer_boxes, labels, match, mal, doubts)[0][2:].sum()
    whole = detection_loss(out, labels, match, mal, doubts)[2:].sum()
    torch.testing.assert_close(stats["loss_target"], (classes + 0.3**2 * (whole - classes)) / labels.mask[2:].sum())


def test_allowance_worked_example():
    queries = T([[0.5, 0.5, 0.4, 0.3], [0.5, 0.5, 0.1, 0.1], [0.68, 0.5, 0.1, 0.1], [0.72, 0.5, 0.1, 0.1]])
    same_place = T([0.5, 0.5, 0.4, 0.4]).expand(1, 3, 4)  # two detections of class 0, and a crowd of class 1
    doubts = Doubts(same_place, T([[0, 0, 1]]), T([[0.2, 0.3, 1.0]]), T([[False, False, True]]))
    expected = T([[0.3, 1, 0], [0, 1, 0], [0, 1, 0], [0, 0, 0]])  # 70% of the third lies inside, and 30% of the fourth
    assert allowance(queries[None, None], doubts, classes=3)[0, 0].equal(expected)
    label = Targets(queries[None, :1], T([[0]]), T([[True]]))
    assert doubts.apart_from(label).scores.tolist() == [[0, 0, 1]]


@pytest.mark.parametrize(("allowed", "weight"), [(0.0, 0.75 * 0.5**2), (0.2, 0.75 * 0.3**2), (0.6, 0)])
def test_only_the_score_beyond_a_doubt_is_background(allowed, weight):
    box = T([[[0.5, 0.5, 0.2, 0.2]]])
    nothing, doubt = Targets(box, T([[0]]), T([[False]])), Doubts(box, T([[0]]), T([[allowed]]), T([[False]]))
    class_loss, _ = set_loss(torch.zeros(1, 1, 1, 1), box[None], nothing, T([[[-1]]]), doubts=doubt)
    assert class_loss.item() == pytest.approx(weight * math.log(2))


def test_an_ignore_region_is_not_learnt_as_background():
    batch, gradients = random_batch((0, 0), adapting=False), []
    everywhere = Doubts(T([0.5, 0.5, 2, 2]).expand(2, 1, 4), *(torch.ones(2, 1, dtype=x) for x in (int, float, bool)))
    for doubts in (batch.truth.doubts, everywhere._replace(scores=everywhere.scores.float())):
        model, _ = learner("source", dense=True)
        model(batch._replace(truth=batch.truth._replace(doubts=doubts)), T(0.0))[0].backward()
        gradients.append(
            torch.stack([model.student.decoder.class_heads[-1].bias.grad, model.dense.class_head.bias.grad])
        )
    assert (gradients[0] > 0).all() and (gradients[1] > 0).tolist() == [[True, False]] * 2


def test_few_pseudo_labels_weigh_little_and_what_is_left_out_is_a_doubt(monkeypatch):
    """The source has 4 boxes in a batch, as a rule."""
    inside, (model, _) = spy(monkeypatch, "detection_loss"), learner("mean-teacher", lam=3, threshold=1)
    _, stats, teaching = model(random_batch(), T(0.0))
    doubts, per_image = inside["detection_loss"].args[4], inside["detection_loss"].result
    torch.testing.assert_close(stats["loss_target"], 3 * per_image[2:].sum() / 4, rtol=1e-5, atol=0)
    assert per_image[2:].sum() > 0 and doubts.scores[2:].equal(teaching.candidates.logits.sigmoid().amax(-1))


def test_a_fixed_threshold_replaces_the_quota():
    assert configure().quota > 0 == configure(tau_q=0.7).quota == configure(method="mic", threshold=0.8).quota


class Painter(RTDETR):
    """A labeller that needs no training: it finds the red rectangle in each half of a scene, and sees a ghost."""

    def forward(self, images):
        out = super().forward(images)
        out.logits[:], out.boxes[:] = -9, T([0.5, 0.9, 0.05, 0.05])
        out.logits[:, 2, 1], out.logits[:, 3, 0] = -5, 9  # the ghost, and a class that the run does not have
        out.boxes[:, 3] = 0.1
        H, W = images.shape[-2:]
        for i, red in enumerate((images[:, 0] > 0.6) & (images[:, 2] < 0.3)):
            for half, part in enumerate(red.chunk(2, 1)):
                if part.any():
                    y, x = part.nonzero().T + T([[0], [half * W // 2]])
                    box = T(
                        [
                            x.min() + x.max() + 1,
                            y.min() + y.max() + 1,
                            2 * (x.max() - x.min() + 1),
                            2 * (y.max() - y.min() + 1),
                        ]
                    )
                    out.boxes[i, half], out.logits[i, half, 1] = box / T([W, H, W, H]) / 2, -3
        return out


def test_a_timid_labeller_at_its_own_size_labels_by_name(pair):
    source, target = (index.load(catalog.find(str(folder)), "train") for folder in pair)
    model = Painter("nano", ["tree", "RED"], size=(128, 192)).eval()
    (labels, doubts), thresholds = labeller.label(model, source, target, {"red": ["red"], "blue": ["blue"]}, 0)
    assert T(-5.0).sigmoid() < thresholds[0] <= T(-3.0).sigmoid()
    corners = torch.cat(
        [labels.boxes[..., :2] - labels.boxes[..., 2:] / 2, labels.boxes[..., :2] + labels.boxes[..., 2:] / 2], -1
    )
    found = sorted((corners[labels.mask] * T([96, 64, 96, 64])).round().tolist())
    assert found == sorted(target.boxes[target.labels == 0].tolist()) and not labels.labels[labels.mask].any()
    allowed = allowance(torch.rand(1, 6, 5, 4) / 2 + 0.2, doubts, classes=2)
    assert (allowed[..., 1] == 1).all() and (allowed[..., 0] < 0.1).all()  # it knows nothing of blue


def test_a_fixed_labeller_runs_once_and_the_step_has_no_teacher_pass(pair, tmp_path, monkeypatch, capsys):
    model = RTDETR("nano", ["Red", "bus"], (32, 32))
    model.decoder.class_heads[-1].bias.data[0] += 5  # so that it takes things for red
    (file := tmp_path / "labeller.safetensors").write_bytes(to_safetensors(model))
    monkeypatch.setattr(train.Tutor, "label", None)
    more = ["--method", "plus", "--teacher", file]
    train.main(flags(*pair, tmp_path / "first", *more))
    assert "no 'blue', which it lacks" in capsys.readouterr().out
    row = json.loads((tmp_path / "first/metrics.jsonl").read_text().splitlines()[-1])
    assert row["funnel"]["kept"]["red"] > 0 == row["funnel"]["kept"]["blue"] and row["loss_target"] > 0
    with monkeypatch.context() as patch:
        patch.setattr(labeller, "label", None)
        train.main(flags(*pair, tmp_path / "second", *more))
    torch.testing.assert_close(*(load(tmp_path / name / "last.pt")["model"] for name in ("first", "second")))

    file.write_bytes(to_safetensors(RTDETR("nano", ["red"], (32, 32))))
    with pytest.raises(SystemExit, match="weights of --teacher have changed"):
        train.main(["--out", str(tmp_path / "first"), "--resume"])
    file.write_bytes(to_safetensors(RTDETR("nano", ["bus"], (32, 32))))
    with pytest.raises(SystemExit, match="none of the classes red, blue"):
        train.main(flags(*pair, tmp_path / "third", *more))


@pytest.mark.parametrize(("settings", "branches"), [({}, 2), ({"method": "plus"}, 2), ({"fake": True}, 3)])
def test_a_fixed_labeller_leaves_two_branches_with_their_own_colours(settings, branches):
    model, batch, seen = learner(**settings, teacher="cached")[0], random_batch((1,) * 8), []
    model.student.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    red = torch.zeros_like(batch.target).index_fill(-1, T(0), 255)
    model(batch._replace(target=red, pseudo=batch.truth), T(0.0))
    assert len(seen[0]) == 8 * branches and seen[0][-8:, 0].any() and not seen[0][-8:, 1:].any()


def test_a_dino_model_trains_on_a_frozen_vit(tmp_path):
    data = write_coco(tmp_path / "data", splits=[("train", 2)])
    more = [
        "--model",
        "dino-s",
        "--weights",
        "none",
        "--method",
        "source",
        "--size",
        "32x64",
        "--steps",
        "2",
        "--burn-in",
        "1",
    ]
    train.main(flags(data, data, tmp_path / "run", *more))
    before, after = (load(tmp_path / "run" / name)["teacher"] for name in ("burn-in.pt", "last.pt"))
    changed = {key.split(".")[0] for key in before if not before[key].equal(after[key])}
    assert changed == {"encoder", "decoder"}
