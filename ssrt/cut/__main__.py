"""Train CUT in both directions, and write the fake views that train.py's --src-fake and --tgt-fake read.

Run the same command again to continue after an interruption.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm, trange

from ..config import add_flags, parse_size
from ..data import catalog, index
from ..data.cache import Pixels
from ..data.loader import unique_stems
from ..scoring import draw
from ..system.device import has_bfloat16, pick_device
from ..system.errors import Parser, plain_errors
from ..system.files import atomic, check_outputs, digest, stamp
from .model import CUT

SETTINGS = ("src", "tgt", "fog", "size", "steps", "crop", "width", "seed")


def as_tensor(pixels: np.ndarray, device: torch.device) -> Tensor:
    """(H, W, 3) uint8 -> (1, 3, H, W) in -1..1"""
    return torch.from_numpy(pixels).to(device)[None].permute(0, 3, 1, 2) / 127.5 - 1


def random_crop(images: Pixels, side: int, rng: np.random.Generator) -> np.ndarray:
    pixels = images[int(rng.integers(len(images)))]
    top, left = (rng.integers(max(0, length - side) + 1) for length in pixels.shape[:2])
    return pixels[top : top + side, left : left + side][:, :: rng.choice([-1, 1])].copy()


def update(optimizer: torch.optim.Adam, loss: Tensor, lr: float) -> None:
    (group,) = optimizer.param_groups
    group["lr"] = lr
    optimizer.zero_grad()
    loss.backward(inputs=group["params"])
    # A flat crop, such as sky, has no variance: every instance norm then multiplies its gradient by 300.
    if torch.nn.utils.get_total_norm([p.grad for p in group["params"]]) < 1e6:
        optimizer.step()


def train(ours: Pixels, theirs: Pixels, file: Path, args: argparse.Namespace, device: torch.device) -> CUT:
    torch.manual_seed(args.seed)
    model = CUT(args.width).to(device)
    for_d, for_g = (
        torch.optim.Adam(parameters, betas=(0.5, 0.999), fused=True)
        for parameters in (model.discriminator.parameters(), [*model.generator.parameters(), *model.heads.parameters()])
    )
    parts: list[CUT | torch.optim.Adam] = [model, for_d, for_g]
    settings, start = {name: getattr(args, name) for name in SETTINGS}, 0
    if file.exists():
        saved = torch.load(file, device, weights_only=True)
        if not isinstance(saved, dict) or "settings" not in saved:
            raise FileExistsError(f"{file} is not a checkpoint of CUT: choose another --out")
        if changed := [f"--{name} was {old}" for name, old in saved["settings"].items() if settings[name] != old]:
            raise ValueError(f"{file} was trained with other settings: {', '.join(changed)}")
        start = saved["step"]
        for part, state in zip(parts, saved["state"], strict=True):
            part.load_state_dict(state)

    autocast = torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device))
    for step in trange(start, args.steps, desc=file.stem, initial=start, total=args.steps, disable=None):
        rng = np.random.default_rng([args.seed, step])
        torch.manual_seed(rng.integers(2**32))
        x, y = (as_tensor(random_crop(images, args.crop, rng), device) for images in (ours, theirs))
        lr = 2e-4 * min(1, 2 - 2 * step / args.steps)  # held, then down to 0

        with autocast:
            outputs, features = model.generator(torch.cat([x, y]))
            loss = model.discriminator_loss(outputs[:1], y)
        update(for_d, loss, lr)
        with autocast:
            loss = model.generator_loss(outputs, features)
        update(for_g, loss, lr)

        if (step + 1) % args.save_every == 0 or step + 1 == args.steps:
            if not loss.isfinite():
                raise FloatingPointError(f"CUT diverged before step {step + 1}: try another --seed")
            with atomic(file) as stream:
                torch.save({"settings": settings, "step": step + 1, "state": [p.state_dict() for p in parts]}, stream)
    return model


@torch.no_grad()
def fake_view(model: CUT, pixels: np.ndarray, device: torch.device) -> Image.Image:
    fake, _ = model.generator(as_tensor(pixels, device))
    return draw.to_image((fake[0] + 1) / 2)


def write_views(model: CUT, images: Pixels, files: list[Path], origin: str, device: torch.device) -> None:
    """`origin` stands for the model and the images: views that came from others are made anew."""
    folder = files[0].parent
    if not ((note := folder / ".origin").exists() and note.read_text() == origin):
        for file in files:
            file.unlink(missing_ok=True)
        note.write_text(origin)
    for i, file in enumerate(tqdm(files, f"writing {folder.name}", disable=None)):
        if not file.exists():
            with atomic(file) as stream:
                fake_view(model, images[i], device).save(stream, "PNG", compress_level=1)


def main(argv: list[str] | None = None) -> None:
    parser = Parser(prog="python -m ssrt.cut", description=__doc__)
    parser.add_argument("--src", required=True)
    parser.add_argument("--tgt", required=True)
    parser.add_argument("--out", required=True, type=Path, help="gets src-fake/, tgt-fake/ and preview.jpg")
    parser.add_argument("--steps", type=int, default=100_000, help="in each direction (default: 100000)")
    parser.add_argument("--crop", type=int, default=256, help="side of the training crops (default: 256)")
    parser.add_argument("--width", type=int, default=64, help="channels of the first layer (default: 64)")
    parser.add_argument("--save-every", type=int, default=1000, help="steps between checkpoints (default: 1000)")
    add_flags(parser, "size", "data_root", "fog", "seed", "device")
    args = parser.parse_args(argv)
    if args.crop < 32 or args.crop % 4 or min(args.steps, args.width, args.save_every) < 1:
        parser.error("--crop must be a multiple of 4 from 32 up, and --steps, --width and --save-every positive")

    with plain_errors():
        size, device = parse_size(args.size), pick_device(args.device)
        if not (args.out / "src-fake.pt").exists():  # or else the folder is ours
            check_outputs([args.out / "preview.jpg"])
        sources = [catalog.find(name, args.data_root, args.fog) for name in (args.src, args.tgt)]
        data = [index.load(source, "train", labels=False) for source in sources]
        stems, pixels = [unique_stems(d) for d in data], [Pixels(d.paths, size) for d in data]
        tiles = []
        for i, name in enumerate(("src-fake", "tgt-fake")):
            (folder := args.out / name).mkdir(parents=True, exist_ok=True)
            if not (args.out / f"{name}.pt").exists() and any(folder.iterdir()):
                raise FileExistsError(f"{folder} already holds images from elsewhere: choose another --out")
            model = train(pixels[i], pixels[1 - i], args.out / f"{name}.pt", args, device)
            origin = digest((pixels[i].digest, stems[i], stamp([str(args.out / f"{name}.pt")])))
            write_views(model, pixels[i], [folder / f"{stem}.png" for stem in stems[i]], origin, device)
            for j in range(min(4, len(pixels[i]))):
                tiles.append(draw.annotate(Image.fromarray(pixels[i][j]), [], "real", 384))
                tiles.append(draw.annotate(fake_view(model, pixels[i][j], device), [], name, 384))
        draw.save(draw.sheet(tiles, 4), args.out / "preview.jpg", atomic)
        print(f"look at {args.out / 'preview.jpg'}, then train with --src-fake and --tgt-fake from {args.out}")


if __name__ == "__main__":
    main()
