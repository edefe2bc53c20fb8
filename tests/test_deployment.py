"""From a checkpoint to scores, predictions and exported files."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import flags, load
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import eval as evaluate
import train
from rtdetr import RTDETR
from ssrt import export, predict
from ssrt.cut import __main__ as cut
from ssrt.data import catalog, index
from ssrt.run.log import Log
from ssrt.run.settings import configure


def run(module, *arguments):
    module.main([str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def trained(pair, tmp_path_factory):
    train.main(flags(*pair, out := tmp_path_factory.mktemp("run"), "--steps", 60, "--burn-in", 57))
    return out / "last.pt"


def test_worked_example_of_average_precision(pair, tmp_path):
    """Red: every box found. Blue: every box found, but behind as many false alarms."""
    truth = json.loads((pair[0] / "annotations/instances_val.json").read_text())["annotations"]
    found = [a | {"score": 0.5} for a in truth]
    found += [a | {"score": 0.9, "bbox": [0, 0, 1, 1]} for a in truth if a["category_id"] == 7]
    (tmp_path / "found.json").write_text(json.dumps(found))
    run(evaluate, "--detections", tmp_path / "found.json", "--data", pair[0], "--json", tmp_path / "s.json")
    scores = json.loads((tmp_path / "s.json").read_text())
    assert scores == {
        "map50": pytest.approx(75),
        "map": pytest.approx(75),
        "ap50": pytest.approx({"red": 100, "blue": 50}),
    }
    (tmp_path / "found.json").write_text("[]")
    run(evaluate, "--detections", tmp_path / "found.json", "--data", pair[0], "--json", tmp_path / "s.json")
    assert json.loads((tmp_path / "s.json").read_text())["map50"] == 0


def test_scores_equal_plain_pycocotools(pair, trained, tmp_path):
    """With a crowd, with classes in another order and case, and at another size than the images'."""
    root = shutil.copytree(pair[0], tmp_path / "data")
    data = json.loads((file := root / "annotations/instances_val.json").read_text())
    data["annotations"][0]["iscrowd"], data["info"] = 1, {}
    data["categories"] = [c | {"name": c["name"].upper()} for c in data["categories"][::-1]]
    file.write_text(json.dumps(data))
    outputs = [
        x
        for name in ("json.json", "results.json", "curves.png", "worst.jpg")
        for x in (f"--{name.split('.')[0]}", tmp_path / name)
    ]
    run(evaluate, trained, "--data", root, "--size", "64x128", *outputs)
    truth = COCO(file)
    plain = COCOeval(truth, truth.loadRes(str(tmp_path / "results.json")), "bbox")
    plain.evaluate(), plain.accumulate(), plain.summarize()
    scores = json.loads((tmp_path / "json.json").read_text())
    assert [scores["map"], scores["map50"]] == pytest.approx(100 * plain.stats[:2]) and scores["map50"] > 1
    assert Image.open(tmp_path / "curves.png").width and Image.open(tmp_path / "worst.jpg").width


def test_prediction_in_original_pixels(pair, trained, tmp_path):
    small = Image.open(pair[0] / "val/0.png")
    (tmp_path / "in/sub").mkdir(parents=True)
    small.resize((960, 320), Image.Resampling.NEAREST).save(tmp_path / "in/sub/a.png")
    small.save(tmp_path / "in/b.png")
    (tmp_path / "in/broken.jpg").write_bytes(b"no image")
    with pytest.raises(SystemExit, match=r"broken\.jpg"):
        run(predict, trained, tmp_path / "in", "--out", tmp_path / "out", "--threshold", 0)
    assert Image.open(tmp_path / "out/drawn/sub/a.png.jpg").size == (960, 320)
    with pytest.raises(SystemExit, match="exists"):
        run(predict, trained, tmp_path / "in", "--out", tmp_path / "out")

    shutil.copy(tmp_path / "out/annotations.json", tmp_path / "in")  # it is a data set in its own right
    labels = index.load(catalog.find(str(tmp_path / "in")), "train")
    best = predict.Detector(trained)(Image.open(tmp_path / "in/sub/a.png"), threshold=0)[0]
    first = labels.rows(1).start
    assert (labels.classes[labels.labels[first]], labels.boxes[first]) == (best.name, pytest.approx(best.box, abs=0.01))
    pixels = np.array(Image.open(tmp_path / "in/sub/a.png").resize((96, 64), Image.Resampling.BILINEAR))
    out = RTDETR.from_pretrained(trained).eval()(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)
    cx, cy, w, h = out.boxes[0, out.logits[0].amax(1).argmax()].tolist()
    corners = np.clip([cx - w / 2, cy - h / 2, cx + w / 2, cy + h / 2], 0, 1)
    assert best.box == pytest.approx(corners * [960, 320, 960, 320], abs=0.1)


