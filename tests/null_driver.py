"""Run by test_capture.py on a CUDA driver whose kernels do nothing, so that every value reads as 0.

Trains, resumes, scores and detects. Prints the launches of each step, the whole loop included, and of each detection.
"""

import ctypes
import json
import sys

import numpy as np
import torch

import eval as evaluate
import train
from rtdetr import RTDETR
from ssrt.predict import Detector
from ssrt.run import cost, log, run
from ssrt.system import capture

log.PATIENCE = float("inf")  # every step reads as not finite
fault, counts, record = sys.argv[1], [], run.Run.record
if fault == "none":
    cost.WORTH_IT = 3
if fault == "mismatch":
    capture.agree = lambda ours, theirs: False
if fault == "wait":  # as an idea that reads a value on the host would
    encode = RTDETR.encode
    RTDETR.encode = lambda self, images: [images.sum().item(), encode(self, images)][1]
if fault == "compiler":

    def no_compiler(*arguments, **options):
        raise RuntimeError("Failed to find C compiler")

    torch.compile = no_compiler


def launches():
    return sum(ctypes.c_long.in_dll(ctypes.CDLL(None), name).value for name in ("launches", "library_calls"))


def counted(self, *step):
    counts.append(launches())
    record(self, *step)


run.Run.record = counted
out = train.main(sys.argv[2:])
steps = np.diff(counts).tolist()
print("resuming")
train.main([*sys.argv[2:], "--resume", "--steps", str(len(counts) + 1)])
evaluate.main([str(out / "last.pt"), "--data", sys.argv[sys.argv.index("--tgt") + 1]])
print("detecting")
detector, counts = Detector(out / "last.pt"), [launches()]
for _ in range(3):
    detector(np.zeros((64, 96, 3), np.uint8))
    counts.append(launches())
print(json.dumps([steps, np.diff(counts).tolist()]))
