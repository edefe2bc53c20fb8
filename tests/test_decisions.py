"""What a user has to decide, and what helps: the threshold, the better checkpoint, and more labelled sets."""

import io
import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import flags, load, write_coco
from PIL import Image

import eval as evaluate
import train
from rtdetr import RTDETR
from ssrt import export, predict
from ssrt.data import catalog, index
from ssrt.run.run import Run
from ssrt.scoring import draw, inference, plots


def run(module, *arguments):
    return module.main([str(argument) for argument in arguments])


def test_worked_example_of_thresholds_sizes_and_errors(tmp_path):
    """A large car and two small ones, in two images of three. By score: hit, false alarm, hit, false alarm."""
    for i in range(3):
        Image.new("RGB", (200, 200)).save(tmp_path / f"{i}.png")
    boxes = [(0, [0, 0, 100, 100]), (1, [0, 0, 10, 10]), (1, [150, 150, 10, 10])]
    truth = [{"image_id": i, "category_id": 1, "bbox": box} for i, box in boxes]
    coco = {"images": [{"id": i, "file_name": f"{i}.png"} for i in range(3)], "annotations": truth}
    (tmp_path / "a.json").write_text(json.dumps(coco | {"categories": [{"id": 1, "name": "car"}]}))
    ranked = [truth[0], truth[1] | {"image_id": 2}, truth[1], truth[2] | {"image_id": 2}]
    found = [row | {"score": score} for row, score in zip(ranked, [0.9, 0.6, 0.405, 0.295], strict=True)]
    (out := tmp_path / "out").mkdir()
    (out / "found.json").write_text(json.dumps(found))
    outputs = "--json", out / "s.json", "--worst", out / "worst.png"
    run(evaluate, "--detections", out / "found.json", "--data", tmp_path / "a.json", *outputs)

    scores = json.loads((out / "s.json").read_text())
    car = {"precision": 50, "recall": 100 / 3, "f1": 40, "best_threshold": 0.35, "best_f1": 200 / 3}
    assert scores["classes"] == {"car": pytest.approx(car)} and scores["best_threshold"] == 0.35
    assert (scores["empty_images"], scores["false_alarms_on_empty_images"]) == (1, 1)
    assert scores["map50_by_size"] == pytest.approx({"small": 50 * 51 / 101, "large": 100})
    red = (np.asarray(Image.open(out / "worst.png")) == (255, 0, 0)).all(-1)  # images 1, 2 and 0; truth | detections
    assert [[part.any() for part in np.array_split(line, 2, 1)] for line in np.array_split(red, 3)] == [
        [True, False],
        [False, True],
        [False, False],
    ]


def test_the_threshold_is_the_best_on_the_sources_val_and_everything_uses_it(pair, trained, tmp_path):
    own, image = load(trained)["detector"]["threshold"], pair[1] / "val/0.png"
    run(evaluate, trained, "--data", pair[0], "--json", tmp_path / "s.json")
    scores = json.loads((tmp_path / "s.json").read_text())
    assert scores["threshold"] == own == pytest.approx(scores["best_threshold"], abs=0.011) and own != 0.5

    run(export, trained, "--out", tmp_path / "m.safetensors")
    detector = predict.Detector(tmp_path / "m.safetensors")
    everything = detector(image, threshold=0)
    assert detector(image) == [x for x in everything if x.score >= own] != everything
    run(predict, trained, image, "--out", tmp_path / "out")
    assert len(json.loads((tmp_path / "out/annotations.json").read_text())["annotations"]) == len(detector(image))


def test_one_object_gives_one_detection():
    """A box, the same under another class, a near copy, and a neighbour that overlaps it by half."""
    rows = [[0, 0, 10, 10, 0.9, 0], [0, 0, 10, 10, 0.8, 1], [0, 0, 10, 9, 0.7, 0], [5, 0, 15, 10, 0.6, 0]]
    rows, model = torch.tensor(rows), RTDETR("nano", ["a", "b"])
    assert inference.reported(model, rows.numpy(), 0.5)[:, 4].tolist() == pytest.approx([0.9, 0.6])
    model.detect = lambda images: (rows[None, :, :4], rows[None, :, 4], rows[None, :, 5])
    boxes, scores, _ = export.Deployed(model)(None)
    assert scores[0].tolist() == pytest.approx([0.9, 0.6, 0, 0]) and boxes[0, 1].tolist() == [5, 0, 15, 10]


def test_a_detector_takes_paths_arrays_and_lists(pair, trained):
    detector, files = predict.Detector(trained), sorted(pair[0].glob("train/*.png"))
    each = [detector(Image.open(file), 0) for file in files]
    assert (
        detector(files[0], 0) == detector(str(files[0]), 0) == detector(np.asarray(Image.open(files[0])), 0) == each[0]
    )
    best = [[found[0].score, *found[0].box] for found in (*detector(files, 0), *each)]
    assert np.allclose(best[:6], best[6:], atol=1e-3) and not np.allclose(best[0], best[1]) and detector([]) == []
    for wrong in (np.zeros((3, 64, 96), np.uint8), np.zeros((64, 96, 3), np.float32)):
        with pytest.raises(ValueError, match=r"\(H, W, 3\) uint8"):
            detector(wrong)


