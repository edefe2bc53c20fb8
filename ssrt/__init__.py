"""Domain adaptation for RT-DETR. Start reading at train.py; shapes are named as in `rtdetr`."""

__version__ = "0.2.0"
