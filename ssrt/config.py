"""Every setting of a run. Flags come from this dataclass, and a method is a preset of its switches."""

import argparse
import math
import re
from dataclasses import dataclass, field, fields
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

from rtdetr import SPECS
from rtdetr.spec import check_size

from .data.cityscapes import FOG_LEVELS
from .system.errors import Parser

SELF_TRAIN = {"self_train": True, "weak_strong": True}
METHODS: dict[str, dict[str, Any]] = {
    "source": {},
    "mean-teacher": SELF_TRAIN,
    "ssrt": SELF_TRAIN | {"fake": True, "cap": True, "dam": True},
    "mic": SELF_TRAIN | {"mask": True},
    "aqt": {"aqt": True},
    "mic-aqt": SELF_TRAIN | {"mask": True, "aqt": True},
    "plus": SELF_TRAIN | {"fake": True, "cap": True, "dense": True, "mal": True},
}


def flag(default: Any, help: str, low: float = 0, high: float = math.inf, choices: Any = None) -> Any:
    return field(default=default, metadata={"help": help, "range": (low, high), "choices": choices})


@dataclass(frozen=True)
class Config:
    """A setting that is 0 or empty below is worked out from the others, in ssrt/run/settings.py."""

    src: str = flag("", "labelled data: cityscapes, kitti, sim10k, bdd100k, or a path; repeat it to add more")
    more_src: tuple[str, ...] = flag((), "every --src after the first")
    tgt: str = flag("", "unlabelled data: such a name, foggy, a path, or a folder of images")
    method: str = flag("ssrt", "a preset of the switches below", choices=METHODS)
    model: str = flag(
        "r50",
        "by default, the one in --weights; the paper's is l; tiny is for CPUs; dino-* are for --teacher",
        choices=SPECS,
    )
    weights: str = flag("", "coco, imagenet, none, a Hub id or a file (default: the best the model has)")
    size: str = flag("640", "input size, N or HxW, in multiples of 32; with --tile, the tile's")
    tile: int = flag(0, "for small objects in large frames: cut them into overlapping squares of this side")
    classes: str = flag("", "select, rename and merge, as in car=car+van,bus (default: the benchmark's, or all)")
    data_root: str = flag("data", "where named data sets are unzipped")
    fog: str = flag("0.02", "Foggy Cityscapes' density", choices=FOG_LEVELS)
    src_fake: str = flag("", "offline fake views of the source, paired by file stem")
    tgt_fake: str = flag("", "offline fake views of the target")

    # The schedule: the paper's Table 1.
    epochs: int = flag(200, "passes over the source", low=1)
    steps: int = flag(0, "the run's length, instead of --epochs")
    batch_size: int = flag(2, "images a branch, in each process", low=1)
    burn_in: int = flag(-1, "steps before any pseudo-label (default: a fifth of the run, up to 20000)", low=-1)
    warmup: int = flag(
        -1, "steps of rising learning rate (default: a quarter of the burn-in, or of the usual one)", low=-1
    )
    lr: float = flag(0.0, "AdamW's learning rate (default: 1e-4; more for tiny and nano)")
    backbone_lr: float = flag(0.0, "the backbone's (default: RT-DETR's recipe)")
    weight_decay: float = flag(1e-4, "on kernels and matrices")
    clip: float = flag(0.1, "largest gradient norm", low=1e-6)
    mu: float = flag(0.9996, "μ, the teacher's highest momentum", high=1)
    zoom: float = flag(1.5, "the most that augmentation enlarges or shrinks an image; 1 leaves only flips", low=1)
    freeze_norms: bool = flag(False, "freeze every BatchNorm, not only a pretrained backbone's")
    seed: int = flag(0, "decides initial weights, data order and every random draw", high=2**32 - 1)

    # The switches.
    fake: bool = flag(False, "also train on the source in the target's style")
    self_train: bool = flag(False, "train on the teacher's pseudo-labels for the target")
    cap: bool = flag(False, "choose pseudo-labels with CAP, not with --threshold")
    dam: bool = flag(False, "match pseudo-labels with DAM")
    mask: bool = flag(False, "jitter and mask the student's target view (MIC)")
    aqt: bool = flag(False, "align features adversarially (AQT)")
    strong: bool = flag(False, "strong augmentation for the student, from the first step")
    early_fake: bool = flag(False, "in steps without a fake branch, give half of the source the target's style")
    dense: bool = flag(False, "also train the encoder through a one-to-many head")
    mal: bool = flag(False, "the matchability-aware class loss, not varifocal")
    weak_strong: bool = flag(False, "the teacher labels the plain target; the student's is reframed and disturbed")

    hard_labels: bool = flag(False, "take pseudo-labels for true ones, boxes and background included, as printed")
    teacher: str = flag("", "a checkpoint that labels the target once, in place of the moving average")

    # Their constants. A pair runs from the rarest class to the commonest.
    lam: float = flag(0.0, "λ, the target loss's weight (default: 1, or 2 where q̄ scales it)")
    alpha: float = flag(0.1, "α, the consistency loss's weight")
    quota: float = flag(
        1.0, "the most pseudo-labels an image, as a multiple of the source's boxes that the model finds"
    )
    mosaic: float = flag(0.5, "the largest share of target images shown four to a frame, if labels run large", high=1)
    threshold: float = flag(0.5, "a fixed lowest score without CAP; giving it replaces --quota", high=1)
    tau_cls: tuple[float, float] = flag((0.8, 0.7), "τ_cls, as a share of a class's mean score on source objects")
    tau_box: tuple[float, float] = flag((0.7, 0.6), "τ_box", high=1)
    tau_proto: tuple[float, float] = flag((0.35, 0.45), "τ_proto", low=-1, high=1)
    tau_q: float = flag(0.3, "a fixed τ_q, which the paper prints as 0.7; giving it replaces --quota", high=1)
    tau_src: float = flag(0.4, "τ_src", high=1)
    kappa: float = flag(0.5, "κ", low=1e-6)
    temperature: float = flag(2.0, "T", low=1e-6)
    beta: float = flag(0.7, "β", high=1)
    rho: float = flag(0.5, "ρ")
    dam_scale: Literal["margin", "all"] = flag("margin", "what ρ is a share of; the paper's is the mean of all costs")
    aqt_weights: tuple[float, float, float, float] = flag((0.1, 1e-5, 1e-4, 0.1), "space, channel, instance, pixel")
    aqt_gamma: float = flag(2.0, "γ of the discriminators' focal loss")

    # The run.
    out: str = flag("", "the run's folder (default: runs/SRC-TGT-METHOD)")
    resume: bool = flag(False, "continue the run in --out")
    start_from: str = flag("", "branch off another run's burn-in.pt, keeping its data, model and schedule")
    device: str = flag("auto", "cpu, cuda or cuda:N")
    compile: bool | None = flag(None, "torch.compile the step (default: for long runs on GPUs without CUDA graphs)")
    cuda_graphs: bool | None = flag(None, "replay the step as CUDA graphs (default: on one GPU)")
    save_every: int = flag(0, "steps between checkpoints (default: 500, or 2500 on a GPU)")
    eval_every: int = flag(
        0, "steps between scores on the target's val split (default: a tenth of the run, 500 or more)"
    )
    log_every: int = flag(50, "steps between log rows", low=1)
    tensorboard: bool = flag(False, "also write the log's rows for TensorBoard")

    @property
    def shape(self) -> tuple[int, int]:
        return parse_size(self.size)

    @property
    def uses_target(self) -> bool:
        return self.fake or self.early_fake or self.self_train or self.aqt

    @property
    def reframes(self) -> bool:
        """Whether the target is labelled as it is, and only then flipped, zoomed and shifted."""
        return self.self_train and (self.weak_strong or bool(self.teacher))

    def progress(self, step: int) -> float:
        """t: 0 through the burn-in, then rising to 1 at the end of the run."""
        return max(0, step - self.burn_in) / max(1, self.steps - self.burn_in)


