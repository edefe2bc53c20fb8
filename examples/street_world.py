"""Draws a small street world, clear and in fog, and writes it as Cityscapes' archives would unzip."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

H, W, HORIZON = 96, 192, 34
FOCAL, CAMERA_HEIGHT = 150, 2.6  # pixels, metres
GLASS, TYRE, SKIN = (40, 60, 80), (15, 15, 15), (215, 170, 135)
WHEELS = [("ellipse", (0.1, 0.7, 0.3, 1), TYRE), ("ellipse", (0.7, 0.7, 0.9, 1), TYRE)]
# Cityscapes' class id -> how common, width and height in metres, and parts as (shape, box, colour or own paint).
THINGS: dict[int, tuple[float, float, float, list[Any]]] = {
    24: (
        0.3,
        0.9,
        2.0,
        [
            ("rectangle", (0.2, 0.6, 0.8, 1), GLASS),
            ("rectangle", (0, 0.22, 1, 0.62), None),
            ("ellipse", (0.25, 0, 0.75, 0.24), SKIN),
        ],
    ),
    26: (
        0.4,
        3.2,
        1.5,
        [
            ("rectangle", (0.2, 0, 0.8, 0.5), None),
            ("rectangle", (0.28, 0.1, 0.72, 0.4), GLASS),
            ("rectangle", (0, 0.42, 1, 0.85), None),
            *WHEELS,
        ],
    ),
    27: (
        0.15,
        4.0,
        2.4,
        [
            ("rectangle", (0, 0, 0.68, 0.85), None),
            ("rectangle", (0.72, 0.3, 1, 0.85), None),
            ("rectangle", (0.8, 0.36, 0.97, 0.55), GLASS),
            *WHEELS,
        ],
    ),
    28: (
        0.15,
        4.8,
        2.4,
        [
            ("rectangle", (0, 0, 1, 0.85), None),
            *[("rectangle", (x, 0.15, x + 0.15, 0.45), GLASS) for x in (0.06, 0.3, 0.54, 0.78)],
            *WHEELS,
        ],
    ),
}


def draw_scene(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Colours (H, W, 3), depth in metres (H, W), and Cityscapes' instance ids (H, W)."""
    ground = FOCAL * CAMERA_HEIGHT / (np.arange(H) - HORIZON).clip(min=2)
    layers = [
        Image.new("RGB", (W, H), (int(rng.integers(90, 150)), int(rng.integers(150, 190)), 230)),
        Image.fromarray(np.tile(ground[:, None], W).astype(np.float32)),
        Image.new("I", (W, H)),
    ]
    pens = [ImageDraw.Draw(layer) for layer in layers]

    def paint(shape: str, box: Any, *values: Any) -> None:
        for pen, value in zip(pens, values, strict=False):
            getattr(pen, shape)(box, fill=value)

    def any_colour(low: int, high: int) -> tuple[int, ...]:
        return tuple(rng.integers(low, high, 3).tolist())

    paint("rectangle", (0, HORIZON, W, H), any_colour(70, 95))
    for x in rng.uniform(-W, 2 * W, 5):
        paint("line", (W / 2, HORIZON, x, H), any_colour(150, 190))
    for x in rng.uniform(-20, W, 10):
        paint(
            "rectangle", (x, rng.uniform(0, HORIZON - 6), x + rng.uniform(10, 35), HORIZON + 4), any_colour(70, 170), 90
        )

    for number, distance in enumerate(sorted(rng.uniform(7, 22, rng.integers(2, 6)), reverse=True)):
        label = int(rng.choice(list(THINGS), p=[thing[0] for thing in THINGS.values()]))
        _, width, height, parts = THINGS[label]
        size = np.array([width, height]) * rng.uniform(0.8, 1.0) * FOCAL / distance
        corner = np.array([rng.uniform(0, W - size[0]), HORIZON + FOCAL * CAMERA_HEIGHT / distance - size[1]])
        (x1, y1), (x2, y2) = corner.astype(int).clip(0), (corner + size).astype(int)
        if (np.asarray(layers[2])[y1:y2, x1:x2] > 0).sum() > 60:  # it would hide too much of another
            continue
        own = any_colour(20, 255)
        for shape, box, colour in parts:
            paint(
                shape,
                (np.tile(corner, 2) + np.tile(size, 2) * box).tolist(),
                colour or own,
                distance,
                label * 1000 + number,
            )
    return np.asarray(layers[0], float), np.asarray(layers[1]), np.asarray(layers[2]).astype(np.uint16)


def write_world(root: Path, seed: int, train: int = 600, val: int = 200) -> None:
    rng = np.random.default_rng(seed)
    for split, count in {"train": train, "val": val}.items():
        for frame in range(count):
            clear, depth, ids = draw_scene(rng)
            clear = clear * rng.uniform(0.6, 1.0) + rng.uniform(0, 50)  # the day's light
            through = np.exp(-rng.uniform(0.02, 0.06) * depth)[..., None]  # the share of light that is not scattered
            foggy = clear * through + rng.uniform(190, 230) * (1 - through)
            clear, foggy = ((x + rng.normal(0, 2, x.shape)).clip(0, 255).astype(np.uint8) for x in (clear, foggy))
            files = {
                "cityscapes/leftImg8bit": ("leftImg8bit", clear),
                "cityscapes/gtFine": ("gtFine_instanceIds", ids),
                "foggy/leftImg8bit_foggy": ("leftImg8bit_foggy_beta_0.02", foggy),
            }
            for folder, (kind, pixels) in files.items():
                (city := root / folder / split / "toytown").mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(city / f"toytown_000000_{frame:06}_{kind}.png", compress_level=1)
