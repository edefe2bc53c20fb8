"""Small data sets, models and batches, made on the spot."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import train
from rtdetr import RTDETR, Doubts, Targets, weights
from ssrt.data.loader import Annotations, Batch
from ssrt.run.optim import Optimizer
from ssrt.run.settings import configure

CLASSES = ["red", "blue"]
# Thresholds that even an untrained teacher passes, so that the target branch has work.
OPEN_GATES = {"tau_cls": (0, 0), "tau_box": (0, 0), "tau_q": 0, "threshold": 0}
OPEN_FLAGS = ["--tau-cls", "0", "0", "--tau-box", "0", "0", "--tau-q", "0", "--threshold", "0"]


def scene(rng, grey=40):
    """A 96x64 image with a rectangle in each half, and their (label, x, y, w, h)."""
    image, boxes = Image.new("RGB", (96, 64), (grey,) * 3), []
    for left in (0, 48):
        label, x, y, w, h = (int(v) for v in rng.integers([0, 0, 0, 16, 16], [2, 16, 28, 32, 36]))
        ImageDraw.Draw(image).rectangle((left + x, y, left + x + w - 1, y + h - 1), CLASSES[label])
        boxes.append((label, left + x, y, w, h))
    return image, boxes


def write_coco(root, seed=0, grey=40, splits=(("train", 6), ("val", 4))):
    rng = np.random.default_rng(seed)
    (root / "annotations").mkdir(parents=True)
    for split, count in splits:
        (root / split).mkdir()
        data = {"images": [], "annotations": [], "categories": [{"id": 3, "name": "red"}, {"id": 7, "name": "blue"}]}
        for i in range(count):
            image, boxes = scene(rng, grey)
            image.save(root / split / f"{i}.png")
            data["images"].append({"id": 10 + i, "file_name": f"{i}.png", "width": 96, "height": 64})
            for label, *box in boxes:
                ids = {"id": len(data["annotations"]) + 1, "image_id": 10 + i, "category_id": (3, 7)[label]}
                data["annotations"].append(ids | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0})
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(data))
    return root


def flags(src, tgt, out, *more):
    base = ["--src", src, "--tgt", tgt, "--out", out, "--model", "nano", "--size", "64x96", "--device", "cpu"]
    return [str(x) for x in [*base, "--steps", 6, "--burn-in", 2, *OPEN_FLAGS, *more]]


def load(file):
    return torch.load(file, weights_only=True)


def assert_same_weights(a, b):
    a, b = load(a), load(b)
    assert a["step"] == b["step"]
    for part in ("model", "teacher", "optimizer"):
        torch.testing.assert_close(a[part], b[part], rtol=0, atol=0)


def random_targets(counts, slots, classes=2):
    boxes = torch.cat(
        [0.3 + 0.4 * torch.rand(len(counts), slots, 2), 0.1 + 0.3 * torch.rand(len(counts), slots, 2)], -1
    )
    mask = torch.arange(slots) < torch.tensor(counts)[:, None]
    return Targets(boxes * mask[..., None], torch.randint(classes, mask.shape) * mask, mask)


def random_batch(counts=(3, 1), adapting=True, device="cpu", early_fake=False):
    source, target = torch.randint(256, (2, len(counts), 64, 96, 3), dtype=torch.uint8).to(device)
    labels, regions = (Targets(*(t.to(device) for t in random_targets(n, 8))) for n in (counts, [0] * len(counts)))
    truth = Annotations(labels, Doubts(regions.boxes, regions.labels, regions.mask.float(), regions.mask))
    return Batch(source, truth, target if adapting or early_fake else None, adapting)


def learner(method="ssrt", device="cpu", spec="nano", **settings):
    settings = {"model": "nano", "size": "64x96", "steps": 100, "burn_in": 0, **OPEN_GATES, **settings}
    cfg = configure(method=method, **settings)
    torch.manual_seed(0)
    student = RTDETR(spec, CLASSES, cfg.shape).to(device, memory_format=torch.channels_last)
    if cfg.freeze_norms:
        student.freeze_norms(student)
    model = train.SSRT(cfg, student, torch.tensor([30, 10]), images=20)
    return model, Optimizer(model, cfg)


def spy(monkeypatch, *names):
    """Keeps the `args` and the `result` of the step's latest call of each of these functions."""
    calls = {}

    def watch(name, function):
        def watched(*args):
            calls[name] = SimpleNamespace(args=args, result=function(*args))
            return calls[name].result

        return watched

    for name in names:
        monkeypatch.setattr(train, name, watch(name, getattr(train, name)))
    return calls


def hub_model(name):
    try:
        return weights.download(name)
    except OSError:
        pytest.skip(f"needs {name} from the Hugging Face Hub")
