"""Whole runs, through the command line: that they learn, stay honest, and survive."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import ROOT
from helpers import assert_same_weights, flags, learner, load, random_batch, write_coco
from PIL import Image

import eval as evaluate
import ssrt
import train
from rtdetr import RTDETR
from ssrt.config import METHODS
from ssrt.export import to_safetensors
from ssrt.run import checkpoint, cost
from ssrt.system.files import atomic, digest

LONG = ("--steps", 13, "--burn-in", 4, "--save-every", 5, "--log-every", 1, "--aqt", "--mask", "--quota", 1)
LONG += ("--aqt-weights", 0.1, 0.1, 0.1, 0)  # the discriminators that the recorded layouts below have


def rows(out):
    """Without their times, which no two runs share."""
    logged = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert all(row.pop("seconds") > 0 for row in logged)
    return logged


@pytest.mark.charts
@pytest.mark.parametrize("method", METHODS)
def test_every_method_runs(pair, tmp_path, method):
    train.main(flags(*pair, tmp_path, "--method", method))
    burn_in, last = rows(tmp_path)
    assert "loss_target" not in burn_in and last["step"] == 6 and "map50" in last
    switches = METHODS[method]
    assert (last.get("loss_target", 0) > 0) == ("self_train" in switches)
    for switch, logged in {
        "fake": "loss_fake",
        "cap": "agreement",
        "dam": "dam_changed",
        "aqt": "accuracy_space",
        "dense": "loss_dense",
    }.items():
        assert (logged in last) == (switch in switches)
    pictures = {"curves.png": True, "pseudo-labels.jpg": "self_train" in switches, "fake-views.jpg": "fake" in switches}
    assert {name: (tmp_path / name).exists() for name in pictures} == pictures
    assert load(tmp_path / "last.pt")["teacher"].keys() == RTDETR("nano", ["a", "b"]).state_dict().keys()


def test_overfits_a_few_images(tmp_path):
    data = write_coco(tmp_path / "data", splits=[("train", 4)])
    train.main(
        flags(data, data, tmp_path / "run", "--method", "source", "--steps", 600, "--burn-in", 300, "--batch-size", 4)
    )
    evaluate.main([str(tmp_path / "run/last.pt"), "--data", str(data), "--json", str(tmp_path / "scores.json")])
    assert json.loads((tmp_path / "scores.json").read_text())["map50"] > 90


@pytest.mark.parametrize("method", ["ssrt", "plus"])
def test_target_labels_never_reach_training(pair, tmp_path, method):
    scrambled = shutil.copytree(pair[1], tmp_path / "scrambled")
    for file in scrambled.glob("annotations/*.json"):
        data = json.loads(file.read_text())
        data["annotations"] = [
            a | {"category_id": 10 - a["category_id"], "bbox": [1, 2, 9, 9 + i]}
            for i, a in enumerate(data["annotations"] * 30)
        ]
        file.write_text(json.dumps(data))
    for name, target in {"true": pair[1], "scrambled": scrambled, "none": pair[1] / "train"}.items():
        train.main(flags(pair[0], target, tmp_path / f"run-{name}", "--eval-every", 1, "--method", method))
        assert_same_weights(tmp_path / "run-true/last.pt", tmp_path / f"run-{name}/last.pt")
    assert rows(tmp_path / "run-true")[-1]["loss_target"] > 0


def test_an_empty_target_branch_is_announced(pair, tmp_path, capsys):
    train.main(flags(*pair, tmp_path, "--tau-q", 0.7))
    assert "the target branch is empty" in (shown := capsys.readouterr().out) and "--tau-q" in shown


def test_a_shared_burn_in_equals_a_run_of_ones_own(pair, tmp_path):
    train.main(flags(*pair, tmp_path / "source", "--method", "source"))
    train.main(flags(*pair, tmp_path / "branch", "--aqt", "--start-from", tmp_path / "source/burn-in.pt"))
    train.main(flags(*pair, tmp_path / "own", "--aqt"))
    assert_same_weights(tmp_path / "branch/last.pt", tmp_path / "own/last.pt")
    assert rows(tmp_path / "branch") == rows(tmp_path / "own")


@pytest.mark.parametrize("method", ["aqt", "mic"])
def test_aqt_keeps_the_burn_ins_norm_statistics(method):
    model, optimizer = learner(method)
    step, statistics = train.make_step(model, optimizer), model.student.encoder.project[0].norm.running_mean
    for adapting in (True, False):  # the order in which a run rehearses them
        before = statistics.clone()
        step(random_batch(adapting=adapting), 0)
        assert statistics.equal(before) == (adapting and method == "aqt")


@pytest.fixture(scope="module")
def undisturbed(pair, tmp_path_factory):
    train.main(flags(*pair, out := tmp_path_factory.mktemp("undisturbed"), *LONG))
    return out


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_resuming_is_bit_identical(pair, undisturbed, tmp_path, how):
    log = tmp_path / "metrics.jsonl"
    process = subprocess.Popen(
        [sys.executable, "train.py", *flags(*pair, tmp_path, *LONG)],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # these tests may run under nohup
    )
    while process.poll() is None and not (log.exists() and log.read_text().count("\n") >= 7):
        time.sleep(0.01)
    shown = process.stdout.read1().decode()
    assert "step 3 of 13: loss" in shown and "\r" not in shown  # lines, and no progress bar
    if how != signal.SIGTERM:
        process.stdout.close()  # as when Ctrl-C ends `tee` too, or the terminal has gone
    process.send_signal(how)
    assert process.wait() == (-how if how == signal.SIGKILL else 128 + how)
    assert (5 if how == signal.SIGKILL else 7) <= load(tmp_path / "last.pt")["step"] < 13
    with log.open("a") as stream:
        stream.write('{"step": 9, "lo')
    train.main(["--out", str(tmp_path), "--resume"])
    assert_same_weights(undisturbed / "last.pt", tmp_path / "last.pt")
    assert rows(tmp_path) == rows(undisturbed)


def test_a_rehearsal_tells_the_cost_and_changes_nothing(pair, undisturbed, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cost, "WORTH_IT", 0)
    pace = cost.pace
    monkeypatch.setattr(
        cost, "pace", lambda step, batch, n: 0 * pace(step, batch, n) + (86400 if batch.adapting else 3600)
    )
    train.main(flags(*pair, tmp_path, *LONG))
    assert_same_weights(undisturbed / "last.pt", tmp_path / "last.pt")
    shown = capsys.readouterr().out
    assert re.search(r"4 steps of burn-in.*: 4\.0 hours\n  9 steps after it.*: 9\.0 days", shown)
    assert "9.2 days on this CPU" in shown


def test_a_later_lack_of_memory_shows_before_the_burn_in(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(train.Tutor, "label", lambda *_, **__: torch.empty(2**50))
    with pytest.raises(SystemExit, match="lower --batch-size"):
        train.main(flags(*pair, tmp_path, "--steps", 200, "--burn-in", 100))
    assert not any(tmp_path.iterdir())


def test_a_run_can_be_lengthened_from_another_thread_and_watched_in_tensorboard(undisturbed, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    out = shutil.copytree(undisturbed, tmp_path / "run")
    with ThreadPoolExecutor(1) as pool:
        assert (
            pool.submit(train.main, ["--out", str(out), "--resume", "--steps", "15", "--tensorboard"]).result() == out
        )
    assert load(out / "last.pt")["step"] == json.loads((out / "config.json").read_text())["steps"] == 15
    board = EventAccumulator(str(out / "tensorboard")).Reload()
    assert {x.step: x.value for x in board.Scalars("loss")} == pytest.approx({r["step"]: r["loss"] for r in rows(out)})
    assert board.Scalars("funnel/kept/red")[-1].step == 15
    with pytest.raises(SystemExit, match="--steps was 15, not 14"):
        train.main(["--out", str(out), "--resume", "--steps", "14"])


def test_a_run_is_never_overwritten_or_bent(pair, undisturbed):
    with pytest.raises(SystemExit, match="already holds a run"):
        train.main(flags(*pair, undisturbed))
    with pytest.raises(SystemExit, match=r"--seed was 0, not 1, --lr was 0\.002, not 0\.1"):
        train.main(flags(*pair, undisturbed, *LONG, "--resume", "--seed", 1, "--lr", 0.1))


def test_a_full_disk_leaves_the_last_checkpoint_whole(undisturbed, tmp_path):
    file, limits = shutil.copy(undisturbed / "last.pt", tmp_path / "last.pt"), resource.getrlimit(resource.RLIMIT_FSIZE)
    model, optimizer = learner()
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))  # writes fail part of the way, as on a full disk
    try:
        with pytest.raises(OSError, match="cannot write"):
            checkpoint.save(file, checkpoint.State(model, model.ema.teacher, optimizer), model.cfg, 1, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same_weights(file, undisturbed / "last.pt")
    assert list(tmp_path.iterdir()) == [file]


def test_a_newer_format_is_refused(undisturbed, tmp_path):
    with atomic(tmp_path / "new.pt") as stream:
        torch.save(load(undisturbed / "last.pt") | {"format": 99}, stream)
    with pytest.raises(ValueError, match="format 99"):
        RTDETR.from_pretrained(tmp_path / "new.pt")


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_non_finite_step_changes_nothing(where):
    model, optimizer = learner(tau_src=0, aqt=True, quota=1, burn_in=60)
    step = train.make_step(model, optimizer)
    step(random_batch(), 39)

    def state():
        everything = [*model.state_dict().values()]
        everything += [x for moments in optimizer.state_dict().values() for x in moments.values()]
        return [x.clone() for x in everything if x.is_floating_point()]

    before, stem = state(), model.student.backbone.stem
    if where == "forward":
        hook = stem.register_forward_hook(lambda module, inputs, output: output * torch.nan)
    else:
        hook = next(stem.parameters()).register_hook(lambda gradient: gradient * torch.inf)
    expected = [teacher.lerp(student, 0.25) for teacher, student in zip(model.ema.ours, model.ema.theirs, strict=True)]
    assert not step(random_batch(), 40)[0]["sound"]  # where μ = ¾: the teacher goes on following the sound student
    torch.testing.assert_close(model.ema.ours, expected)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    hook.remove()
    kernel = next(stem.parameters()).clone()
    assert step(random_batch(), 41)[0]["sound"] and not next(stem.parameters()).equal(kernel)


def test_repeated_non_finite_steps_stop_the_run(pair, tmp_path):
    with pytest.raises(SystemExit, match=r"not finite \(loss_source.*--lr"):
        train.main(flags(*pair, tmp_path, "--lr", 1e30, "--steps", 20, "--log-every", 1))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--size 100", "multiples of 32"),
        ("--batch-size 0", "--batch-size must lie in"),
        ("--lr nan", "--lr must lie in"),
        ("--tgt nowhere", "nowhere is neither a path"),
        ("--classes red,grene", "has no 'grene'"),
        ("--weights absent.pt", "no weights at"),
        ("--weights coco", "nano has no coco weights"),
        ("--tile 8", "--tile is a side"),
        ("--device tpu", "--device is"),
        ("--burn-in 7", "longer than the run"),
        ("--src-fake nowhere", "not a folder"),
    ],
)
def test_bad_flags_get_one_line(pair, tmp_path, more, message):
    with pytest.raises(SystemExit, match=message) as error:
        train.main(flags(*pair, tmp_path / "run", *more.split()))
    assert "\n" not in str(error.value) and not (tmp_path / "run").exists()


def torchrun(processes, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(processes)]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launcher, "tests/rank.py", *arguments], cwd=ROOT, env=environment, check=True, timeout=200)


def test_two_processes_equal_one_at_twice_the_batch(pair, tmp_path):
    """Some images have no boxes, so that in some steps a process has no labels."""
    source = shutil.copytree(pair[0], tmp_path / "source")
    data = json.loads((file := source / "annotations/instances_train.json").read_text())
    file.write_text(json.dumps(data | {"annotations": data["annotations"][:5]}))
    same = ["--freeze-norms", "--tau-src", 0, "--aqt", "--dense"]
    same += ["--steps", 4, "--burn-in", 1, "--lr", 1e-4, "--log-every", 1]
    for processes in (1, 2):
        torchrun(
            processes,
            "fixed",
            *flags(source, pair[1], tmp_path / str(processes), *same, "--batch-size", 2 // processes),
        )
    one, two = (load(tmp_path / name / "last.pt") for name in "12")
    for a, b in zip(rows(tmp_path / "1"), rows(tmp_path / "2"), strict=True):
        assert a["loss"] == pytest.approx(b["loss"], rel=1e-3)
    moments = [torch.cat([state["exp_avg"].flatten() for state in run["optimizer"].values()]) for run in (one, two)]
    assert (moments[0] - moments[1]).norm() < 0.01 * moments[0].norm()
    torch.testing.assert_close(one["model"], two["model"], atol=5e-4, rtol=0)


@pytest.mark.parametrize("more", [[], ["--compile", "--burn-in", 0]])
def test_processes_stay_identical(pair, tmp_path, more):
    torchrun(2, "default", *flags(*pair, tmp_path, *more))
    torch.testing.assert_close(load(tmp_path / "rank0.pt"), load(tmp_path / "rank1.pt"), rtol=0, atol=0)


def layout(state):
    return sorted((key, *value.shape) for key, value in state.items())


def as_format_1(saved):
    """A checkpoint of ours in the layout that 908c93c wrote. The digest is of a real one's keys and shapes."""
    model = {key: value for key, value in saved["model"].items() if not key.startswith("tutor.")}
    model["prototypes.level"] = torch.tensor(0.25)
    newer = "quota", "hard_labels", "teacher", "more_src", "tile", "zoom", "tensorboard"
    config = {name: value for name, value in saved["config"].items() if name not in newer}
    old = saved | {"format": 1, "model": model, "config": config, "data": saved["data"][checkpoint.NAMES_AND_BOXES]}
    del old["code"]
    old["detector"] = {key: saved["detector"][key] for key in ("spec", "classes", "size", "eps")}
    with torch.device("meta"):
        states = [model, *(RTDETR(size, ["a"]).state_dict() for size in ("tiny", "r18", "r50", "l"))]
    about = old["detector"]
    assert digest([[*map(layout, states)], sorted(about), sorted(about["spec"])]) == "2197cc6e9f855eb6fc8c"
    assert list(old) == ["format", "detector", "teacher", "model", "optimizer", "config", "step", "data"]
    return old


