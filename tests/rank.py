"""train.py as the tests launch it under torchrun: each process also saves its own final state."""

import os
import sys
from dataclasses import replace
from functools import partial

import torch

import train
from rtdetr import SPECS

if sys.argv[1] == "fixed":  # random draws that do not depend on the batch, and no rounding to bfloat16
    torch.rand = lambda *shape, **options: torch.full(shape, 0.4, **options)
    torch.rand_like = lambda x, **options: torch.full_like(x, 0.4, **options)
    train.has_bfloat16 = lambda device: False
if "--compile" in sys.argv:  # traced, but without the minutes of generating kernels
    torch.compile = partial(torch.compile, backend="aot_eager")
    SPECS["nano"] = replace(SPECS["nano"], layers=1)

models, make_step = [], train.make_step
train.make_step = lambda model, optimizer: models.append(model) or make_step(model, optimizer)
train.main(sys.argv[2:])
(model,) = models
torch.save([model.state_dict(), model.ema.teacher.state_dict()], f"{model.cfg.out}/rank{os.environ['RANK']}.pt")