def parse_size(text: str) -> tuple[int, int]:
    if not (size := re.fullmatch(r"(\d+)(?:[x×](\d+))?", text.lower())):
        raise ValueError(f"--size is N or HxW, not {text!r}")
    check_size(height := int(size[1]), width := int(size[2] or size[1]))
    return height, width


def add_flags(parser: argparse.ArgumentParser, *names: str, defaults: bool = True) -> None:
    """Add the named settings, or all, as flags. Without `defaults`, a flag that is not given stays absent."""
    for setting in fields(Config):
        if (names and setting.name not in names) or setting.name == "more_src":
            continue
        kind: Any = setting.type
        if isinstance(kind, UnionType):
            (kind,) = set(get_args(kind)) - {NoneType}
        options: dict[str, Any] = {"type": kind, "choices": setting.metadata["choices"]}
        if setting.name == "src":
            options = {"action": "append"}
        elif kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif get_origin(kind) is tuple:
            options = {"type": float, "nargs": len(get_args(kind)), "metavar": "X"}
        elif get_origin(kind) is Literal:
            options = {"choices": get_args(kind)}
        help = setting.metadata["help"] + (
            f" (default: {setting.default})" if setting.default not in (0, -1, "", None) else ""
        )
        default = setting.default if defaults else argparse.SUPPRESS
        parser.add_argument("--" + setting.name.replace("_", "-"), default=default, help=help, **options)


def parse_flags(argv: list[str] | None) -> dict[str, Any]:
    """The settings that the user gave, and only those."""
    parser = Parser(description="Train RT-DETR on labelled source images and adapt it to unlabelled target images.")
    add_flags(parser, defaults=False)
    given = vars(parser.parse_args(argv))
    if "src" in given:
        given["src"], *given["more_src"] = given["src"]
    return given
