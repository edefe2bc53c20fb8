"""The benchmarks' own layouts, a few images each."""

import json

import numpy as np
from PIL import Image

from examples.street_world import write_world


def save_image(file, size=(96, 64)):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (*size[::-1], 3), np.uint8)).save(file)


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, "utf-8")


def voc_object(name, box, more=""):
    sides = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
    return f"<object>{more}<name>{name}</name><bndbox>{sides}</bndbox></object>"


def write_bdd(root, layout):
    person = "pedestrian" if layout == "2020" else "person"
    box = {"x1": 10, "y1": 20, "x2": 39, "y2": 49}
    labels = [{"category": name, "box2d": box} for name in (person, "car", "train", "traffic sign")]
    labels += [{"category": "trailer", "box2d": box} if layout == "2020" else {"category": "lane", "poly2d": []}]
    for split in ("train", "val"):
        frames = []
        for i, time in enumerate(["daytime", "night", "daytime"]):
            frames.append({"name": f"{split}{i}.jpg", "attributes": {"timeofday": time}, "labels": labels})
            save_image(root / f"images/100k/{split}/{split}{i}.jpg")
            if layout == "each":
                frame = {
                    "name": f"{split}{i}",
                    "attributes": {"timeofday": time},
                    "frames": [{"objects": labels * (i < 2)}],
                }
                write(root / f"bdd100k_labels/100k/{split}/{split}{i}.json", json.dumps(frame))
        del frames[2]["labels"]
        if layout != "each":
            name = f"det_20/det_{split}.json" if layout == "2020" else f"bdd100k_labels_images_{split}.json"
            write(root / "labels" / name, json.dumps(frames))


def write_benchmarks(root):
    """Some inside the wrapper folder that unzipping adds."""
    write_world(root, seed=0, train=6, val=4)
    (root / "cityscapes/gtFine_trainvaltest").mkdir()
    (root / "cityscapes/gtFine").rename(root / "cityscapes/gtFine_trainvaltest/gtFine")
    for image in list(root.glob("foggy/*/*/*/*.png")):
        image.with_name(image.name.replace("0.02", "0.005")).write_bytes(image.read_bytes())
    for i in range(3):
        save_image(root / f"kitti/data_object_image_2/training/image_2/00000{i}.png")
        save_image(root / f"kitti/data_object_image_2/testing/image_2/00000{i}.png")
        rows = [f"{name} 0.0 0 -1.5 10.5 20 40 50 1 1 1 0 0 0 0" for name in ("Car", "Van", "DontCare")]
        write(root / f"kitti/data_object_label_2/training/label_2/00000{i}.txt", "\n".join(rows))
        save_image(root / f"sim10k/VOC2012/JPEGImages/33{i}.jpg")
        objects = voc_object("car", (0, 21, 200, 50)) + voc_object("motorbike", (5, 5, 9, 9))
        write(root / f"sim10k/VOC2012/Annotations/33{i}.xml", f"<annotation>{objects * (i > 0)}</annotation>")
    write_bdd(root / "bdd100k/bdd100k", "2018")
    return root