def test_format_1_opens_whole_and_resumes_with_its_own_method(undisturbed, tmp_path):
    old = as_format_1(load(undisturbed / "burn-in.pt"))
    torch.save(old, tmp_path / "last.pt")
    (tmp_path / "config.json").write_text(json.dumps(old["config"]))
    torch.testing.assert_close(RTDETR.from_pretrained(tmp_path / "last.pt").state_dict(), old["teacher"])
    migrated = checkpoint.load(tmp_path / "last.pt")["model"]
    assert migrated.pop("prototypes.level").tolist() == [0.25, 0.25]
    assert all(value.equal(old["model"][key]) for key, value in migrated.items())
    train.main(["--out", str(tmp_path), "--resume"])
    new = load(tmp_path / "last.pt")
    assert (new["format"], new["step"], new["config"]["hard_labels"], new["config"]["quota"]) == (2, 13, True, 0)


def test_format_2_keeps_its_layout(undisturbed):
    """Released checkpoints must keep opening. If this fails, raise FORMAT and migrate the old layout on loading."""
    saved = load(undisturbed / "last.pt")
    assert list(saved) == ["format", "detector", "teacher", "model", "optimizer", "config", "step", "data", "code"]
    with torch.device("meta"):
        states = [saved["model"], RTDETR("dino-s", ["a"]).state_dict()]
    assert (saved["format"], digest([[*map(layout, states)], list(saved["data"])])) == (2, "1fc2bf4e53e5d31af392")
    assert (
        saved["code"]["version"] == json.loads((undisturbed / "config.json").read_text())["version"] == ssrt.__version__
    )


