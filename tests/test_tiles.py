"""--tile: cutting frames for training, and joining detections across seams."""

import json

import numpy as np
import pytest
import torch
from helpers import flags, load
from PIL import Image
from scipy import ndimage

import eval as evaluate
import train
from rtdetr import RTDETR
from ssrt import labeller, predict
from ssrt.data import account, catalog, index, tiles
from ssrt.data.cache import Pixels
from ssrt.scoring import inference


class Blobs(RTDETR):
    """A perfect detector of bright rectangles, or of as much of them as it is shown."""

    def detect(self, images):
        B, _, H, W = images.shape
        boxes, scores = torch.zeros(B, 99, 4), torch.zeros(B, 99)
        for i, image in enumerate(images):
            for n, (y, x) in enumerate(ndimage.find_objects(ndimage.label(image[0] > 0.5)[0])):
                boxes[i, n] = torch.tensor([x.start / W, y.start / H, x.stop / W, y.stop / H])
                scores[i, n] = 0.6 + 0.3 * torch.rand(())
        scores, order = scores.sort(descending=True)
        return boxes.take_along_dim(order[..., None], 1), scores, torch.zeros(B, 99, dtype=torch.int64)


def frame(seed, width=300, height=200):
    """Rectangles that do not touch, from specks to some that are longer than two tiles."""
    rng, pixels, boxes = np.random.default_rng(seed), np.zeros((height, width), np.uint8), []
    for longest in [150] * 3 + [25] * 60:
        w, h = rng.integers(4, [min(longest, width), min(longest, height)])
        x, y = rng.integers(0, [width - w + 1, height - h + 1])
        if not pixels[max(0, y - 1) : y + h + 1, max(0, x - 1) : x + w + 1].any():
            pixels[y : y + h, x : x + w] = 255
            boxes.append([int(v) for v in (x, y, x + w, y + h)])
    return Image.fromarray(pixels).convert("RGB"), sorted(boxes)


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    root, images, annotations = tmp_path_factory.mktemp("frames"), [], []
    for id in range(2):
        image, boxes = frame(id)
        image.save(root / f"{id}.png")
        images.append({"id": id, "file_name": f"{id}.png"})
        annotations += [{"image_id": id, "category_id": 1, "bbox": [x, y, r - x, b - y]} for x, y, r, b in boxes]
    coco = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "blob"}]}
    (root / "labels.json").write_text(json.dumps(coco))
    return root


@pytest.mark.parametrize("size", [(300, 200), (65, 64), (200, 40), (30, 20)])
def test_each_object_comes_out_once_and_whole(size):
    model = Blobs("nano", ["blob"], (64, 64), tile=64)
    for seed in range(10):
        image, boxes = frame(seed, *size)
        ((_, _, rows),) = predict.detect_each(model, [(None, image, inference.inputs(model, image))], 0.5)
        assert sorted(rows[:, :4].round().tolist()) == boxes


def test_a_tile_keeps_its_pixels_and_its_boxes_and_ignores_slivers(frames):
    data = index.load(catalog.find(str(frames)), "train")
    cut = tiles.cut(data, 64)
    pixels = Pixels(cut.paths, (64, 64), cut.windows)
    assert len(cut) == 2 * 6 * 4 and cut.ignore.any() and not cut.crowd.any()
    for i in range(len(cut)):
        painted = np.zeros((64, 64), np.uint8)
        for x1, y1, x2, y2 in cut.boxes[cut.rows(i)].astype(int):
            painted[y1:y2, x1:x2] = 255
        assert (painted == pixels[i][..., 0]).all()
    boxes = np.array([[60, 0, 80, 10], [50, 0, 70, 10], [40, -999, 999, 999]])
    assert tiles.seen_through(np.array([0, 0, 64, 64]), boxes)[1].tolist() == [True, False, False]


def test_a_labeller_labels_frames_for_a_student_of_tiles(frames):
    data = index.load(catalog.find(str(frames)), "train")
    model, cut = Blobs("nano", ["blob"], (96, 96), tile=96), tiles.cut(data, 64)
    model.detect = lambda images: [x.clamp(max=0.6) if i == 1 else x for i, x in enumerate(Blobs.detect(model, images))]
    (labels, _), _ = labeller.label(model, data, data, {"blob": ["blob"]}, tile=64)
    for i in range(len(cut)):
        truth = cut.boxes[cut.rows(i)][~cut.ignore[cut.rows(i)]]
        sides = (64 * labels.boxes[i][labels.mask[i]][:, 2:]).round()
        assert sorted(sides.tolist()) == sorted((truth[:, 2:] - truth[:, :2]).tolist())


def test_small_boxes_are_announced_with_their_cure(frames):
    data = index.load(catalog.find(str(frames)), "train")
    assert "--tile 64" in account.too_small(data, (64, 64)) and not account.too_small(tiles.cut(data, 64), (64, 64))


def test_a_checkpoint_remembers_its_tile(frames, tmp_path, monkeypatch):
    command = flags(frames, frames, tmp_path / "run", "--tile", 60, "--steps", 3)
    del command[command.index("--size") : command.index("--size") + 2]
    file = train.main(command) / "last.pt"
    assert [load(file)["detector"][key] for key in ("tile", "size")] == [60, [64, 64]]

    monkeypatch.setattr(RTDETR, "detect", Blobs.detect)
    for tile, low, high in ([], 95, 100.1), (["--tile", "0"], 0, 80):
        evaluate.main([str(file), "--data", str(frames), "--json", str(tmp_path / "s.json"), *tile])
        assert low < json.loads((tmp_path / "s.json").read_text())["map50"] < high
    predict.main([str(file), str(frames / "0.png"), "--out", str(tmp_path / "out"), "--threshold", "0.5"])
    assert len(json.loads((tmp_path / "out/annotations.json").read_text())["annotations"]) == len(frame(0)[1])
