"""The promise that files can be lifted out, and that the package installs as the README says."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
from conftest import ROOT
from helpers import hub_model

from benchmarks import table
from ssrt.cap import CAP, View
from ssrt.matcher import domain_aware_cost
from ssrt.mic import confident_labels
from ssrt.prototypes import Prototypes
from ssrt.style import translate

COPYABLE = ["matcher", "cap", "prototypes", "ema", "quota", "trust", "mic", "aqt", "style"]


def run_in(folder, code):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, check=True)


@pytest.mark.parametrize("name", COPYABLE)
def test_a_file_works_alone(tmp_path, name):
    shutil.copy(ROOT / f"ssrt/{name}.py", tmp_path)
    run_in(
        tmp_path,
        f"import doctest, {name}; result = doctest.testmod({name}); assert result.attempted and not result.failed",
    )


def test_the_detector_works_alone(tmp_path):
    shutil.copytree(ROOT / "rtdetr", tmp_path / "rtdetr")
    code = """
import torch
from rtdetr import RTDETR, Targets
from rtdetr.assign import assign, matching_cost
from rtdetr.loss import detection_loss

model = RTDETR("nano", ["car"])
targets = Targets(torch.full((1, 1, 4), 0.5), torch.tensor([[0]]), torch.tensor([[True]]))
out = model(torch.rand(1, 3, 64, 96), targets)
match = assign(matching_cost(out.layer_logits, out.layer_boxes, targets), targets.mask)
detection_loss(out, targets, match).sum().backward()
assert all(p.grad is not None for p in model.parameters())
"""
    run_in(tmp_path, code)


def test_the_first_detr_adapts_with_copied_files(tmp_path):
    """Its real weights, on photographs of a person."""
    from matplotlib.cbook import get_sample_data

    hub_model("facebook/detr-resnet-50")
    for file in ["examples/adapt_transformers", *(f"ssrt/{name}" for name in COPYABLE)]:
        shutil.copy(ROOT / f"{file}.py", tmp_path)
    (images := tmp_path / "images").mkdir()
    shutil.copy(get_sample_data("grace_hopper.jpg", asfileobj=False), images / "a.jpg")
    person = {"id": 1, "image_id": 1, "category_id": 5, "bbox": [0, 20, 512, 580]}
    coco = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [person]}
    (tmp_path / "a.json").write_text(json.dumps(coco | {"categories": [{"id": 5, "name": "person"}]}))
    command = (
        "adapt_transformers.py --src images --labels a.json --tgt images --out out --steps 1 --size 160 --batch-size 1"
    )
    shown = subprocess.run([sys.executable, *command.split()], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert "pseudo-labels ['person']" in shown.stdout and (tmp_path / "out/model.safetensors").exists()


def test_a_softmax_detr_never_labels_no_object():
    probabilities = torch.tensor([[[0.05, 0.9, 0.05], [0.02, 0.01, 0.97], [0.01, 0.01, 0.98]]])
    boxes = torch.tensor([[[0.2, 0.2, 0.1, 0.1], [0.5, 0.5, 0.1, 0.1], [0.8, 0.8, 0.1, 0.1]]])
    view = View(probabilities.log() + 7, boxes, torch.ones(1, 3, 4))
    pseudo = CAP(torch.tensor([5, 5]))(view, view, torch.zeros(2, 4), slots=3)
    assert pseudo.labels[pseudo.mask].tolist() == [1]
    assert pseudo.quality.item() == pytest.approx(0.75 / 2)  # σ(logit(0.9) / 2) = ¾, and the gate is ½
    _, labels, mask = confident_labels(view.logits, boxes, 0.5, slots=3, softmax=True)
    assert labels[mask].tolist() == [1]
    with pytest.raises(ValueError, match="leave it out of `counts`"):
        CAP(torch.tensor([5, 5, 0]))(view, view, torch.zeros(3, 4), slots=3)
    with pytest.raises(ValueError, match="softmax=True"):
        confident_labels(view.logits, boxes, 0.5, slots=3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: CAP(torch.ones(9))(View(x, x, x), View(x, x, x), torch.ones(9, 4), 1), "9 counts do not fit 4"),
        (lambda x: domain_aware_cost(x, x[..., 0] > 0, x, x, torch.tensor(0.0)), r"\(L, B, Q, M\)"),
        (lambda x: Prototypes(2, 8).update(x, x[..., 0].long(), x[..., 0], x[..., 0] > 0), "8 channels"),
        (lambda x: translate(x[None] - 2, x[None], cells=1), "0..1"),
    ],
)
def test_copied_files_check_what_they_are_given(call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        call(torch.ones(3, 2, 4))


def test_the_wheel(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT], check=True)
    (file,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(file).extractall(site := tmp_path / "site")
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"rtdetr", "ssrt"}
    assert (site / "ssrt/train.py").read_text() == (ROOT / "train.py").read_text()
    code = """
from importlib.metadata import distribution
ours = distribution("ssrt-detr")
scripts = {script.name: script.load().__module__ for script in ours.entry_points}
assert scripts == {"ssrt-train": "ssrt.train", "ssrt-eval": "ssrt.eval"}
assert "pycocotools>=2.0.8" in ours.requires
"""
    run_in(site, code)


def test_the_grid_shares_its_burn_in_and_prints_the_table(pair, tmp_path):
    command = [sys.executable, ROOT / "benchmarks/adaptation.py", "--src", pair[0], "--tgt", pair[1], "--out", tmp_path]
    command += ["--rows", "mic", "--model", "nano", "--size", "64", "--steps", "3", "--burn-in", "2"]
    shown = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "steps 0 to 3" in shown and "mic on" in shown and "steps 2 to 3" in shown and "\n| `mic` | " in shown


def test_the_table_gives_gains_over_the_better_baseline(tmp_path):
    for run, score in {"source-0": 10, "source-strong-0": 12, "ssrt-0": 14, "ssrt-1": 16, "ssrt-hard-0": 9}.items():
        (tmp_path / run).mkdir()
        (tmp_path / run / "test.json").write_text(f'{{"map50": {score}}}')
        (tmp_path / run / "metrics.jsonl").write_text('{"step": 1, "seconds": 60}\n{"step": 2, "seconds": 180}\n')
        (tmp_path / run / "config.json").write_text('{"burn_in": 1}')
    rows = ["source", "source-strong", "mic", "ssrt", "ssrt-hard"]
    assert table.markdown({"a": table.read(tmp_path, rows, "test")}, rows, {"ssrt": 54.3}).splitlines()[2:] == [
        "| `source` | 10.0 |  | 3 |  |",
        "| `source-strong` | 12.0 |  | 3 |  |",
        "| `ssrt` | 15.0 ± 1.4 (2) | +3.0 | 3 | 54.3 |",
        "| `ssrt-hard` | 9.0 | -3.0 | 3 |  |",
    ]