def test_resuming_from_another_folder(pair, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(pair[0].parent)
    train.main(flags("source", "target/", tmp_path))
    monkeypatch.chdir(tmp_path)
    train.main(["--out", ".", "--resume", "--src", str(pair[0])])
    assert "steps 6 to 6" in capsys.readouterr().out


def test_a_run_keeps_its_settings_when_its_preset_grows(pair, tmp_path):
    """As the first release wrote it: `plus` had none of these switches."""
    newer = ["early_fake", "dense", "mal", "weak_strong"]
    train.main(flags(*pair, tmp_path, "--method", "plus", *(f"--no-{name.replace('_', '-')}" for name in newer)))
    whole = shutil.move(tmp_path / "last.pt", tmp_path / "whole.pt")
    shutil.move(tmp_path / "burn-in.pt", tmp_path / "last.pt")
    settings = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({k: v for k, v in settings.items() if k not in newer}))
    train.main(["--out", str(tmp_path), "--resume"])
    assert_same_weights(whole, tmp_path / "last.pt")


@pytest.mark.parametrize(("first", "second"), [("source", "plus"), ("plus", "aqt")])
def test_a_branch_may_add_and_drop_heads(pair, tmp_path, first, second):
    train.main(flags(*pair, tmp_path / first, "--method", first))
    train.main(flags(*pair, tmp_path / second, "--method", second, "--start-from", tmp_path / first / "burn-in.pt"))
    parts = {key.split(".")[0] for key in load(tmp_path / second / "last.pt")["model"]}
    assert parts == {"student", "prototypes", "tutor", "dense" if second == "plus" else "aqt"}


