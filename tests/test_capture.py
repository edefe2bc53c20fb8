"""The GPU's path, as far as it can be run without one. test_fast_path.py has the tests that need a real card."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from conftest import ROOT
from helpers import flags

from ssrt.system import device
from ssrt.system.capture import agree

CARDS = "80", "75"  # an A100, and a T4, which has no bfloat16


def on_null_driver(shared, fault, card, arguments):
    """What was printed by the run, by its resumption with eval.py, and by a Detector; and the launches."""
    command = ["bash", shared / "tools/null-gpu", sys.executable]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "NULL_SM": card}
    if subprocess.run([*command, "-c", "import ctypes"], env=environment).returncode or not torch.version.cuda:
        pytest.skip("the null driver needs gcc, and CUDA 13's headers and PyTorch")
    command += ["tests/null_driver.py", fault, *arguments, "--device", "auto"]
    shown = subprocess.run(command, cwd=ROOT, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    trained, resumed, detected = re.split("resuming|detecting", shown)
    assert "on cuda:0: steps 0 to 6" in trained and "on cuda:0: steps 6 to 7" in resumed and "by object size" in resumed
    return trained, detected, *json.loads(shown.splitlines()[-1])


@pytest.mark.parametrize("card", CARDS)
def test_everything_is_replayed_by_default(shared, pair, tmp_path, card):
    more = "--burn-in", 3, "--quota", 1, "--aqt", "--mask", "--dense"
    trained, detected, steps, detections = on_null_driver(shared, "none", card, flags(*pair, tmp_path, *more))
    assert "going on without" not in trained + detected and "GPU memory" in trained
    del steps[2]  # which scores the burn-in
    assert max(steps) < 200 and detections[2] < 20 < 200 < detections[0]


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("fault", ["mismatch", "wait"])
def test_a_failed_check_falls_back_in_one_line(shared, pair, tmp_path, fault, card):
    trained, detected, steps, detections = on_null_driver(shared, fault, card, flags(*pair, tmp_path, "--burn-in", 3))
    assert trained.count("going on without CUDA graphs") == detected.count("going on without CUDA graphs") == 1
    assert min(steps) > 1000 and min(detections) > 200


@pytest.mark.parametrize("card", CARDS)
def test_a_gpu_trains_without_a_compiler(shared, pair, tmp_path, card):
    trained, _, steps, _ = on_null_driver(shared, "compiler", card, flags(*pair, tmp_path, "--compile"))
    assert trained.count("going on without") == 1 and "without compiling" in trained and steps[-1] < 200


def test_the_self_check_tells_rounding_from_error():
    x = {"a": torch.randn(100), "b": [torch.ones(3), None]}
    assert agree(x | {"a": x["a"].bfloat16()}, x) and not agree(x | {"a": x["a"].roll(1)}, x)
    assert not agree(x | {"a": x["a"] * torch.nan}, x)


def test_a_card_that_torch_cannot_use_stops_the_run(tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: a card'")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match=r"NVIDIA card.*--device cpu"):
        device.pick_device()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.pick_device().type == "cpu"


def test_without_a_compiler_the_step_is_not_compiled(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "fx_graph_cache": False}):
        assert not device.can_compile(torch.device("cpu"))
    assert capsys.readouterr().out.startswith("going on without compiling")
