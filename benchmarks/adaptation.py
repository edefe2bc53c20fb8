"""Train a grid of methods through the real train.py, and print their table. Run it again to continue.

    python benchmarks/adaptation.py --preset foggy
    python benchmarks/adaptation.py --src DATA --tgt DATA --rows source ssrt --out runs/grid --model tiny --steps 5000
    python benchmarks/adaptation.py --report runs/art runs/cells --out runs     # finished grids, side by side

Flags that it does not know go to train.py. All rows take the same number of steps, and the final teacher
is scored. Rows share a burn-in, trained with seed 0, wherever theirs is identical; seeds differ from there on.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks import table

ROWS = {
    "source": "--method source",
    "source-strong": "--method source --strong",
    "source-fake": "--method source --fake",
    "mean-teacher": "--method mean-teacher",
    "dam": "--method ssrt --no-cap",
    "cap": "--method ssrt --no-dam",
    "ssrt": "--method ssrt",
    "mic": "--method mic",
    "aqt": "--method aqt",
    "mic-aqt": "--method mic-aqt",
    "ssrt-hard": "--method ssrt --hard-labels --tau-q 0.3 --no-weak-strong",  # the paper's loss
    "plus-no-teacher": "--method plus --no-self-train --no-cap",
    "plus-lam-0": "--method plus --lam 0",  # sees the target, but learns nothing from its labels
    "plus": "--method plus",
    "plus-teacher": "--method plus",  # with --teacher's labels
    "oracle": "--method source --dense --mal",  # after the burn-in, also on --oracle's data
}
# Whose burn-in a row shares, if not source's.
BURN_INS = {row: "plus" for row in ROWS if row.startswith(("plus", "oracle"))}
BURN_INS["source-strong"] = "source-strong"
FOG = "--aqt-weights 0.1 0.1 0.1 0 --aqt-gamma 0"  # AQT's authors use these for fog, and our defaults elsewhere
# Source, target, flags, and the mAP@0.5 that the papers publish for each row.
PRESETS: dict[str, tuple[str, str, str, dict[str, float]]] = {
    "foggy": ("cityscapes", "foggy", FOG, {"source": 51.0, "ssrt": 54.3, "aqt": 43.0, "mic-aqt": 44.4}),
    "ablation": ("cityscapes", "foggy", FOG, {"source": 51.0, "dam": 52.3, "cap": 54.0, "ssrt": 54.3}),
    "kitti": ("kitti", "cityscapes", "", {"source": 48.0, "ssrt": 67.3}),
    "sim10k": ("sim10k", "cityscapes", "", {"source": 49.9, "ssrt": 64.9}),
    "mic-aqt": ("cityscapes", "foggy", FOG, {"source": 27.9, "aqt": 43.0, "mic-aqt": 44.4}),
    "bdd100k": ("cityscapes", "bdd100k", "", {"aqt": 22.9, "mic-aqt": 27.0}),
}


def python(script: str, *arguments: object) -> None:
    if subprocess.run([sys.executable, ROOT / script, *map(str, arguments)]).returncode:
        sys.exit(f"{script} stopped; run this command again to continue")


def run_row(row: str, seed: int, args: argparse.Namespace, flags: list[str]) -> None:
    base = "source" if args.one_burn_in else BURN_INS.get(row, "source")
    out, burn_in = args.out / f"{row}-{seed}", args.out / f"{base}-0/burn-in.pt"
    flags = ["--src", args.src, "--tgt", args.tgt, "--data-root", args.data_root, "--fog", args.fog, *flags]
    more = []
    if (row, seed) != (base, 0):
        if not burn_in.exists():
            python("train.py", *flags, *ROWS[base].split(), "--out", burn_in.parent, "--resume")
        more = ["--start-from", burn_in]
    if row == "oracle":  # as many images a step as the others' source and target branches together
        size = json.loads(burn_in.with_name("config.json").read_text())["batch_size"]
        more += ["--src", args.oracle, "--batch-size", 2 * size]
    if row == "plus-teacher":
        more += ["--teacher", args.teacher]
    # On a finished run this only checks that the settings are still the same.
    python("train.py", *flags, *ROWS[row].split(), *more, "--seed", seed, "--out", out, "--resume")
    if not (scores := out / f"{args.split}.json").exists():
        data = ["--data", args.tgt, "--data-root", args.data_root, "--fog", args.fog, "--split", args.split]
        python("eval.py", out / "last.pt", *data, "--json", scores)


def train_grid(
    args: argparse.Namespace, flags: list[str], published: list[str], parser: argparse.ArgumentParser
) -> None:
    usual = ["source", *published] if published else ["source", "source-strong", "ssrt", "plus"]
    rows = dict.fromkeys(args.rows or usual)
    if not (args.src and args.tgt and args.out):
        parser.error("give --preset, or --src, --tgt and --out")
    if ("oracle" in rows and not args.oracle) or ("plus-teacher" in rows and not args.teacher):
        parser.error("the oracle row needs --oracle, and plus-teacher needs --teacher")
    for seed in args.seeds:
        for row in rows:
            run_row(row, seed, args, flags)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--preset", choices=PRESETS)
    parser.add_argument("--report", nargs="+", type=Path, help="train nothing, and put these grids in one table")
    parser.add_argument("--src")
    parser.add_argument("--tgt")
    parser.add_argument("--oracle", help="the target's training images with their labels, for the oracle row")
    parser.add_argument("--teacher", help="a labeller's checkpoint, for the plus-teacher row")
    parser.add_argument("--rows", nargs="+", choices=ROWS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--one-burn-in", action="store_true", help="every row starts from source's, to save time")
    parser.add_argument("--split", default="val", help="the target's split to report")
    parser.add_argument("--data-root", default="data")
    parser.add_argument("--fog", default="0.02")
    parser.add_argument("--out", type=Path, help="default: runs/PRESET")
    args, flags = parser.parse_known_args()
    published: dict[str, float] = {}
    if args.preset:
        args.src, args.tgt, preset_flags, published = PRESETS[args.preset]
        args.out, flags = args.out or Path("runs", args.preset), [*preset_flags.split(), *flags]
    if not args.report:
        train_grid(args, flags, [*published], parser)
    try:
        grids = {folder.name: table.read(folder, [*ROWS], args.split) for folder in args.report or [args.out]}
    except FileNotFoundError as error:
        parser.error(str(error))
    print(f"\n{table.markdown(grids, [*ROWS], published)}\n")
    print(
        f"{args.split} mAP@0.5 ± standard deviation (seeds); gain over the better baseline; minutes after the burn-in"
    )
    if published:
        print(
            "Published figures are the papers': SSRT-DETR's with RT-DETR-L from COCO, MIC-AQT's with Deformable DETR."
        )
    if args.out:
        table.plot(grids, [*ROWS], args.out / f"{args.split}.png")


if __name__ == "__main__":
    main()