def test_a_branch_keeps_the_data_the_model_and_the_schedule(undisturbed, tmp_path):
    train.main(["--start-from", str(undisturbed / "burn-in.pt"), "--method", "source", "--out", str(tmp_path)])
    parent, branch = (load(folder / "last.pt")["config"] for folder in (undisturbed, tmp_path))
    for name in ("src", "tgt", "model", "size", "batch_size", "steps", "burn_in", "warmup", "lr"):
        assert branch[name] == parent[name]
    assert parent["aqt"] and not branch["aqt"]


def test_a_pretrained_backbone_keeps_its_stem_and_norms(pair, tmp_path, capsys):
    pretrained = RTDETR("nano", ["Blue", "green"], (32, 64))
    (tmp_path / "w.safetensors").write_bytes(to_safetensors(pretrained))
    command = f"--src {pair[0]} --tgt {pair[1]} --weights {tmp_path}/w.safetensors --out {tmp_path}/run"
    train.main([*command.split(), "--steps", "20", "--burn-in", "0", "--method", "source"])
    assert "w.safetensors: 'blue'; new: 'red'" in capsys.readouterr().out
    saved = load(tmp_path / "run/last.pt")
    assert [saved["config"][name] for name in ("model", "size", "warmup")] == ["nano", "32x64", 1]
    for key, before in pretrained.state_dict().items():
        frozen = key.startswith("backbone.") and (".stem." in key or "conv.weight" not in key)
        if key.startswith(("backbone.", "encoder.project.")):
            assert saved["model"]["student." + key].equal(before) == frozen, key


