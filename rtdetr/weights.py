"""Finds and reads pretrained weights, without ever running a file's pickled code."""

import hashlib
import json
import pickle
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from . import keys
from .keys import State
from .spec import SPECS, Spec

RELEASES = "https://github.com/lyuwenyu/storage/releases/download/"
COCO = {
    "r18": "v0.2/rtdetrv2_r18vd_120e_coco_rerun_48.1.pth",
    "r34": "v0.1/rtdetrv2_r34vd_120e_coco_ema.pth",
    "r50": "v0.1/rtdetrv2_r50vd_6x_coco_ema.pth",
    "r101": "v0.1/rtdetrv2_r101vd_6x_coco_from_paddle.pth",
    "l": "v0.1/rtdetrv2_hgnetv2_l_6x_coco_from_paddle.pth",
    "x": "v0.1/rtdetrv2_hgnetv2_x_6x_coco_from_paddle.pth",
}
COCO_ON_HUB = {size: f"PekingU/rtdetr_v2_{size}vd" for size in ("r18", "r34", "r50", "r101")}  # in Transformers' layout
IMAGENET = {
    "tiny": "timm/resnet18.a1_in1k",
    **{f"r{depth}": f"timm/resnet{depth}d.ra2_in1k" for depth in (18, 34, 50, 101)},
    "l": "timm/hgnetv2_b4.ssld_stage2_ft_in1k",
    "x": "timm/hgnetv2_b5.ssld_stage2_ft_in1k",
}
DINOV2 = {"dino-s": "facebook/dinov2-small", "dino-b": "facebook/dinov2-base", "dino-l": "facebook/dinov2-large"}
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FORMAT = 2  # of our own checkpoints

# Settings of a Transformers config that change the output but leave no trace in the tensors.
ASSUMED = {
    "activation_function": "silu",
    "encoder_activation_function": "gelu",
    "decoder_activation_function": "relu",
    "decoder_method": "default",
    "decoder_offset_scale": 0.5,
    "layer_norm_eps": 1e-5,
    "normalize_before": False,
    "positional_encoding_temperature": 10000,
}
COCO_SPELLING = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}


@dataclass
class Weights:
    """A file's tensors under our names, and what is needed to build a model around them."""

    name: str
    state: State
    spec: Spec | None = None  # None for a backbone alone
    classes: list[str] = field(default_factory=list)
    size: tuple[int, int] = (640, 640)
    eps: float = 1e-5
    tile: int = 0
    threshold: float = 0.5
    # If it is our checkpoint: the settings of the run that wrote it, and digests of what that run learnt from.
    config: dict[str, Any] = field(default_factory=dict)
    data: Any = None

    def digest(self) -> str:
        """Of the tensors, so it is the same for a checkpoint, its copy and its export."""
        contents = hashlib.sha256()
        for key in sorted(self.state):
            contents.update(self.state[key].flatten().view(torch.uint8).numpy().data)
        return contents.hexdigest()[:20]

    def normalised(self, mean: Any = (0, 0, 0), std: Any = (1, 1, 1)) -> Weights:
        self.state |= {"backbone.mean": torch.tensor(mean).float(), "backbone.std": torch.tensor(std).float()}
        return self

    def rows(self, classes: list[str]) -> dict[int, int]:
        """For each of `classes` that the file knows by name, its row there."""
        rows = {COCO_SPELLING.get(name.casefold(), name.casefold()): i for i, name in enumerate(self.classes)}
        rows |= {name.casefold(): i for i, name in enumerate(self.classes)}
        found = (rows.get(name, rows.get(COCO_SPELLING.get(name, name))) for name in map(str.casefold, classes))
        return {i: row for i, row in enumerate(found) if row is not None}

    def fill(self, fresh: State, classes: list[str]) -> State:
        """`fresh` with every tensor replaced by the file's. Class rows are matched by name."""
        state = dict(self.state)
        for key in state.keys() & fresh.keys():
            if re.search("class_heads|label_embedding", key) and state[key].shape[1:] == fresh[key].shape[1:]:
                known, state[key] = state[key], fresh[key].clone()
                for i, row in self.rows(classes).items():
                    state[key][i] = known[row]
        wanted = {k for k in fresh if (self.spec or k.startswith("backbone.")) and not re.search(keys.DERIVED, k)}
        problems = {
            "missing": wanted - state.keys(),
            "left over": state.keys() - fresh.keys(),
            "of another shape": {k for k in state.keys() & fresh.keys() if state[k].shape != fresh[k].shape},
        }
        if found := [f"{len(names)} {kind} ({min(names)}, ...)" for kind, names in problems.items() if names]:
            raise ValueError(f"{self.name} does not fit this model; tensors: {', '.join(found)}")
        return fresh | state


