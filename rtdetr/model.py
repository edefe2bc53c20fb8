"""The detector: backbone -> hybrid encoder -> decoder."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from . import weights
from .boxes import Targets, to_xyxy
from .decoder import Decoder, Output
from .dino import VITS, DinoBackbone
from .encoder import HybridEncoder
from .hgnet import HGNETS, hgnet
from .layers import ConvNorm
from .resnet import resnet
from .spec import SPECS, Spec, check_size


class Backbone(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        self.stem, stages, channels = hgnet(name) if name in HGNETS else resnet(name)
        self.stages, self.channels = nn.ModuleList(stages), channels[1:]
        # Input normalisation belongs to the weights, and is saved with them.
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("std", torch.ones(3))

    def forward(self, images: Tensor) -> list[Tensor]:
        """(B, 3, H, W) -> feature maps at strides 8, 16 and 32."""
        x = (images - self.mean[:, None, None]) / self.std[:, None, None]
        maps = [self.stem(x.contiguous(memory_format=torch.channels_last))]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[2:]


def make_backbone(name: str) -> Backbone | DinoBackbone:
    return DinoBackbone(name) if name in VITS else Backbone(name)


class RTDETR(nn.Module):
    """`size`, `tile` and `threshold` say how to use the weights, and are saved with them. The network ignores them."""

    def __init__(
        self,
        spec: Spec | str,
        classes: Sequence[str],
        size: Sequence[int] = (640, 640),  # (H, W) that it was trained at; any multiple of 32 runs
        eps: float = 1e-5,
        tile: int = 0,  # the side of the squares that images were cut into, if they were
        threshold: float = 0.5,  # the lowest score worth reporting
    ) -> None:
        super().__init__()
        self.tile, self.threshold = tile, threshold
        self.spec = SPECS[spec] if isinstance(spec, str) else spec
        self.classes, self.size, self.eps = list(classes), (size[0], size[1]), eps
        self.backbone = make_backbone(self.spec.backbone)
        self.encoder = HybridEncoder(self.backbone.channels, self.spec)
        self.decoder = Decoder(self.spec, len(classes))
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eps = eps

    def forward(self, images: Tensor, targets: Targets | None = None) -> Output:
        """(B, 3, H, W), RGB in 0..1. Pass `targets` in training, for denoising."""
        _, pyramid = self.encode(images)
        return self.decoder(pyramid, targets)

    def encode(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The encoder's three maps before and after fusion."""
        check_size(*images.shape[-2:])
        return self.encoder(self.backbone(images))

    def detect(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The best Q query-class pairs, with no NMS: xyxy boxes in 0..1 (B, Q, 4), scores and labels (B, Q)."""
        out, K = self(images), len(self.classes)
        scores, pair = out.logits.sigmoid().flatten(1).topk(out.logits.shape[1])
        boxes = out.boxes.gather(1, (pair // K)[..., None].expand(-1, -1, 4))
        return to_xyxy(boxes).clamp(0, 1), scores, pair % K

    def train(self, mode: bool = True) -> Self:
        """As usual, but a norm that `freeze_norms` has frozen keeps its statistics."""
        super().train(mode)
        self.update_statistics(mode)
        return self

    def update_statistics(self, mode: bool) -> None:
        """Whether norms go by each batch and learn its statistics, or go by those that they have."""
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.training = mode and module.weight.requires_grad

    def freeze_norms(self, part: nn.Module) -> None:
        for module in part.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.requires_grad_(False).eval()

    def fuse(self) -> Self:
        """Fold norms and RepVGG branches into their kernels for good. For inference only."""
        for module in self.modules():
            if isinstance(module, ConvNorm) and module.conv.bias is None:
                module.fuse()
        return self.eval().requires_grad_(False)

    def description(self) -> dict[str, Any]:
        """The constructor's arguments as plain values, to save beside the weights."""
        network = {"spec": asdict(self.spec), "classes": self.classes, "size": list(self.size), "eps": self.eps}
        return network | {"tile": self.tile, "threshold": self.threshold}

    @classmethod
    def from_pretrained(
        cls, name_or_file: str | Path, classes: Sequence[str] | None = None, spec: Spec | str | None = None
    ) -> Self:
        """Load a size's COCO weights ("r50"), a Hub id, a folder or a file.

        With `classes`, heads keep the rows of the names that the weights know, and start the rest afresh.
        A file that holds only a backbone needs both `classes` and `spec`.
        """
        return cls.from_weights(weights.read(str(name_or_file)), classes, spec)

    @classmethod
    def from_weights(
        cls, found: weights.Weights, classes: Sequence[str] | None = None, spec: Spec | str | None = None
    ) -> Self:
        """`from_pretrained`, for a file that has been read already."""
        spec = SPECS[spec] if isinstance(spec, str) else spec or found.spec
        classes = classes or found.classes
        if spec is None or not classes:
            raise ValueError(f"{found.name} holds only a backbone: give `spec` and `classes` too")
        model = cls(spec, classes, found.size, found.eps, found.tile, found.threshold)
        model.load_state_dict(found.fill(model.state_dict(), model.classes))
        return model


def model_name(found: weights.Weights) -> str:
    """The size that these weights are for."""
    for name, spec in SPECS.items():
        if found.spec:
            fits = spec.backbone == found.spec.backbone
        else:  # a backbone alone
            with torch.device("meta"):
                ours = make_backbone(spec.backbone).state_dict(prefix="backbone.")
            shapes = {key: value.shape for key, value in ours.items() if value.is_floating_point()}
            fits = shapes == {key: value.shape for key, value in found.state.items()}
        if fits:
            return name
    raise ValueError(f"{found.name} does not fit any of the sizes {', '.join(SPECS)}")
