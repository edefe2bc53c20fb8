"""Other libraries' parameter names -> ours. Each table is (pattern, replacement), applied in order."""

import re
from collections.abc import Callable

import torch
from torch import Tensor

State = dict[str, Tensor]
Rules = list[tuple[str, str | Callable[[re.Match[str]], str]]]

DERIVED = r"anchors$|valid_mask$|points_scale$|num_batches_tracked$"  # recomputed, or never used
CLASSIFIER = r"^(fc|head)\."  # a backbone's ImageNet head


def conv_or_norm(match: re.Match[str]) -> str:
    return match[1] + (".conv." if match[2] == "0" else ".norm.")


# The authors' names, v1 and v2. The other tables only go as far as these, or ours.
OFFICIAL: Rules = [
    (r"\.bn\.", ".norm."),
    (r"^backbone\.conv1\.conv1_(\d)", lambda m: f"backbone.stem.{int(m[1]) - 1}"),
    (r"res_layers\.(\d)\.blocks", r"stages.\1"),
    (r"branch2([abc])", lambda m: f"convs.{'abc'.index(m[1])}"),
    (r"\.short\.(conv\.(?=conv|norm))?", ".shortcut."),
    (r"(stem2[ab]\.conv)\.1", r"\1"),
    (r"(blocks\.\d\.layers\.\d)\.conv([12])", lambda m: f"{m[1]}.{int(m[2]) - 1}"),
    (r"aggregation_squeeze_conv", "squeeze"),
    (r"aggregation_excitation_conv", "excite"),
    (r"(input_proj\.\d)\.([01])\.", conv_or_norm),
    (r"input_proj", "project"),
    (r"encoder\.encoder\.0\.layers\.0", "encoder.aifi"),
    (r"lateral_convs", "ccff.lateral"),
    (r"fpn_blocks", "ccff.top_down"),
    (r"downsample_convs", "ccff.downsample"),
    (r"pan_blocks", "ccff.bottom_up"),
    (r"bottlenecks\.(\d)\.conv1", r"reps.\1"),
    (r"bottlenecks\.(\d)\.conv2", r"reps.\1.point"),
    (r"decoder\.decoder", "decoder"),
    (r"self_attn\.out_proj", "self_attn.out"),
    (r"\.(?:linear|fc)([12])\.", lambda m: f".ffn.layers.{int(m[1]) - 1}."),
    (r"denoising_class_embed", "label_embedding"),
    (r"query_pos_head", "box_embedding"),
    (r"enc_output\.(0|proj)", "propose.0"),
    (r"enc_output\.(1|norm)", "propose.1"),
    (r"enc_score_head", "class_heads.0"),
    (r"enc_bbox_head", "box_heads.0"),
    (r"dec_score_head\.(\d)", lambda m: f"class_heads.{int(m[1]) + 1}"),
    (r"dec_bbox_head\.(\d)", lambda m: f"box_heads.{int(m[1]) + 1}"),
]

TRANSFORMERS: Rules = [  # 4.x and 5.x
    (r"^model\.", ""),
    (r"model\.embedder\.embedder", "stem"),
    (r"model\.encoder\.stages\.(\d)\.layers", r"stages.\1"),
    (r"\.layer\.", ".convs."),
    (r"shortcut\.1", "shortcut"),
    (r"convolution", "conv"),
    (r"normalization", "norm"),
    (r"^(encoder|decoder)_input_proj", r"\1.input_proj"),
    (r"^encoder\.aifi", "encoder.encoder"),
    (r"\.([qkv])_proj", r".\1"),
    (r"\.o_proj", ".out_proj"),
    (r"\.mlp\.", "."),
    (r"self_attn_layer_norm", "norm1"),
    (r"encoder_attn_layer_norm|(?<=^encoder.encoder.0.layers.0.)final_layer_norm", "norm2"),
    (r"final_layer_norm", "norm3"),
    (r"encoder_attn", "cross_attn"),
    (r"^(decoder\.)?class_embed", "decoder.dec_score_head"),
    (r"^(decoder\.)?bbox_embed", "decoder.dec_bbox_head"),
    (r"^(?=enc_|denoising)", "decoder."),
]

