"""The sizes of RT-DETR."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Spec:
    """Everything that decides the architecture, bar the classes. The defaults are RT-DETR-R50."""

    backbone: str = "resnet50d"
    encoder_dim: int = 256
    encoder_ffn: int = 1024
    expansion: float = 1.0  # a fusion block's hidden width over encoder_dim
    rep_blocks: int = 3  # per fusion block
    dim: int = 256  # the decoder's width, D
    ffn: int = 1024
    heads: int = 8
    layers: int = 6
    queries: int = 300
    denoising: int = 100  # S: each slot holds a positive and a negative query


SPECS = {
    "r18": Spec("resnet18d", expansion=0.5, layers=3),
    "r34": Spec("resnet34d", expansion=0.5, layers=4),
    "r50": Spec("resnet50d"),
    "r101": Spec("resnet101d", encoder_dim=384, encoder_ffn=2048),
    "l": Spec("hgnetv2_l"),
    "x": Spec("hgnetv2_x", encoder_dim=384, encoder_ffn=2048),
    # Ours: `tiny` learns from photographs on a CPU; `nano` is for the demo and the tests.
    "tiny": Spec("resnet18", 128, 512, 0.5, 1, dim=128, ffn=512, heads=4, layers=3, queries=100, denoising=40),
    "nano": Spec("resnet10", 64, 128, 0.5, 1, dim=64, ffn=128, heads=2, layers=2, queries=30, denoising=12),
    # Labellers, on a frozen DINOv2: the small one under tiny's encoder and decoder, the others under R50's.
    "dino-s": Spec("dinov2_small", 128, 512, 0.5, 1, dim=128, ffn=512, heads=4, layers=3, queries=100, denoising=40),
    "dino-b": Spec("dinov2_base"),
    "dino-l": Spec("dinov2_large"),
}


def check_size(height: int, width: int) -> None:
    if height % 32 or width % 32 or min(height, width) < 32:
        raise ValueError(f"height and width must be positive multiples of 32, not {height}x{width}")
