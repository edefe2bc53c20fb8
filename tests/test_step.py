"""Each switch changes what it should in the step. Every test here fails if its lines are deleted from the step."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from helpers import learner, random_batch, spy

import train
from rtdetr.assign import matching_cost
from rtdetr.loss import detection_loss

START = torch.tensor(0.0)


def run(model, batch):
    torch.manual_seed(1)
    return model(batch, START)


def students_images(model, batch):
    seen = []
    model.student.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    run(model, batch)
    return seen[0]


def test_dam_changes_the_cost_that_is_matched_on_the_targets_decoder_layers_alone(monkeypatch):
    inside = spy(monkeypatch, "assign", "detection_loss")
    run(learner("ssrt")[0], random_batch())
    out, labels, *_ = inside["detection_loss"].args
    changed = inside["assign"].args[0] != matching_cost(out.layer_logits, out.layer_boxes, labels)
    assert changed.flatten(2).any(2).tolist() == [[False] * 6, *[[False] * 4 + [True] * 2] * 2]


def test_dam_compares_the_same_tokens(monkeypatch):
    model, inside = learner("ssrt")[0], spy(monkeypatch, "domain_aware_cost", "detection_loss")
    images, teacher = students_images(model, random_batch())[4:], model.ema.teacher
    selected, pyramid = inside["detection_loss"].args[0].selected[4:], teacher.encode(images)[1]
    assert not teacher.decoder(pyramid).selected.equal(selected)
    torch.testing.assert_close(inside["domain_aware_cost"].args[3], teacher.decoder(pyramid, selected=selected).queries)


def test_prototypes_follow_the_queries_matched_to_the_real_source(monkeypatch):
    model, inside = learner("ssrt", tau_src=0)[0], spy(monkeypatch, "detection_loss")
    run(model, random_batch((8, 8)))
    out, labels, match, *_ = inside["detection_loss"].args
    for c in range(2):
        places = ((labels.labels == c) & labels.mask)[:2].nonzero().tolist()
        mean = sum(F.normalize(out.queries[-1, i, match[-1, i, slot]], dim=0) for i, slot in places)
        torch.testing.assert_close(model.prototypes.vectors[c], F.normalize(mean, dim=0))


@pytest.mark.parametrize("mal", [False, True])
def test_mal_is_the_class_loss_if_asked_for(monkeypatch, mal):
    model, inside = learner("source", mal=mal, dense=True)[0], spy(monkeypatch, "detection_loss")
    _, stats, _ = run(model, random_batch(adapting=False))
    out, labels, match, *_ = inside["detection_loss"].args
    right, wrong = (detection_loss(out, labels, match, kind).sum() / labels.mask.sum() for kind in (mal, not mal))
    assert torch.isclose(stats["loss_source"], right) and not torch.isclose(right, wrong) and model.dense.mal == mal


@pytest.mark.parametrize(("method", "hidden"), [("mic", 0.5), ("mean-teacher", 0)])
def test_only_mics_student_gets_a_masked_target(method, hidden):
    batch = random_batch((1,) * 24)
    images = students_images(learner(method, batch_size=24)[0], batch)
    # The input is noise, so the commonest colour of an image, black borders aside, covers next to none of it.
    shares = [x[x > 0.1].unique(return_counts=True)[1].max() / x.numel() for x in images.sum(1)]
    assert max(shares[:24]) < 0.05 and (sum(shares[24:]) / 24).item() == pytest.approx(hidden, abs=0.1)


@pytest.mark.parametrize("settings", [{"strong": True}, {"self_train": True, "weak_strong": True}])
def test_aqts_two_domains_get_the_same_augmentation(settings):
    batch = random_batch((1,) * 48)
    flat = torch.full_like(batch.source, 128)
    images = students_images(learner("aqt", batch_size=48, **settings)[0], batch._replace(source=flat, target=flat))
    for x in (images[:48], images[-48:]):
        recoloured = ((x[:, 0, 32, 48] - 128 / 255).abs() > 0.01).float().mean()
        zoomed_out = (x.amin((1, 2, 3)) < x[:, 0, 32, 48] / 2).float().mean()
        assert (recoloured > 0.5) == ("strong" in settings) and zoomed_out > 0.25


@pytest.mark.parametrize("head", ["dense", "aqt"])
def test_a_head_joins_the_objective_and_trains_the_detector(head):
    batch, results = random_batch(), []
    for on in (False, True):
        model, _ = learner("source", freeze_norms=True, fake=True, **{head: on})
        torch.nn.init.normal_(model.dense.box_head.weight, std=0.1) if model.dense else None
        loss, stats, _ = run(model, batch)
        results.append((loss, *torch.autograd.grad(loss, next(model.student.encoder.ccff.parameters()))))
    term = stats["loss_dense" if head == "dense" else "loss_adversarial"]
    (without, gradient_without), (loss, gradient) = results
    assert term > 0 and not gradient.equal(gradient_without)
    if head == "dense":  # AQT's further branch shifts the random draws of the denoising
        torch.testing.assert_close(loss - without, term, atol=1e-4, rtol=0)


def test_the_dense_head_does_not_learn_from_the_moving_average():
    batch = random_batch()
    labelled, bare = (run(learner("plus", tau_q=tau_q)[0], batch)[1] for tau_q in (0, 1))
    assert labelled["kept"].sum() > bare["kept"].sum() == 0 and labelled["loss_dense"] == bare["loss_dense"] > 0


@pytest.mark.parametrize("clip", [0.1, 1e9])
def test_the_update_is_adamw_after_clip_grad_norm(clip):
    model, optimizer = learner("source", clip=clip, warmup=1, burn_in=9, weight_decay=0)
    plain = deepcopy(model)
    adamw, step = torch.optim.AdamW(plain.parameters(), model.cfg.lr, weight_decay=0), train.make_step(model, optimizer)
    batch = random_batch(adapting=False)
    torch.manual_seed(1)
    step(batch, 0)
    run(plain, batch)[0].backward()
    assert torch.nn.utils.clip_grad_norm_(plain.parameters(), clip) > 1
    adamw.step()
    # Adam's first update does not depend on the gradient's scale, so its moments are compared too.
    ours = torch.cat([optimizer.adamw.state[p]["exp_avg"].flatten() for p in model.parameters()])
    theirs = torch.cat([adamw.state[p]["exp_avg"].flatten() for p in plain.parameters()])
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    torch.testing.assert_close(list(model.parameters()), list(plain.parameters()), atol=1e-4, rtol=0)
