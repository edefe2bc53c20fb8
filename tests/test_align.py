"""Alignment to DINOv2's features."""

import pytest
import torch
from helpers import flags, hub_model, load
from torch import nn

import train
from rtdetr import RTDETR, weights
from rtdetr.dino import VITS
from ssrt.align import Align


@pytest.mark.parametrize(("size", "grid"), [((64, 96), (4, 6)), ((640, 640), (20, 20)), ((32, 6432), (2, 201))])
def test_the_loss_runs_from_alike_to_opposite(monkeypatch, size, grid):
    monkeypatch.setitem(VITS, "dinov2_small", (64, 2))
    align, seen = Align(128, weight=3), []
    align.head = nn.Identity()
    align.dinov2.register_forward_hook(lambda module, inputs, maps: seen.append(maps[1]))
    images = torch.rand(2, 3, *size)
    align(images, torch.ones(2, 128, size[0] // 16, size[1] // 16))
    assert seen[0].shape[-2:] == grid
    same = nn.functional.interpolate(seen[0] - seen[0].mean((0, 2, 3), True), (size[0] // 16, size[1] // 16))
    assert [align(images, factor * same).item() for factor in (5, -1)] == pytest.approx([0, 6], abs=1e-4)


def test_a_run_aligns_to_the_published_weights_and_resumes_without_them(pair, tmp_path, monkeypatch):
    hub_model("facebook/dinov2-small")
    published = RTDETR.from_weights(weights.read("facebook/dinov2-small"), ["a"], "dino-s").backbone.state_dict()
    train.main(flags(*pair, tmp_path, "--method", "plus", "--align", "--steps", 3))
    monkeypatch.setattr(weights, "read", None)
    train.main(["--out", str(tmp_path), "--resume", "--steps", "4"])
    before, after = (load(tmp_path / name)["model"] for name in ("burn-in.pt", "last.pt"))
    torch.testing.assert_close({key: after[f"align.dinov2.{key}"] for key in published}, published, rtol=0, atol=0)
    assert not after["align.head.0.weight"].equal(before["align.head.0.weight"])