class Inert:
    """Stands in for every class and function that a pickle names. It keeps attributes and does nothing."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.__dict__.update(state if isinstance(state, dict) else {})


def load_file(file: Path) -> Any:
    """The contents of a safetensors or torch file."""
    if file.suffix == ".safetensors":
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(file, "pt") as tensors:
                state = {key: tensors.get_tensor(key) for key in tensors.keys()}  # noqa: SIM118 (not a dict)
                header = (tensors.metadata() or {}).get("rtdetr")
        except SafetensorError as error:
            raise ValueError(f"{file} is damaged or is not a checkpoint: {error}") from error
        return json.loads(header) | {"teacher": state} if header else state
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        with torch.serialization.safe_globals([(type(name, (Inert,), {}), name) for name in names]):
            return torch.load(file, "cpu", weights_only=True, mmap=True)
    except (RuntimeError, ValueError, pickle.UnpicklingError) as error:
        raise ValueError(f"{file} is damaged or is not a checkpoint: {str(error).splitlines()[0]}") from error


def check_format(saved: dict[str, Any], name: str | Path) -> None:
    if saved["format"] > FORMAT:
        raise ValueError(f"{name} has checkpoint format {saved['format']}, and this release reads up to {FORMAT}")


def from_authors(size: str) -> Path:
    file = Path(torch.hub.get_dir(), "checkpoints", Path(COCO[size]).name)
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(RELEASES + COCO[size], str(file), progress=sys.stderr.isatty())
    return file


def from_hub(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    for extra in ["config.json"] if name.startswith("timm/") else ["config.json", "preprocessor_config.json"]:
        hf_hub_download(name, extra)
    return Path(hf_hub_download(name, "model.safetensors"))


def download(name: str) -> Path:
    """The weights file for a size's name or a Hub id."""
    try:
        return from_authors(name) if name in COCO else from_hub(name)
    except OSError as error:
        source = RELEASES + COCO[name] if name in COCO else f"{name} (no such file, so taken for a Hub id)"
        failure = f"cannot download {source}: " + str(error).partition("\n")[0]
        if name in COCO_ON_HUB:
            print(f"{failure}. Trying {COCO_ON_HUB[name]} on the Hugging Face Hub", file=sys.stderr)
            with suppress(OSError, ModuleNotFoundError):
                return from_hub(COCO_ON_HUB[name])
        raise OSError(f"{failure}. Fetch it some other way, and give its path") from error


def guess_spec(state: State, name: str) -> Spec:
    """The size whose backbone has as many blocks, and as wide an output, as the file's."""
    blocks = {m[0] for key in state if (m := re.match(r"backbone\.stages\.\d\.(blocks\.)?\d+\.", key))}
    width = len(state.get("backbone.stages.3.0.shortcut.norm.bias", ()))  # 0 for HGNetv2
    sizes = {(8, 512): "r18", (16, 512): "r34", (16, 2048): "r50", (33, 2048): "r101", (6, 0): "l", (10, 0): "x"}
    if (len(blocks), width) not in sizes:
        raise ValueError(f"{name} is not one of the RT-DETR sizes {', '.join(sizes.values())}")
    return SPECS[sizes[len(blocks), width]]


def sidecar(file: Path, name: str) -> dict[str, Any]:
    path = file.with_name(name)
    return json.loads(path.read_bytes()) if path.exists() else {}


def coco_classes() -> list[str]:
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

    return [c for c in FasterRCNN_ResNet50_FPN_Weights.DEFAULT.meta["categories"][1:] if c != "N/A"]


