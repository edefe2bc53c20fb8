"""The promise that files can be lifted out, and that the package installs as the README says."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from conftest import ROOT

from ssrt.data import catalog, index

COPYABLE = ["matcher", "cap", "prototypes", "ema", "mic", "aqt", "style"]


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


def test_another_detector_adapts_with_copied_files(tmp_path):
    for file in ["examples/adapt_transformers", "ssrt/cap", "ssrt/ema", "ssrt/prototypes", "ssrt/style"]:
        shutil.copy(ROOT / f"{file}.py", tmp_path)
    code = """
import torch
from adapt_transformers import adapt, run
from transformers import ConditionalDetrConfig, ConditionalDetrForObjectDetection, ResNetConfig

backbone = ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"])
config = ConditionalDetrConfig(
    backbone_config=backbone, num_labels=2, num_queries=10, d_model=32, encoder_layers=1, decoder_layers=1, dropout=0.0
)
torch.manual_seed(0)
source, target = torch.rand(2, 2, 3, 64, 96)
labels = [{"class_labels": torch.tensor([i]), "boxes": torch.tensor([[0.3, 0.4, 0.2, 0.3]])} for i in (0, 1)]
heads = []
for tau_q in (0, 1):  # with pseudo-labels and without
    torch.manual_seed(0)
    student = ConditionalDetrForObjectDetection(config)
    before = run(student, source, labels).loss
    gates = {"tau_cls": (0, 0), "tau_box": (0, 0), "tau_q": tau_q}
    teacher = adapt(student, [(source, labels, target)] * 10, torch.tensor([5, 9]), lr=1e-3, **gates)
    assert run(teacher, source, labels).loss < before
    heads.append(teacher.class_labels_classifier.weight)
assert not torch.equal(*heads)
"""
    run_in(tmp_path, code)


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
assert "pycocotools>=2.0.7" in ours.requires
"""
    run_in(site, code)


def test_the_grid_shares_its_burn_in_and_prints_the_table(pair, tmp_path):
    command = [sys.executable, ROOT / "benchmarks/adaptation.py", "--src", pair[0], "--tgt", pair[1], "--out", tmp_path]
    command += ["--rows", "mic", "--model", "nano", "--size", "64", "--steps", "3", "--burn-in", "2"]
    shown = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "steps 0 to 3" in shown and "mic on" in shown and "steps 2 to 3" in shown and "\n| mic | " in shown


def test_merging_for_the_oracle_keeps_every_box_on_its_image(pair, tmp_path):
    subprocess.run([sys.executable, ROOT / "benchmarks/merge.py", *pair, "--out", tmp_path / "both"], check=True)

    def boxes(folder):
        data = index.load(catalog.find(str(folder)), "train")
        found = zip(data.image, data.labels, data.boxes.tolist(), strict=True)
        return [(Path(data.paths[i]).resolve(), data.classes[label], box) for i, label, box in found]

    assert boxes(tmp_path / "both") == boxes(pair[0]) + boxes(pair[1])