@pytest.mark.parametrize("what", ["images", "ignore regions"])
def test_resuming_refuses_changed_data(tmp_path, what):
    data = write_coco(tmp_path / "data")
    train.main(flags(data, data, tmp_path / "run", "--method", "source"))
    if what == "images":
        Image.new("RGB", (96, 64)).save(data / "train/0.png")
    else:
        file = data / "annotations/instances_train.json"
        file.write_text(file.read_text().replace('"iscrowd": 0', '"iscrowd": 1', 1))
    with pytest.raises(SystemExit, match=f"the {what} have changed"):
        train.main(["--out", str(tmp_path / "run"), "--resume"])


def test_a_run_that_produced_nothing_does_not_block_its_retry(pair, tmp_path):
    with pytest.raises(SystemExit, match="not finite"):
        train.main(flags(*pair, tmp_path, "--lr", 1e30, "--steps", 20, "--burn-in", 19, "--log-every", 1))
    train.main(flags(*pair, tmp_path))
    assert [row["step"] for row in rows(tmp_path)] == [2, 6]


@pytest.mark.parametrize("name", ["metrics.jsonl", "config.json", "burn-in.pt", "curves.png"])
def test_training_leaves_other_peoples_files_alone(pair, tmp_path, name):
    (tmp_path / name).write_text('{"epoch": 1}')
    with pytest.raises(SystemExit, match=f"{name} exists"):
        train.main(flags(*pair, tmp_path, "--resume"))
    assert (tmp_path / name).read_text() == '{"epoch": 1}'


def test_the_run_accounts_for_its_data_and_says_if_it_scores_what_it_trains_on(pair, tmp_path, capsys):
    source = shutil.copytree(pair[0], tmp_path / "data")
    (source / "annotations/instances_val.json").write_text(
        (source / "annotations/instances_train.json").read_text().replace('"file_name": "', '"file_name": "train/')
    )
    train.main(flags(source, source, tmp_path / "run", "--method", "source"))
    shown = capsys.readouterr().out
    assert "(train): COCO, 6 images (0 without boxes), 12 boxes" in shown
    assert "6 of the 6 scored images are also trained on" in shown