def read_official(name: str, state: State) -> Weights:
    if "_dsp" in Path(name).name:
        raise ValueError(f"{name} was trained with discrete sampling, which this detector does not have")
    state = keys.from_official(state)
    classes = coco_classes()
    if (count := len(state.get("decoder.class_heads.0.bias", classes))) != len(classes):
        classes = [f"class {i}" for i in range(count)]  # fine-tuned, and such a file does not keep names
    return Weights(name, state, guess_spec(state, name), classes).normalised()


def read_transformers(name: str, state: State, file: Path) -> Weights:
    config, inputs = sidecar(file, "config.json"), sidecar(file, "preprocessor_config.json")
    if "id2label" not in config:
        raise ValueError(f"{name} needs its config.json beside it, for the class names")
    if other := {key: config[key] for key, value in ASSUMED.items() if config.get(key, value) != value}:
        raise ValueError(f"{name} sets {other}, which this detector does not have")
    state = keys.from_transformers(state)
    eps = config.get("batch_norm_eps", 1e-5)
    for key in state:  # these norms use 1e-5 whatever the config says; only variance + eps matters
        if key.startswith(("backbone.", "encoder.project.")) and key.endswith("running_var"):
            state[key] = state[key] + (1e-5 - eps)
    spec = replace(guess_spec(state, name), queries=config.get("num_queries", 300))
    classes = [config["id2label"][str(i)] for i in range(len(config["id2label"]))]
    scaling = (inputs["image_mean"], inputs["image_std"]) if inputs.get("do_normalize") else ()
    return Weights(name, state, spec, classes, eps=eps).normalised(*scaling)


def read_ultralytics(name: str, model: Any) -> Weights:
    """`model` is a tree of Inert objects that still have a module's attributes."""
    state: State = {}
    todo, eps = [("", model)], 1e-5
    for prefix, module in todo:
        tensors = module._parameters | module._buffers
        state |= {prefix + key: value.detach().float() for key, value in tensors.items() if value is not None}
        todo += [(f"{prefix}{key}.", child) for key, child in module._modules.items() if child is not None]
        eps = module.eps if "running_var" in tensors else eps
    state = keys.from_ultralytics(state)
    classes = [str(model.names[i]) for i in range(len(model.names))]
    if classes == [str(i) for i in range(80)]:  # its COCO files from before March 2024
        classes = coco_classes()
    return Weights(name, state, guess_spec(state, name), classes, eps=eps).normalised()


def find(name: str) -> Path:
    file = Path(name) / "model.safetensors" if Path(name).is_dir() else Path(name)
    if not file.exists():
        hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and file.suffix not in (".pt", ".pth", ".safetensors")
        if name not in COCO and not hub_id:
            raise FileNotFoundError(f"no weights at {file}")
        file = download(name)
    return file


def read(name: str) -> Weights:
    """Recognises a file by what it holds."""
    saved = load_file(file := find(name))
    if not isinstance(saved, dict):
        raise ValueError(f"{name} holds no weights that this library knows")
    if "format" in saved and "detector" in saved:
        check_format(saved, name)
        about = saved["detector"] | {"spec": Spec(**saved["detector"]["spec"])}
        return Weights(name, saved["teacher"], **about, config=saved.get("config", {}), data=saved.get("data"))

    state: Any = saved.get("ema") or saved.get("model") or saved
    if isinstance(state, Inert):
        return read_ultralytics(name, state)
    state = state.get("module", state)
    if "decoder.enc_score_head.weight" in state:
        return read_official(name, state)
    if "model.enc_score_head.weight" in state:
        return read_transformers(name, state, file)
    if "embeddings.cls_token" in state:
        return Weights(name, keys.from_dinov2(state)).normalised(IMAGENET_MEAN, IMAGENET_STD)
    if "layer1.0.conv1.weight" in state or "stages.0.blocks.0.aggregation.0.conv.weight" in state:
        inputs = sidecar(file, "config.json").get("pretrained_cfg", {})
        mean, std = inputs.get("mean", IMAGENET_MEAN), inputs.get("std", IMAGENET_STD)
        return Weights(name, keys.from_timm(state)).normalised(mean, std)
    raise ValueError(f"{name} holds no weights that this library knows")