def test_a_judge_ranks_without_labels_and_names_its_pupils(pair, trained, tmp_path, capsys):
    (untrained := tmp_path / "untrained.safetensors").write_bytes(
        export.to_safetensors(RTDETR("nano", ["blue", "red"], (64, 96)))
    )
    pupil = train.main(flags(*pair, tmp_path / "pupil", "--teacher", trained, "--steps", 3)) / "last.pt"
    run(export, trained, "--out", copy := tmp_path / "judge.safetensors")
    capsys.readouterr()
    run(
        evaluate, untrained, pupil, trained, "--data", pair[1] / "train", "--judge", copy, "--json", tmp_path / "s.json"
    )
    shown, scores = capsys.readouterr().out, json.loads((tmp_path / "s.json").read_text())
    assert "This is an estimate" in shown and f"Best first: {trained}, " in shown and scores[str(trained)]["map50"] > 90
    assert (
        f"{trained} is the judge itself" in shown and f"--teacher of {pupil}," in shown and shown.count("warning") == 2
    )
    with pytest.raises(SystemExit, match="the judge finds nothing"):
        run(evaluate, pupil, "--data", pair[1] / "train", "--judge", untrained)


def test_a_few_labelled_frames_are_drawn_often_and_teach_nothing_of_a_class_they_lack(pair, tmp_path, capsys):
    large = write_coco(tmp_path / "large", splits=[("train", 32)])
    few = write_coco(tmp_path / "few", seed=1, grey=150, splits=[("train", 2)])
    file = few / "annotations/instances_train.json"
    coco = json.loads(file.read_text())
    coco["annotations"] = [a | {"category_id": 1} for a in coco["annotations"]]
    file.write_text(json.dumps(coco | {"categories": [{"id": 1, "name": "BLUE"}]}))

    with Run(flags(large, pair[1], tmp_path / "run", "--src", few, "--batch-size", 1)) as started:
        epoch = [started.loader.read(step) for step in range(32 + 2 * 4)]  # √(32 / 2) = 4 draws of each
    assert "80% and 20% of the batches" in capsys.readouterr().out and started.student.classes == ["red", "blue"]
    ours = [batch for batch in epoch if batch.source.median() == 150]
    assert len(ours) == 8 and len({batch.source.numpy().tobytes() for batch in epoch}) == 34
    for batch in epoch:
        (labels, doubts), lacks_red = batch.truth, batch.source.median() == 150
        assert (
            doubts.boxes[doubts.scores > 0].tolist() == [[0.5, 0.5, 1, 1]] * int(lacks_red) and not doubts.labels.any()
        )
        for (x, y, _, _), label in zip(labels.boxes[labels.mask], labels.labels[labels.mask], strict=True):
            colour = batch.source[0, int(64 * y), int(96 * x)].tolist()
            assert colour != [150] * 3 and label == 1 if lacks_red else colour == [[255, 0, 0], [0, 0, 255]][label]


def test_predictions_train_as_a_second_source(pair, trained, tmp_path):
    run(predict, trained, pair[1] / "train", "--out", tmp_path / "labels", "--threshold", 0.01)
    out = train.main(flags(*pair, tmp_path / "run", "--src", tmp_path / "labels", "--steps", 3))
    assert load(out / "last.pt")["config"]["more_src"] == (str(tmp_path / "labels"),)
    run(train, "--out", out, "--resume")
    with pytest.raises(SystemExit, match="a further --src was"):
        train.main(flags(*pair, out, "--steps", 3, "--resume"))


def test_a_video_gets_the_command_that_makes_frames(pair, trained, tmp_path):
    (folder := tmp_path / "clips").mkdir()
    (video := folder / "site b.MP4").write_bytes(b"\0\0\0\x18ftypmp42")
    for place in (video, folder):
        for command in [(predict, trained, place, "--out", tmp_path / "o"), (train, *flags(pair[0], place, tmp_path))]:
            with pytest.raises(SystemExit, match=f"ffmpeg -i '{video}' "):
                run(*command)
    shutil.copy(pair[0] / "val/0.png", folder)
    assert any("videos" in note for note in index.load(catalog.find(str(folder)), "train", labels=False).notes)


def test_a_caption_does_not_hide_a_small_object():
    image = Image.new("RGB", (640, 640))
    for side, captioned in (0.03, False), (0.3, True):
        with_text, without = (
            draw.annotate(image, [((0.4, 0.4, 0.4 + side, 0.4 + side), text, "red")]) for text in ("car", "")
        )
        assert (with_text != without) == captioned


@pytest.mark.charts
def test_a_class_name_is_drawn_as_text_even_if_it_looks_like_a_broken_formula(tmp_path):
    name = r"$\frac$"
    plots.curves([{"step": 1, "funnel": {"kept": {name: 1.0}}}], stream := io.BytesIO())
    plots.precision_recall({name: Mock(precision={name: np.ones(101)}, ap50={name: 1.0})}, tmp_path / "a.png")
    assert Image.open(stream).width and Image.open(tmp_path / "a.png").width
