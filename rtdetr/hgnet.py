"""HGNetv2, the backbone of RT-DETR-L and -X."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import ConvNorm

HGNETS = {  # the stem's channels; per stage its hidden channels, output channels and blocks
    "hgnetv2_l": (48, ((48, 128, 1), (96, 512, 1), (192, 1024, 3), (384, 2048, 1))),
    "hgnetv2_x": (64, ((64, 128, 1), (128, 512, 2), (256, 1024, 5), (512, 2048, 2))),
}


class Stem(nn.Module):
    def __init__(self, cout: int) -> None:
        super().__init__()
        self.stem1 = ConvNorm(3, 32, 3, 2, F.relu_)
        self.stem2a = ConvNorm(32, 16, 2, act=F.relu_)
        self.stem2b = ConvNorm(16, 32, 2, act=F.relu_)
        self.stem3 = ConvNorm(64, 32, 3, 2, F.relu_)
        self.stem4 = ConvNorm(32, cout, act=F.relu_)

    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(self.stem1(x), (0, 1, 0, 1))  # 2x2 windows keep the size when padded on one side
        convolved = self.stem2b(F.pad(self.stem2a(x), (0, 1, 0, 1)))
        return self.stem4(self.stem3(torch.cat([F.max_pool2d(x, 2, 1), convolved], 1)))


class Block(nn.Module):
    """Six layers in a chain, whose outputs are all concatenated and mixed."""

    def __init__(self, cin: int, mid: int, cout: int, light: bool, residual: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(ConvNorm(c, mid), ConvNorm(mid, mid, 5, act=F.relu_, groups=mid))
            if light
            else ConvNorm(c, mid, 3, act=F.relu_)
            for c in [cin] + 5 * [mid]
        )
        self.squeeze = ConvNorm(cin + 6 * mid, cout // 2, act=F.relu_)
        self.excite = ConvNorm(cout // 2, cout, act=F.relu_)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        chain = [x]
        for layer in self.layers:
            chain.append(layer(chain[-1]))
        y = self.excite(self.squeeze(torch.cat(chain, 1)))
        return x + y if self.residual else y


def hgnet(name: str) -> tuple[nn.Module, list[nn.Module], list[int]]:
    """The stem, the four stages, and each stage's channels."""
    cin, shapes = HGNETS[name]
    stem = Stem(cin)
    stages: list[nn.Module] = []
    for i, (mid, cout, depth) in enumerate(shapes):
        downsample = ConvNorm(cin, cin, 3, 2, groups=cin) if i else nn.Identity()
        blocks = nn.Sequential(*(Block(cout if j else cin, mid, cout, i >= 2, j > 0) for j in range(depth)))
        stages.append(nn.Sequential(OrderedDict(downsample=downsample, blocks=blocks)))
        cin = cout
    return stem, stages, [cout for _, cout, _ in shapes]
