"""Run by test_capture.py on a CUDA driver whose kernels do nothing, so that every value reads as 0.

Prints the launches of each step, the whole loop included.
"""

import ctypes
import json
import sys

import train
from ssrt.run import log, run
from ssrt.system import capture

log.PATIENCE = float("inf")  # every step reads as not finite
fault, counts, record = sys.argv[1], [], run.Run.record
if fault == "mismatch":
    capture.agree = lambda ours, theirs: False
if fault == "wait":  # as an idea that reads a value on the host would
    follow = train.SSRT.follow_source
    train.SSRT.follow_source = lambda self, out, *more: [out.logits.sum().item(), follow(self, out, *more)]


def counted(self, *step):
    counts.append(sum(ctypes.c_long.in_dll(ctypes.CDLL(None), name).value for name in ("launches", "library_calls")))
    record(self, *step)


run.Run.record = counted
train.main(sys.argv[2:])
print(json.dumps([after - before for before, after in zip([0, *counts], counts, strict=False)]))
