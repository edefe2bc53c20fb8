"""Whole data sets as tools lay them out: held-out images never train, and every file is accounted for."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from native import save_image, voc_object, write
from PIL import Image

from ssrt.data import account, catalog, images, index
from ssrt.scoring import draw

ROW, BOX = "0 0.5 0.5 0.5 0.5", [24, 16, 72, 48]  # the same box, on a 96x64 image
XML = f"<annotation>{voc_object('car', (25, 17, 72, 48))}</annotation>"


def coco(*names, info=None, **fields):
    pictures = [{"id": i, "file_name": name} for i, name in enumerate(names)]
    boxes = [{"image_id": i, "category_id": 1, "bbox": [24, 16, 48, 32]} | fields for i in range(len(names))]
    return json.dumps(
        {"info": info, "images": pictures, "annotations": boxes, "categories": [{"id": 1, "name": "car"}]}
    )


def lay_out(root, pictures, files):
    """A picture that ends in + has a YOLO file beside it, and one that ends in * has a VOC file."""
    for name in pictures.split():
        save_image(file := root / name.rstrip("+*"))
        if name[-1] in "+*":
            write(file.with_suffix(".txt" if name[-1] == "+" else ".xml"), ROW if name[-1] == "+" else XML)
    for name, text in files.items():
        write(root / name, text)
    return root


def read(path, split="train", labels=True):
    return index.load(catalog.find(str(path)), split, labels)


def stems(data):
    return "".join(sorted(Path(path).stem for path in data.paths))


NAMES, MAIN = {"obj.names": "car"}, "ImageSets/Main/"
PREDICTED = coco("a.jpg", info={"description": "model-labelled"}, bbox=[1, 1, 9, 9])
# In each, a and b train, and c is scored.
HELD_OUT = {
    "darknet": (
        "x/a.jpg+ x/b.jpg+ x/c.jpg+",
        NAMES
        | {"obj.data": "train = d/one.txt\nvalid = d/test.txt\nnames = d/obj.names\neval = coco"}
        | {"one.txt": "d/x/a.jpg\nd/x/b.jpg", "test.txt": "d/x/c.jpg"},
    ),
    "darknet lists alone": (
        "x/a.jpg+ x/b.jpg+ x/c.jpg+",
        NAMES | {"train.txt": "x/a.jpg\nx/b.jpg", "val.txt": "x/c.jpg"},
    ),
    "darknet val list alone": ("x/a.jpg+ x/b.jpg+ x/c.jpg+", NAMES | {"Validation.txt": "C:\\me\\x\\c.jpg"}),
    "cvat folders": ("obj_Train_data/a.jpg+ obj_Train_data/b.jpg+ obj_Validation_data/c.jpg+", NAMES),
    "yaml keys in capitals": ("t/a.jpg+ t/b.jpg+ v/c.jpg+", {"data.yaml": "Train: t\nValidation: v\nnames: [car]"}),
    "yaml val within train": ("x/a.jpg+ x/b.jpg+ x/v/c.jpg+", {"data.yaml": "train: x\nval: x/v\nnames: [car]"}),
    "yaml val mistyped": ("t/a.jpg+ t/b.jpg+ val/c.jpg+", {"data.yaml": "train: t\nval: valid\nnames: [car]"}),
    "yaml over folder names": (
        "test/a.jpg+ test/b.jpg+ train/c.jpg+",
        {"data.yaml": "train: test\nval: train\nnames: [car]"},
    ),
    "split ends the name": ("Site-TRAIN/a.jpg* Site-TRAIN/test_track/b.jpg* SiteVal/c.jpg* Site-test-dev/d.jpg*", {}),
    "beside train": ("train/a.jpg* train/b.jpg* val/c.jpg* holdout/d.jpg* spare/e.jpg*", {}),
    "wrapped": ("my_test/trainval/train/a.jpg* my_test/trainval/train/b.jpg* my_test/trainval/val/c.jpg*", {}),
    "voc trainval": ("a.jpg* b.jpg* c.jpg*", {MAIN + "trainval.txt": "a\nb\nc", MAIN + "val.txt": "c"}),
    "voc cvat": (
        "a.jpg* b.jpg* c.jpg*",
        {MAIN + "Train.txt": "a\nb", MAIN + "Validation.txt": "c", MAIN + "car_val.txt": "a -1"},
    ),
    "voc no train list": ("a.jpg* b.jpg* c.jpg* d.jpg*", {MAIN + "test.txt": "d", MAIN + "val.txt": "c"}),
    "one coco file": ("train/a.jpg train/b.jpg val/c.jpg", {"all.json": coco("train/a.jpg", "b.jpg", "val/c.jpg")}),
    "coco over folder names": (
        "train/a.jpg val/b.jpg train/c.jpg",
        {"train.json": coco("a.jpg", "b.jpg"), "val.json": coco("c.jpg")},
    ),
}


@pytest.mark.parametrize("name", HELD_OUT)
def test_held_out_images_never_train(tmp_path, name):
    root = lay_out(tmp_path, *HELD_OUT[name])
    train, val = read(root), read(root, "val")
    assert (stems(train), stems(val), stems(read(root, labels=False))) == ("ab", "c", "ab")
    assert [*train.boxes.tolist(), *val.boxes.tolist()] == [BOX] * 3
    noted = {file for files in train.notes.values() for file in files}
    assert noted | {*train.paths} == {str(file) for file in root.rglob("*.jpg")}


YAML = {"data.yaml": "train: images\nnames: [car]"}
# In each, a and b hold a car.
ORDINARY = {
    "a class list in each folder": (
        "m/a.jpg+ t/b.jpg",
        {"m/classes.txt": "car\nbus", "t/classes.txt": "bus\ncar", "t/b.txt": "1" + ROW[1:]},
    ),
    "key points": (
        "images/a.jpg+ images/b.jpg",
        {"data.yaml": "train: images\nkpt_shape: [2, 2]\nnames: [car]", "labels/b.txt": ROW + " .1 .1 .9 .9"},
    ),
    "images twice in the path": ("images/a.jpg+ images/x/images/b.jpg", YAML | {"labels/x/images/b.txt": ROW}),
    "label names differ": ("images/a.JPG images/b.jpg", YAML | {"labels/A.TXT": ROW, "labels/b.jpg.txt": ROW}),
    "other formats": ("images/a.mpo+ images/b.tga+", YAML),
    "names only": ("images/a.jpg+ images/b.jpg+", {"data.yaml": "names: [car]"}),
    "a list of images": ("a.jpg+ b.jpg+", {"data.yaml": "train: [a.jpg, b.jpg]\nnames: [car]"}),
    "voc with a class list": ("a.jpg* b.jpg*", {"classes.txt": "car"}),
    "drawn backwards": ("a.jpg b.jpg", {"x.json": coco("a.jpg", "b.jpg", bbox=[72, 48, -48, -32])}),
    "rotated": ("a.jpg b.jpg", {"x.json": coco("a.jpg", "b.jpg", bbox=[32, 8, 32, 48], attributes={"rotation": 90})}),
    "predictions inside": ("a.jpg+ b.jpg+ p/drawn/a.jpg.jpg", NAMES | {"p/annotations.json": PREDICTED}),
    "predictions on top": ("a.jpg* b.jpg* drawn/a.jpg.jpg", {"annotations.json": PREDICTED}),
    "cut inside": ("a.jpg+ b.jpg+ cut/src-fake/a.png cut/preview.jpg", NAMES | {"cut/src-fake.pt": "."}),
    "a foreign log": ("a.jpg+ b.jpg+", NAMES | {"metrics.jsonl": "{}"}),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_exports_are_read(tmp_path, name):
    data = read(lay_out(tmp_path, *ORDINARY[name]))
    assert stems(data) == "ab" and data.boxes.round(3).tolist() == [BOX] * 2
    assert [data.classes[label] for label in data.labels] == ["car"] * 2


REFUSED = {
    "labels/c.txt belongs to no image, and .*b.jpg has no label": (
        "images/a.jpg+ images/b.jpg",
        YAML | {"labels/c.txt": ROW},
    ),
    "marks/a.txt belongs to no image": ("images/a.jpg", YAML | {"marks/a.txt": ROW}),
    "number the classes differently": ("images/a.jpg+", YAML | {"images/classes.txt": "bus\ncar"}),
    "both VOC and YOLO": ("images/a.jpg+ images/b.jpg*", YAML),
    "both COCO and VOC": ("a.jpg*", {"x.json": coco("a.jpg")}),
    "its image train/1.jpg is not": (
        "train/0.jpg val/1.jpg",
        {"train.json": coco("0.jpg", "1.jpg"), "val.json": coco("1.jpg")},
    ),
    "its image train/2 is not": ("train/0.jpg* val/2.jpg*", {"train/2.xml": XML.replace("car", "bus")}),
    "labelled twice": ("south/a.jpg", {"x.json": coco("north/a.jpg", "south/a.jpg")}),
    "x.json: boxes must be in pixels": ("a.jpg", {"x.json": coco("a.jpg", bbox=[0.2, 0.2, 0.4, 0.4])}),
    "'annotations' is missing": ("a.jpg", {"x.json": coco("a.jpg").replace('"annotations"', '"annotation"')}),
    "is 96x64, but was labelled at 192x128": (
        "a.jpg",
        {"a.xml": XML.replace("<o", "<size><width>192</width><height>128</height></size><o")},
    ),
    "no train split, only test, val": ("val/a.jpg test/b.jpg", {}),
    "no train images, only test": ("a.jpg*", {MAIN + "test.txt": "a"}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_be_read_wrongly_is_refused(tmp_path, message):
    with pytest.raises(ValueError, match=message):
        read(lay_out(tmp_path, *REFUSED[message]))


def test_a_list_that_cannot_be_read_is_not_passed_over(tmp_path):
    (lay_out(tmp_path, "a.jpg+ c.jpg+", NAMES) / "val.txt").write_text("c.jpg", "utf-16")
    with pytest.raises(ValueError, match=r"val\.txt is not UTF-8"):
        read(tmp_path)


def test_naming_a_file_chooses_its_format(tmp_path):
    lay_out(
        tmp_path, "images/a.jpg+ images/b.jpg images/c.jpg", YAML | {"Annotations/b.xml": XML, "x.json": coco("c.jpg")}
    )
    for file, labelled in {"data.yaml": "a", "Annotations/b.xml": "b", "x.json": "c"}.items():
        data = read(tmp_path / file)
        assert [Path(data.paths[i]).stem for i in data.image] == [labelled]


def test_a_target_has_its_unlabelled_frames_but_not_its_masks(tmp_path):
    root = lay_out(tmp_path, "x/a.jpg x/b.jpg y/c.jpg masks/a.png", {"x.json": coco("a.jpg"), "x/d.heic": "."})
    assert (stems(read(root)), stems(read(root, labels=False))) == ("a", "abc")
    shown = account.describe("source", read(root))
    assert "3 left out: images that no label file" in shown and "d.heic" in shown


def test_the_index_notices_a_label_folder_appearing_outside_the_set(tmp_path):
    lay_out(tmp_path, "data/images/a.jpg", {"configs/data.yaml": "train: ../data/images\nnames: [car]"})
    assert not len(read(tmp_path / "configs/data.yaml").boxes)
    write(tmp_path / "data/labels/a.txt", ROW)
    assert read(tmp_path / "configs/data.yaml").boxes.tolist() == [BOX]


@pytest.mark.parametrize("name", ["worst.jpg", "sheet.png"])
def test_our_pictures_do_not_join_a_target(tmp_path, name):
    lay_out(tmp_path, "a.jpg", {})
    draw.save(Image.new("RGB", (8, 8)), tmp_path / name)
    assert stems(read(tmp_path)) == "a"


def test_raw_thermal_frames_are_scaled_by_the_range_that_they_use(tmp_path):
    counts = np.full((8, 8), 7200, np.uint16)
    counts[:2], counts[4:6, 4:6], counts[7, 0], counts[7, 7] = 7300, 7600, 0, 16383  # and two stuck pixels
    Image.fromarray(counts).save(tmp_path / "a.tiff")
    grey = np.asarray(images.read_image(tmp_path / "a.tiff"))[..., 0]
    assert (grey[3, 3], grey[0, 0], grey[4, 4]) == (0, 64, 255)


# For each of the reference layouts: its splits' images and cars, or what its refusal says.
RESULTS = {
    **dict.fromkeys(["pose_rows", "coco_rotated_box", "yaml_is_a_link", "yolo_images_missing"], ((1, 1),)),
    **dict.fromkeys(["images_twice_in_path", "yaml_with_names_only", "yaml_lists_images"], ((2, 2),)),
    **dict.fromkeys(["voc_frames_in_subfolders", "predictions_inside_the_set", "few_frames_labelled"], ((2, 2),)),
    **dict.fromkeys(["class_lists_differ", "unlisted_image_formats", "label_names_differ_slightly"], ((3, 3),)),
    **dict.fromkeys(["cvat_yolo_subsets", "cvat_ultralytics_subsets", "voc_trainval_and_val"], ((2, 2), (1, 1))),
    **dict.fromkeys(["cvat_own_xml", "folders_beside_train", "scenes_named_like_splits"], ((1, 0),)),
    **dict.fromkeys(["split_ends_folder_name", "raw_thermal"], ((2, 0),)),
    **dict.fromkeys(["only_held_out_folders", "results_with_whole_number_ids"], "no train split"),
    "val_path_mistyped": ((1, 1), (1, 1)),
    "yolo_beside_old_xml": "VOC and YOLO",
    "coco_boxes_in_fractions": "annotations.json.*pixels",
    "missing_image_has_a_namesake": "train/1.jpg",
    "voc_images_halved": "50x40.*100x80",
    "coco_with_other_keys": "train.json: 'annotations' is missing",
}


@pytest.mark.parametrize("name", RESULTS)
def test_reference_layouts(shared, tmp_path, name):
    runpy.run_path(shared / "cases/layouts.py")[name](tmp_path)
    path = tmp_path / "snapshot/data.yaml" if name == "yaml_is_a_link" else tmp_path
    if isinstance(RESULTS[name], str):
        with pytest.raises(ValueError, match=RESULTS[name]):
            read(path)
    else:
        found = [read(path, split) for split in ("train", "val")[: len(RESULTS[name])]]
        assert tuple((len(data), data.counts[:1].sum()) for data in found) == RESULTS[name]