TIMM: Rules = [
    (r"^conv1\.([036])\.", lambda m: f"stem.{int(m[1]) // 3}.conv."),  # ResNet-d's three-layer stem
    (r"^conv1\.([14])\.", lambda m: f"stem.{int(m[1]) // 3}.norm."),
    (r"^conv1\.", "stem.0.conv."),
    (r"^layer(\d)", lambda m: f"stages.{int(m[1]) - 1}"),
    (r"^(stages\.\d\.\d+)\.conv(\d)", lambda m: f"{m[1]}.convs.{int(m[2]) - 1}.conv"),
    (r"^(stages\.\d\.\d+)\.bn(\d)", lambda m: f"{m[1]}.convs.{int(m[2]) - 1}.norm"),
    (r"aggregation\.0", "squeeze"),
    (r"aggregation\.1", "excite"),
]

DINOV2: Rules = [  # Transformers' Dinov2Model
    (r"embeddings\.cls_token", "class_token"),
    (r"embeddings\.position_embeddings", "positions"),
    (r"embeddings\.patch_embeddings\.projection", "patches"),
    (r"encoder\.layer", "blocks"),
    (r"attention\.attention\.([qkv])[a-z]+", r"attention.\1"),
    (r"output\.dense", "out"),
    (r"layer_scale(\d)\.lambda1", r"scale\1"),
    (r"fc([12])", lambda m: f"layers.{int(m[1]) - 1}"),
    (r"^layernorm", "norm"),
    (r"^", "backbone.vit."),
]


def rename(state: State, rules: Rules) -> State:
    renamed: State = {}
    for old, value in state.items():
        key = old
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        if key in renamed and not torch.equal(renamed[key], value):  # tied weights may be stored twice
            raise ValueError(f"{old} clashes with another tensor that also stands for {key}")
        renamed[key] = value
    return renamed


def from_official(state: State) -> State:
    ours: State = {}
    for key, value in rename(state, OFFICIAL).items():
        if "in_proj_" in key:  # nn.MultiheadAttention stacks its three projections
            ours |= {key.replace("in_proj_", f"{x}."): part for x, part in zip("qkv", value.chunk(3), strict=True)}
        elif not re.search(DERIVED, key):
            ours[key] = value
    return ours


def from_transformers(state: State) -> State:
    return from_official(rename(state, TRANSFORMERS))


def from_timm(state: State) -> State:
    d = "conv1.0.weight" in state  # ResNet-d: a deeper stem, and a pool ahead of each shortcut
    rules: Rules = [
        (r"^bn1", f"stem.{2 * d}.norm"),
        (rf"downsample\.{0 + d}", "shortcut.conv"),
        (rf"downsample\.{1 + d}", "shortcut.norm"),
    ]
    state = rename({k: v for k, v in state.items() if not re.search(CLASSIFIER, k)}, [*TIMM, *rules])
    shortcut = "stages.0.0.shortcut."
    if d and shortcut + "conv.weight" not in state:  # timm's 18d and 34d have none here: ours becomes the identity
        state[shortcut + "conv.weight"] = torch.eye(64)[:, :, None, None]
        for name, value in {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1 - 1e-5}.items():
            state[f"{shortcut}norm.{name}"] = torch.full((64,), value)
    return from_official({"backbone." + key: value for key, value in state.items()})


def from_dinov2(state: State) -> State:
    return rename({key: value for key, value in state.items() if key != "embeddings.mask_token"}, DINOV2)


def from_ultralytics(state: State) -> State:
    """Its layers are numbered rows of one list; rows without weights are None."""
    depths = (1, 2, 5, 2) if any(key.startswith("model.32.") for key in state) else (1, 1, 3, 1)
    rows: list[str | None] = ["backbone.stem"]
    for i, depth in enumerate(depths):
        rows += [f"backbone.stages.{i}.downsample"] * (i > 0)
        rows += [f"backbone.stages.{i}.blocks.{j}" for j in range(depth)]
    neck = "project.2 aifi ccff.lateral.0 - project.1 - ccff.top_down.0 ccff.lateral.1 - project.0 - ccff.top_down.1"
    neck += " ccff.downsample.0 - ccff.bottom_up.0 ccff.downsample.1 - ccff.bottom_up.1"
    rows += [None if name == "-" else f"encoder.{name}" for name in neck.split()] + ["decoder"]
    rules: Rules = [(rf"^model\.{i}\.", f"{name}.") for i, name in enumerate(rows) if name]
    rules += [
        (r"^(backbone.*)\.m\.", r"\1.layers."),
        (r"\.m\.", ".bottlenecks."),
        (r"\.sc\.", ".squeeze."),
        (r"\.ec\.", ".excite."),
        (r"\.ma\.", ".self_attn."),
        (r"\.cv(\d)\.", r".conv\1."),
    ]
    return from_official(rename(state, rules))
