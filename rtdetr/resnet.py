"""ResNet-vd (He et al., "Bag of Tricks"), and the original ResNet for the small models."""

import torch.nn.functional as F
from torch import Tensor, nn

from .layers import ConvNorm

RESNETS = {  # blocks per stage, width of the first stage, bottleneck?, vd?
    "resnet10": ((1, 1, 1, 1), 16, False, False),
    "resnet18": ((2, 2, 2, 2), 64, False, False),
    "resnet18d": ((2, 2, 2, 2), 64, False, True),
    "resnet34d": ((3, 4, 6, 3), 64, False, True),
    "resnet50d": ((3, 4, 6, 3), 64, True, True),
    "resnet101d": ((3, 4, 23, 3), 64, True, True),
}


class Block(nn.Module):
    def __init__(self, cin: int, cout: int, stride: int, project: bool, bottleneck: bool, vd: bool) -> None:
        super().__init__()
        if bottleneck:
            mid = cout // 4
            convs = [ConvNorm(cin, mid, act=F.relu_), ConvNorm(mid, mid, 3, stride, F.relu_), ConvNorm(mid, cout)]
        else:
            convs = [ConvNorm(cin, cout, 3, stride, F.relu_), ConvNorm(cout, cout, 3)]
        self.convs = nn.Sequential(*convs)
        # vd averages before its shortcut, where a strided 1x1 would skip three pixels in four.
        self.pool = nn.AvgPool2d(2) if vd and stride == 2 else nn.Identity()
        self.shortcut = ConvNorm(cin, cout, 1, 1 if vd else stride) if project else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu_(self.convs(x) + self.shortcut(self.pool(x)))


def resnet(name: str) -> tuple[nn.Module, list[nn.Module], list[int]]:
    """The stem, the four stages, and each stage's channels."""
    depths, cin, bottleneck, vd = RESNETS[name]
    channels = [cin * 2**i * (4 if bottleneck else 1) for i in range(4)]
    shapes = [(3, 32, 3, 2), (32, 32, 3, 1), (32, cin, 3, 1)] if vd else [(3, cin, 7, 2)]
    stem = nn.Sequential(*(ConvNorm(*shape, F.relu_) for shape in shapes), nn.MaxPool2d(3, 2, 1))
    stages: list[nn.Module] = []
    for i, (depth, cout) in enumerate(zip(depths, channels, strict=True)):
        first = Block(cin, cout, 2 if i else 1, vd or i > 0, bottleneck, vd)
        stages.append(nn.Sequential(first, *(Block(cout, cout, 1, False, bottleneck, vd) for _ in range(depth - 1))))
        cin = cout
    return stem, stages, channels
