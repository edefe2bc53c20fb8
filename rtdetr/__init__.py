"""RT-DETR (Zhao et al., CVPR 2024) in plain PyTorch. This folder works on its own.

Shapes throughout: B images, Q queries, K classes, M box slots per image, D channels, N encoder
tokens, L supervised layers (the encoder head, then every decoder layer), S denoising slots.
Boxes are (cx, cy, w, h) in 0..1 unless their name says otherwise.
"""

from .boxes import Targets
from .decoder import Output
from .doubts import Doubts
from .model import RTDETR
from .spec import SPECS, Spec

__all__ = ["RTDETR", "SPECS", "Doubts", "Output", "Spec", "Targets"]