def test_onnx(pair, trained, tmp_path):
    import onnxruntime

    run(export, trained, "--out", tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    image = Image.open(pair[0] / "val/1.png")
    boxes, scores, labels = session.run(None, {"images": np.float32(image).transpose(2, 0, 1)[None] / 255})
    best = predict.Detector(trained, "cpu")(image, threshold=0)[0]
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"])[labels[0, 0]] == best.name
    assert [scores[0, 0], *boxes[0, 0] * [96, 64, 96, 64]] == pytest.approx([best.score, *best.box], abs=1e-2)


def test_safetensors_hold_the_teacher(trained, tmp_path):
    run(export, trained, "--out", tmp_path / "m.safetensors")
    model = RTDETR.from_pretrained(tmp_path / "m.safetensors")
    torch.testing.assert_close(model.state_dict(), load(trained)["teacher"], rtol=0, atol=0)
    assert (model.classes, model.size) == (["red", "blue"], (64, 96))


def test_a_run_draws_itself_and_warns_of_collapse(trained, tmp_path, capsys):
    assert (
        Image.open(trained.with_name("curves.png")).width and Image.open(trained.with_name("pseudo-labels.jpg")).width
    )
    with Log(tmp_path, configure(method="mean-teacher", steps=7), ["$\\x$"], 0) as report:
        for step, count in enumerate([20.0] * 4 + [1.0] * 3, 1):
            assert "collapsed" not in capsys.readouterr().out
            report.add({"sound": torch.tensor(1.0), "kept": torch.tensor([count])})
            report.write(step, None)
        report.draw(None)  # a name that is broken mathematics must be drawn as text
    assert "collapsed" in capsys.readouterr().out


def test_cut_resumes_and_feeds_training(pair, tmp_path, monkeypatch):
    settings = [
        "--src",
        pair[0],
        "--tgt",
        pair[1],
        "--size",
        "64x96",
        "--steps",
        4,
        "--width",
        4,
        "--crop",
        32,
        "--save-every",
        2,
    ]
    settings += ["--device", "cpu"]
    run(cut, *settings, "--out", tmp_path / "whole")

    def interrupted(start, stop, **options):
        yield from range(3)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(cut, "trange", interrupted)
        run(cut, *settings, "--out", tmp_path / "resumed")
    run(cut, *settings, "--out", tmp_path / "resumed")
    whole, resumed = (np.asarray(Image.open(tmp_path / name / "src-fake/5.png")) for name in ("whole", "resumed"))
    assert whole.shape == (64, 96, 3) and (whole == resumed).all()
    fakes = ["--src-fake", tmp_path / "whole/src-fake", "--tgt-fake", tmp_path / "whole/tgt-fake"]
    for name, more in {"cut": fakes, "free": []}.items():
        train.main(flags(*pair, tmp_path / name, *more))
    weights = [load(tmp_path / name / "last.pt")["teacher"]["decoder.class_heads.0.weight"] for name in ("cut", "free")]
    assert not torch.equal(*weights)
