"""From a checkpoint to scores, predictions and exported files."""

import json
import re
import shutil
import weakref

import numpy as np
import pytest
import torch
from conftest import ROOT
from helpers import flags, load
from native import save_image, voc_object, write
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import eval as evaluate
import train
from rtdetr import RTDETR
from ssrt import export, predict
from ssrt.cut import __main__ as cut
from ssrt.data import __main__ as inspect
from ssrt.data import catalog, images, index


def run(module, *arguments):
    module.main([str(argument) for argument in arguments])


def test_worked_example_of_average_precision(pair, tmp_path):
    """Red: every box found. Blue: every box found, but behind as many false alarms."""
    truth = json.loads((pair[0] / "annotations/instances_val.json").read_text())["annotations"]
    found = [a | {"score": 0.5} for a in truth]
    found += [a | {"score": 0.9, "bbox": [0, 0, 1, 1]} for a in truth if a["category_id"] == 7]
    (tmp_path / "found.json").write_text(json.dumps(found))
    run(evaluate, "--detections", tmp_path / "found.json", "--data", pair[0], "--json", tmp_path / "s.json")
    scores = json.loads((tmp_path / "s.json").read_text())
    assert {key: scores[key] for key in ("map50", "map", "ap50")} == {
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

    labels = index.load(catalog.find(str(tmp_path / "out")), "train")  # named directly, it is a data set
    shutil.copy(tmp_path / "out/annotations.json", tmp_path / "in")
    assert index.load(catalog.find(str(tmp_path / "in")), "train").paths == labels.paths
    best = predict.Detector(trained)(Image.open(tmp_path / "in/sub/a.png"), threshold=0)[0]
    first = labels.rows(1).start
    assert (labels.classes[labels.labels[first]], labels.boxes[first]) == (best.name, pytest.approx(best.box, abs=0.01))
    pixels = np.array(Image.open(tmp_path / "in/sub/a.png").resize((96, 64), Image.Resampling.BILINEAR))
    out = RTDETR.from_pretrained(trained).eval()(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)
    cx, cy, w, h = out.boxes[0, out.logits[0].amax(1).argmax()].tolist()
    corners = np.clip([cx - w / 2, cy - h / 2, cx + w / 2, cy + h / 2], 0, 1)
    assert best.box == pytest.approx(corners * [960, 320, 960, 320], abs=0.1)


def test_onnx(pair, trained, tmp_path, monkeypatch):
    import onnx
    import onnxruntime

    run(export, trained, "--out", tmp_path / "model.onnx")
    graph = onnx.load(tmp_path / "model.onnx")
    modes = {
        a.s for node in graph.graph.node if node.op_type == "GridSample" for a in node.attribute if a.name == "mode"
    }
    assert graph.opset_import[0].version == 18 and modes == {b"bilinear"}
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    image = Image.open(pair[0] / "val/1.png")
    boxes, scores, labels = session.run(None, {"images": np.float32(image).transpose(2, 0, 1)[None] / 255})
    best = predict.Detector(trained, "cpu")(image, threshold=0)[0]
    assert float(session.get_modelmeta().custom_metadata_map["threshold"]) == load(trained)["detector"]["threshold"]
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"])[labels[0, 0]] == best.name
    assert [scores[0, 0], *boxes[0, 0] * [96, 64, 96, 64]] == pytest.approx([best.score, *best.box], abs=1e-2)

    # The manual's snippet, on a raw 16-bit frame that was taken sideways.
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(7000 + np.uint16(image.convert("L").rotate(90, expand=True))).save("photos/street.png", exif=exif)
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/deploying.md").read_text(), re.DOTALL)[-1], snippet := {})
    best = predict.Detector(trained, "cpu")(Image.open("photos/street.png"), threshold=0)[0]
    assert snippet["image"].size == (96, 64) and snippet["pixels"].max() == 1
    assert snippet["scores"][0, 0] == pytest.approx(best.score, abs=1e-3)


def test_safetensors_hold_the_teacher(trained, tmp_path):
    run(export, trained, "--out", tmp_path / "m.safetensors")
    model = RTDETR.from_pretrained(tmp_path / "m.safetensors")
    torch.testing.assert_close(model.state_dict(), load(trained)["teacher"], rtol=0, atol=0)
    assert (model.classes, model.size) == (["red", "blue"], (64, 96))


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


def test_cut_renews_the_view_of_a_replaced_image(pair, tmp_path):
    source, views = shutil.copytree(pair[0], tmp_path / "source"), []
    for _ in range(2):
        run(
            cut,
            "--src",
            source,
            "--tgt",
            pair[1],
            "--out",
            tmp_path / "cut",
            *["--size", "32", "--steps", "1", "--width", "4", "--crop", "32"],
        )
        views.append([(tmp_path / f"cut/src-fake/{i}.png").read_bytes() for i in (0, 1)])
        shutil.copy(pair[0] / "train/1.png", source / "train/0.png")
    assert views[0][0] != views[0][1] == views[1][1] == views[1][0]


def score_of(data, found, folder):
    (folder / "found.json").write_text(json.dumps(found))
    run(evaluate, "--detections", folder / "found.json", "--data", data, "--json", folder / "scores.json")
    return json.loads((folder / "scores.json").read_text())["map50"]


def test_300_perfect_detections_score_100(trained, tmp_path, capsys):
    """The ids are as Ultralytics writes them: 0001.jpg is image 1."""
    corners = [(4 * (i % 20), 4 * (i // 20)) for i in range(300)]
    save_image(tmp_path / "data/0001.jpg")
    objects = "".join(voc_object("red", (x + 1, y + 1, x + 3, y + 3)) for x, y in corners)
    write(tmp_path / "data/0001.xml", f"<annotation>{objects}</annotation>")
    found = [{"image_id": 1, "category_id": 1, "bbox": [x, y, 3, 3], "score": 0.9} for x, y in corners]
    assert score_of(tmp_path / "data", found, tmp_path) == pytest.approx(100)
    run(evaluate, trained, "--data", tmp_path / "data")
    shown = capsys.readouterr().out
    assert "more objects than the model's 30 queries" in shown and "no boxes of 'blue'" in shown


def test_a_difficult_object_excuses_one_match(tmp_path):
    save_image(tmp_path / "data/a.jpg")
    objects = voc_object("car", (1, 1, 40, 40), "<difficult>1</difficult>") + voc_object("car", (51, 1, 90, 40))
    write(tmp_path / "data/a.xml", f"<annotation>{objects}</annotation>")
    ranked = [[0, 0, 40, 40], [0, 0, 40, 39], [5, 5, 9, 9], [50, 0, 40, 40]]  # excused, two false alarms, the hit
    found = [{"image_id": "a", "category_id": 1, "bbox": box, "score": 1 - i / 9} for i, box in enumerate(ranked)]
    assert score_of(tmp_path / "data", found, tmp_path) == pytest.approx(100 / 3)


def test_no_command_overwrites_a_file_that_is_not_its_own_output(pair, trained, tmp_path):
    data, checkpoint = shutil.copytree(pair[0], tmp_path / "data"), shutil.copy(trained, tmp_path / "a.pt")
    labels, pretrained = data / "annotations/instances_val.json", tmp_path / "w.safetensors"
    pretrained.write_text("weights")
    commands = [
        (evaluate, "--data", data, "--json", checkpoint, trained),
        (evaluate, trained, "--data", data, "--results", labels),
        (evaluate, trained, "--data", data, "--worst", data / "val/0.png"),
        (evaluate, trained, "--data", data, "--curves", data / "val/0.png"),
        (inspect, data, "--json", labels),
        (inspect, data, "--sheet", data / "val/0.png"),
        (export, trained, "--out", pretrained),
    ]
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    for command in commands:
        with pytest.raises(SystemExit, match="is not an output of ours"):
            run(*command)
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("*.*")}

    for _ in range(2):  # its own may be written again, unless it is the input
        run(export, trained, "--out", own := tmp_path / "own.safetensors")
    with pytest.raises(SystemExit, match="named twice"):
        run(export, own, "--out", own)


def test_a_prediction_that_found_no_image_does_not_block_its_retry(pair, trained, tmp_path):
    write(tmp_path / "a.jpg", "no image")
    with pytest.raises(SystemExit, match="could not read"):
        run(predict, trained, tmp_path / "a.jpg", "--out", tmp_path / "out")
    run(predict, trained, pair[0] / "val", "--out", tmp_path / "out")
    assert len(list(tmp_path.glob("out/drawn/*"))) == 4


def test_prediction_holds_few_images_at_a_time(pair, trained, monkeypatch):
    alive = []

    def read(file):
        alive.append(weakref.ref(image := images.read_image(file)))
        return image

    monkeypatch.setattr(predict, "read_image", read)
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    found = predict.detect_files(predict.Detector(trained, "cpu").model, [pair[0] / "val/0.png"] * 80, 0.5, [])
    assert max(sum(image() is not None for image in alive) for _ in found) < 12
