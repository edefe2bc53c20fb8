"""The GPU's path, as far as it can be run without one. test_fast_path.py has the tests that need a real card."""

import json
import os
import subprocess
import sys

import pytest
import torch
from conftest import ROOT
from helpers import flags

from ssrt.system import device
from ssrt.system.capture import agree


def on_null_driver(shared, fault, arguments, **environment):
    """What the run printed, and the launches of each of its steps."""
    command = ["bash", shared / "tools/null-gpu", sys.executable]
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    if subprocess.run([*command, "-c", "import ctypes"], env=environment).returncode or not torch.version.cuda:
        pytest.skip("the null driver needs gcc, and CUDA 13's headers and PyTorch")
    command += ["tests/null_driver.py", fault, *arguments, "--device", "auto"]
    shown = subprocess.run(command, cwd=ROOT, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    return shown, json.loads(shown.splitlines()[-1])


def test_both_phases_are_replayed_by_default(shared, pair, tmp_path):
    more = "--steps", 8, "--burn-in", 4, "--quota", 1, "--aqt", "--mask", "--dense"
    shown, launches = on_null_driver(shared, "none", flags(*pair, tmp_path, *more))
    assert "on cuda:0" in shown and "going on without" not in shown
    assert min(launches[0], launches[4]) > 1000 and max(launches[2:4] + launches[6:]) < 200


@pytest.mark.parametrize(("fault", "card"), [("mismatch", "80"), ("wait", "75")])  # the second has no bfloat16
def test_a_failed_check_falls_back_in_one_line(shared, pair, tmp_path, fault, card):
    shown, launches = on_null_driver(shared, fault, flags(*pair, tmp_path, "--burn-in", 3), NULL_SM=card)
    assert shown.count("going on without CUDA graphs") == 1 and len(launches) == 6 and min(launches) > 1000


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
