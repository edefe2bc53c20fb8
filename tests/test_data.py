"""Every format, as users have it, must give the same boxes."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import write_coco
from native import save_image, voc_object, write, write_bdd, write_benchmarks
from PIL import Image, ImageOps

import eval as evaluate
import train
from ssrt.data import __main__ as inspect
from ssrt.data import cache, catalog, images, index
from ssrt.data.loader import Domain, Loader
from ssrt.data.records import parse_classes

BOX = [("car", [24, 16, 72, 48])]  # on a 96x64 image


def read(path, split="train", **options):
    return index.load(catalog.find(str(path), **options), split)


def boxes(data, ignored=False):
    rows = zip(data.labels, data.boxes.round(1).tolist(), data.ignore, strict=True)
    return [(data.classes[label], box) for label, box, ignore in rows if ignore == ignored]


def coco(file_name="a.jpg", category=1, image_id=1, **annotation):
    return {
        "images": [{"id": image_id, "file_name": file_name, "width": 96, "height": 64}],
        "annotations": [
            {"id": 0, "image_id": image_id, "category_id": category, "bbox": [24, 16, 48, 32], **annotation}
        ],
        "categories": [{"id": category, "name": "car"}],
    }


def make(root, image, files):
    save_image(root / image)
    for name, content in files.items():
        write(root / name, content if isinstance(content, str) else json.dumps(content))
    return root


def xml(*objects):
    return f"<annotation><filename>stale</filename><size><width>0</width></size>{''.join(objects)}</annotation>"


CAR, ROW = voc_object("car", (25, 17, 72, 48)), "0 0.5 0.5 0.5 0.5\n"
PARENT = [{"id": 0, "name": "project", "supercategory": "none"}, {"id": 1, "name": "car", "supercategory": "project"}]
YOLO = {"data.yaml": "train: images\nnames: [car]"}
VARIANTS = {
    "coco": ("train2017/a.jpg", {"annotations/instances_train2017.json": coco()}),
    "coco ids": ("a.jpg", {"labels.json": coco(category=0, image_id="a.jpg", iscrowd=None, area=None)}),
    "coco roboflow": ("train/a.jpg", {"train/_annotations.coco.json": coco() | {"categories": PARENT}}),
    "coco windows": ("w/x/img/aachen/a.JPG", {"w/x/train.json": "\ufeff" + json.dumps(coco("C:\\me\\aachen\\a.JPG"))}),
    "coco accents": ("images/cafe\u0301 1.png", {"train.json": coco("caf\u00e9 1.png"), "__MACOSX/._train.json": "\0"}),
    "voc": ("JPEGImages/a.jpg", {"Annotations/a.xml": xml(CAR), "ImageSets/Main/train.txt": "a  1\n"}),
    "voc beside": (
        "my a.b.PNG",
        {"my a.b.xml": xml(voc_object(" car ", ("25.0", 17, 72, 48), "<truncated>0.5</truncated>"))},
    ),
    "voc parts": (
        "a.jpg",
        {
            "a.xml": xml(
                voc_object("car", (25, 17, 72, 48), voc_object("wheel", (1, 1, 5, 5)).replace("object", "part"))
            )
        },
    ),
    "yolo": (
        "images/train/a.jpg",
        {"labels/train/a.txt": ROW, "data.yaml": "path: /home/x/y\ntrain: images/train\nnames:\n  0: car"},
    ),
    "yolo roboflow": (
        "train/images/a.jpg",
        {"train/labels/a.txt": ROW, "data.yaml": "train: ../train/images\nnc: 1\nnames: ['car']"},
    ),
    "yolo elsewhere": (
        "train/images/a.jpg",
        {"train/labels/a.txt": ROW, "my.yml": "train: D:\\x\\p\\train\\images\nnames: [car]"},
    ),
    "yolo list": (
        "images/a.jpg",
        {"labels/a.txt": ROW, "t.txt": "./images/a.jpg", "data.yaml": "train: [t.txt]\nnames: [car]"},
    ),
    "yolo untidy": ("images/a.jpg", YOLO | {"labels/a.txt": f"\ufeff{ROW}\r\n\n0.0\t.5 .5 .5 .5"}),
    "yolo polygon": ("images/a.jpg", YOLO | {"labels/a.txt": "0 .25 .25 .75 .3 .5 .75"}),
    "yolo labelimg": ("a.jpg", {"a.txt": ROW, "classes.txt": "car\n"}),
}
BROKEN = {
    "a.json: Expecting": ("a.jpg", {"a.json": json.dumps(coco())[:-1]}),
    "a.json: unknown class id 1": ("a.jpg", {"a.json": coco() | {"categories": []}}),
    "a.json: a car box on a.jpg is not finite": ("a.jpg", {"a.json": coco(bbox=[0, 0, float("nan"), 1])}),
    "a.json: its image b.jpg": ("a.jpg", {"a.json": coco("b.jpg")}),
    "is 96x64, but was labelled at 960x64": ("a.jpg", {"a.json": json.dumps(coco()).replace("96", "960")}),
    "a.json: Expecting value": ("a.jpg", {"a.json": ""}),
    "a category has no name": ("a.jpg", {"a.json": coco() | {"categories": [{"id": 1, "name": None}]}}),
    "data.yaml: it is not a mapping": ("images/a.jpg", {"data.yaml": ""}),
    "valid/images is neither": ("images/a.jpg", {"data.yaml": "train: valid/images\nnames: [car]"}),
    "both label train": ("a.jpg", {"a.json": coco(), "b.json": coco()}),
    "a.xml: no element found": ("a.jpg", {"a.xml": xml(CAR)[:-13]}),
    "a.xml: .* over the limit of 1,000": ("a.jpg", {"a.xml": xml(CAR * 1001)}),
    "a.txt: line 2: unknown class id 1": ("images/a.jpg", YOLO | {"labels/a.txt": ROW + "1 .5 .5 .5 .5"}),
    "a.txt: line 1: .* not pixels": ("images/a.jpg", YOLO | {"labels/a.txt": "0 48 32 48 32"}),
    "a.txt: line 1: .* confidence": ("images/a.jpg", YOLO | {"labels/a.txt": "0 .5 .5 .5 .5 .9"}),
    "data.yaml: nc is 2": ("images/a.jpg", {"data.yaml": "train: images\nnc: 2\nnames: [car]"}),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_read_as_the_clean_file(tmp_path, name):
    data = read(make(tmp_path, *VARIANTS[name]))
    assert (len(data), data.classes, boxes(data)) == (1, ["car"], BOX)


@pytest.mark.parametrize("message", BROKEN)
def test_broken_files_are_named_with_the_cause(tmp_path, message):
    with pytest.raises(ValueError, match=message):
        read(make(tmp_path, *BROKEN[message]))


def test_yaml_names_stay_text(tmp_path):
    make(tmp_path, "images/a.jpg", {"labels/a.txt": ROW, "data.yaml": "train: images\nnames: [no, 007, 1.10]"})
    assert read(tmp_path / "data.yaml").classes == ["no", "007", "1.10"]


def test_every_pixel_format_gives_the_same_image(tmp_path):
    grey = np.random.default_rng(0).integers(0, 256, (8, 12), np.uint8)
    forms = [Image.fromarray(grey).convert(mode) for mode in ("L", "P", "LA", "RGBA")]
    for i, image in enumerate([*forms, Image.fromarray(grey.astype(np.uint16) * 257)]):
        image.save(tmp_path / f"{i}.png")
        assert (np.asarray(images.read_image(tmp_path / f"{i}.png")) == grey[..., None]).all()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_exif_orientation(tmp_path, orientation, suffix):
    """Labels may be in the upright frame, or, where their sizes show it, in the stored one."""
    stored, exif = Image.new("RGB", (96, 64)), Image.Exif()
    stored.paste("white", (8, 16, 40, 32))
    exif[274] = orientation
    stored.save(file := tmp_path / f"a.{suffix}", exif=exif)
    stored.info["exif"] = exif.tobytes()
    x1, y1, x2, y2 = ImageOps.exif_transpose(stored).getbbox()
    assert images.read_image(file).convert("L").point(lambda v: v > 128).getbbox() == (x1, y1, x2, y2)
    box = [8, 16, 32, 16] if orientation >= 5 else [x1, y1, x2 - x1, y2 - y1]
    write(tmp_path / "a.json", json.dumps(coco(file.name, bbox=box)))
    assert boxes(read(tmp_path)) == [("car", [x1, y1, x2, y2])]
    (tmp_path / "a.json").unlink()
    car = voc_object("car", (box[0] + 1, box[1] + 1, box[0] + box[2], box[1] + box[3]))
    write(tmp_path / "a.xml", f"<annotation><size><width>96</width><height>64</height></size>{car}</annotation>")
    assert boxes(read(tmp_path)) == [("car", [x1, y1, x2, y2])]


def test_cityscapes_boxes_come_from_visible_pixels(tmp_path):
    ids = np.full((64, 96), 7, np.uint16)
    ids[16:48, 24:72], ids[20:30, 30:40], ids[:4, :8], ids[60:, 90:] = 26001, 24000, 26, 29000  # a group, a caravan
    save_image(tmp_path / "leftImg8bit/train/ulm/ulm_1_2_leftImg8bit.png")
    (tmp_path / "gtFine/train/ulm").mkdir(parents=True)
    Image.fromarray(ids).save(tmp_path / "gtFine/train/ulm/ulm_1_2_gtFine_instanceIds.png")
    data = read("cityscapes", data_root=tmp_path)
    assert boxes(data) == [("person", [30, 20, 40, 30]), *BOX] and boxes(data, ignored=True) == [("car", [0, 0, 8, 4])]


@pytest.mark.parametrize("layout", ["each", "2018", "2020"])
def test_bdd_layouts(tmp_path, layout):
    write_bdd(tmp_path, layout)
    data = read("bdd100k", data_root=tmp_path).select(parse_classes(catalog.usual_classes("cityscapes", "bdd100k"), []))
    assert len(data) == 2 and len(data.classes) == 7
    assert boxes(data) == [("person", [10, 20, 40, 50]), ("car", [10, 20, 40, 50])]
    assert len(boxes(data, ignored=True)) == (layout == "2020")


@pytest.fixture(scope="module")
def benchmarks(tmp_path_factory):
    return write_benchmarks(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize(
    ("src", "tgt", "classes"),
    [("cityscapes", "foggy", 8), ("kitti", "cityscapes", 1), ("sim10k", "cityscapes", 1), ("cityscapes", "bdd100k", 7)],
)
def test_benchmarks_train_and_evaluate(benchmarks, tmp_path, src, tgt, classes):
    root = ["--data-root", str(benchmarks)]
    train.main([*f"--src {src} --tgt {tgt} --model nano --size 64 --steps 2 --out {tmp_path}".split(), *root])
    evaluate.main([str(tmp_path / "last.pt"), "--data", tgt, "--json", str(tmp_path / "scores.json"), *root])
    assert len(torch.load(tmp_path / "last.pt")["detector"]["classes"]) == classes
    assert "car" in json.loads((tmp_path / "scores.json").read_text())["ap50"]


def test_fog_levels(benchmarks):
    assert [len(read("foggy", data_root=benchmarks, fog=fog)) for fog in ("0.02", "0.005", "all")] == [6, 6, 12]
    assert boxes(read("foggy", data_root=benchmarks)) == boxes(read("cityscapes", data_root=benchmarks))


def test_a_missing_benchmark_says_what_to_download(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"leftImg8bit_trainvaltest_foggy\.zip.*foggy/"):
        catalog.find("foggy", tmp_path)


def test_inspection(benchmarks, tmp_path, capsys):
    inspect.main(f"sim10k --data-root {benchmarks} --json {tmp_path}/a.json --sheet {tmp_path}/a.jpg".split())
    assert json.loads((tmp_path / "a.json").read_text()) == {"images": 3, "boxes": {"car": 2}}
    shown = capsys.readouterr().out
    assert (
        "2 boxes clipped" in shown
        and "2 boxes dropped: class 'motorbike'" in shown
        and Image.open(tmp_path / "a.jpg").width > 512
    )


def test_classes_are_selected_renamed_and_merged_by_name(tmp_path):
    objects = [
        voc_object(name, (i + 1, 1, 50, 50)) for i, name in enumerate(["Van", "CAR", "car", "Pedestrian", "tree"])
    ]
    data = read(make(tmp_path, "a.jpg", {"a.xml": xml(*objects)}))
    data = data.select(parse_classes("person=pedestrian,Car=car+van", data.classes))
    assert [name for name, _ in boxes(data)] == ["Car", "Car", "Car", "person"]


def test_splits_without_labels(tmp_path):
    write_coco(tmp_path)
    (tmp_path / "annotations/instances_train.json").unlink()
    assert [(len(d), len(d.boxes)) for d in (read(tmp_path), read(tmp_path, "val"), read(tmp_path / "val"))] == [
        (6, 0),
        (4, 8),
        (4, 0),
    ]


def test_caches_are_reused_until_a_file_changes(tmp_path, monkeypatch):
    root = make(tmp_path, "images/a.png", YOLO | {"labels/a.txt": ROW})
    before = cache.Pixels(read(root).paths, (32, 32))[0]
    with monkeypatch.context() as patch:
        patch.setattr(index, "build", None)
        patch.setattr(cache, "read_image", None)
        assert (cache.Pixels(read(root).paths, (32, 32))[0] == before).all() and boxes(read(root)) == BOX
    write(root / "labels/a.txt", ROW.replace("0.5\n", "0.4\n"))
    assert boxes(read(root)) != BOX
    Image.new("RGB", (96, 64)).save(root / "images/a.png")
    assert not cache.Pixels(read(root).paths, (32, 32))[0].any()
    save_image(root / "images/b.png")
    assert len(read(root)) == 2


def test_the_pixel_cache_is_shared_and_survives_interruption(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("SSRT_CACHE", str(tmp_path))
    paths = read(pair[0]).paths
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: cache.Pixels(paths, (64, 96)), range(2)))
    (file,) = tmp_path.glob("*.rgb")
    file.rename(f"{file}.partial").write_bytes(b"what a kill leaves")
    assert (cache.Pixels(paths, (64, 96))[5] == np.asarray(Image.open(paths[5]))).all()
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(OSError, match="SSRT_CACHE"):
        cache.Pixels(paths, (32, 32))


def test_bad_images_stop_a_run_before_it_starts(tmp_path, monkeypatch):
    root = write_coco(tmp_path / "data")
    (file := root / "train/3.png").write_bytes(file.read_bytes()[:100])
    with pytest.raises(SystemExit, match=r"3\.png: .*truncated"):
        train.main(f"--src {root} --method source --model nano --size 64 --out {tmp_path}/run".split())
    assert not (tmp_path / "run").exists()
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(ValueError, match="96x64 is over the limit"):
        read(write_coco(tmp_path / "unread"), "val")


def test_loader(pair, tmp_path):
    source, target = read(pair[0]), read(pair[1])
    for i in range(6):
        Image.new("RGB", (256, 256), (i, i, i)).save(tmp_path / f"{i}.bmp")
    domains = Domain(source, str(tmp_path)), Domain(target)
    loader = Loader(*domains, (64, 96), batch_size=2, burn_in=1)
    epochs = [
        [i for step in steps for i in loader.indices(domain, step)]
        for domain in (0, 1)
        for steps in ((0, 1, 2), (3, 4, 5))
    ]
    assert all(sorted(order) == list(range(6)) for order in epochs) and len(set(map(tuple, epochs))) == 4
    first, second, *_ = loader.batches(0, 6)
    assert first.target is None and second.target.shape == (2, 64, 96, 3)
    assert first.source[:, 0, 0, 3].tolist() == loader.indices(0, 0)  # each fake view is its own image's
    labels = first.truth.labels
    for image, box, label in zip(first.source, labels.boxes[:, 0], labels.labels[:, 0], strict=True):
        assert image[int(box[1] * 64), int(box[0] * 96), 2 * label] == 255
    (tmp_path / "4.bmp").unlink()
    with pytest.raises(ValueError, match="no fake views of 4"):
        Loader(*domains, (64, 96), batch_size=2)


SAMPLES = {
    "kitti": (3, {"car": 2, "cyclist": 1, "misc": 1, "pedestrian": 1, "truck": 1}),
    "bdd100k": (2, {"car": 2, "person": 3, "traffic light": 2, "traffic sign": 6}),
    "datumaro/coco_dataset": (1, {"b": 1}),
    "datumaro/kitti_dataset": (2, {"truck": 1, "van": 4}),
    "datumaro/voc_dataset/voc_dataset1": (1, {"cat": 1, "person": 1}),
    "datumaro/voc_dataset/voc_dataset3": (1, {"cat": 1}),
    "datumaro/yolo_dataset/annotations": (1, {"label_2": 1, "label_4": 1}),
    "datumaro/yolo_dataset/labels": (1, {"label_2": 1, "label_4": 1}),
    "datumaro/yolo_dataset/strict": (1, {"label_2": 1, "label_4": 1}),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_files_written_by_other_tools(shared, name):
    data = read(shared / "data/formats" / name)
    assert (len(data), {c: n for c, n in zip(data.classes, data.counts, strict=True) if n}) == SAMPLES[name]


def test_the_cache_does_not_grow_with_a_growing_folder(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("SSRT_CACHE", str(tmp_path))
    paths = read(pair[0]).paths
    in_use = cache.Pixels(paths[:3], (32, 32))
    cache.Pixels(read(pair[0], "val").paths, (32, 32))
    for count in (4, 5, 6):
        cache.Pixels(paths[:count], (32, 32))
    assert sorted(file.stat().st_size // (3 * 32 * 32) for file in tmp_path.glob("*.rgb")) == [4, 6]
    assert (in_use[2] == cache.Pixels(paths, (32, 32))[2]).all()
    for file in tmp_path.iterdir():
        os.utime(file, (0, 0))  # long unused
    cache.Pixels(paths[:1], (64, 64))
    assert len([*tmp_path.glob("*.rgb"), *tmp_path.glob("*.npz")]) == 1


def test_one_very_full_image_costs_only_its_own_batches(tmp_path):
    write_coco(tmp_path, splits=[("train", 20)])
    labels = json.loads((file := tmp_path / "annotations/instances_train.json").read_text())
    more = [labels["annotations"][0] | {"bbox": [i % 40, i // 40, 9, 9]} for i in range(997)]
    file.write_text(json.dumps(labels | {"annotations": labels["annotations"] + more}))
    masks = [batch.truth.labels.mask for batch in Loader(Domain(read(tmp_path)), None, (32, 32), 2).batches(0, 10)]
    assert sorted(mask.shape[1] for mask in masks) == [32] * 9 + [999]
    assert sum(mask.sum() for mask in masks) == 40 + 997


@pytest.mark.parametrize(("flag", "crowd"), [("iscrowd", True), ("ignore", True), ("difficult", False)])
def test_ignore_regions_reach_the_step(tmp_path, flag, crowd):
    labels = (
        {"a.json": coco(**{flag: 1})}
        if crowd
        else {"a.xml": xml(CAR.replace("<name>", "<difficult>1</difficult><name>"))}
    )
    truth = Loader(Domain(read(make(tmp_path, "a.jpg", labels))), None, (32, 32), 1).read(0).truth
    assert not truth.labels.mask.any() and truth.doubts.scores.sum() == 1
    assert truth.doubts.boxes[0, 0].tolist() == [0.5] * 4 and truth.doubts.crowd[0, 0] == crowd
