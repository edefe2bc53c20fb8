"""Write a checkpoint's teacher as ONNX or as safetensors, by the suffix of --out."""

import json
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rtdetr import RTDETR
from rtdetr.boxes import repeats, to_cxcywh
from rtdetr.weights import FORMAT

from .config import parse_size
from .system.errors import Parser, plain_errors
from .system.files import check_outputs, output


class Deployed(nn.Module):
    def __init__(self, model: RTDETR) -> None:
        super().__init__()
        self.model = model.fuse()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Best first. A repeat of a better detection gets a score of 0, since no shape may depend on the data."""
        boxes, scores, labels = self.model.detect(images)
        scores, order = (scores * ~repeats(to_cxcywh(boxes))).topk(scores.shape[1])
        return boxes.gather(1, order[..., None].expand(-1, -1, 4)), scores, labels.gather(1, order)


def to_safetensors(model: RTDETR) -> bytes:
    from safetensors.torch import save

    header = json.dumps({"format": FORMAT, "detector": model.description()})
    return save({key: value.contiguous() for key, value in model.state_dict().items()}, {"rtdetr": header})


def to_onnx(model: RTDETR, size: tuple[int, int]) -> bytes:
    """images (batch, 3, H, W), RGB in 0..1 -> boxes (batch, Q, 4) xyxy in 0..1, scores and labels (batch, Q)."""
    import onnxruntime

    deployed = Deployed(model).eval()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            deployed,
            (torch.rand(2, 3, *size),),
            input_names=["images"],
            output_names=["boxes", "scores", "labels"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            opset_version=18,  # TensorRT runs opset 20's GridSample as nearest, without a word (its issue 4646)
            verbose=False,
        )
    assert program is not None
    for name in ("classes", "threshold", "tile"):
        program.model.metadata_props[name] = json.dumps(getattr(model, name))
    contents = program.model_proto.SerializeToString()

    # Check it, at a batch size that the exporter did not see.
    images = F.interpolate(torch.rand(3, 3, 16, 16, generator=torch.Generator().manual_seed(0)), size, mode="bilinear")
    session = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
    ours, theirs = (
        torch.from_numpy(np.dstack([np.asarray(x, np.float32) for x in outputs]))
        for outputs in (deployed(images), session.run(None, {"images": images.numpy()}))
    )
    # Near ties may reorder rows, or swap one of the last for another: so each finds its twin, and a few may have none.
    gap = torch.cdist(ours, theirs, p=float("inf")).amin(-1).quantile(0.9).item()
    if not gap < 1e-3:
        raise ValueError(f"onnxruntime's output is {gap:.2g} away from PyTorch's, so nothing was written")
    print(f"onnxruntime agrees with PyTorch to {gap:.1e}")
    return contents


def main(argv: list[str] | None = None) -> None:
    parser = Parser(prog="python -m ssrt.export", description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--out", required=True, type=Path, help="NAME.onnx or NAME.safetensors")
    parser.add_argument("--size", help="the ONNX input's size, N or HxW (default: the size that it was trained at)")
    parser.add_argument("--threshold", type=float, help="to store in place of the checkpoint's own")
    args = parser.parse_args(argv)
    if not 0 <= (args.threshold or 0) <= 1:
        parser.error("--threshold must lie in 0..1")
    if args.out.suffix not in (".onnx", ".safetensors"):
        parser.error("--out must end in .onnx or .safetensors")

    with plain_errors():
        check_outputs([args.out], inputs=[args.checkpoint])
        model = RTDETR.from_pretrained(args.checkpoint).eval()
        model.size = parse_size(args.size) if args.size else model.size
        model.threshold = model.threshold if args.threshold is None else args.threshold
        if model.tile and args.out.suffix == ".onnx":
            print(f"this model's input is one tile of {model.tile} px: cut frames as in ssrt/data/tiles.py")
        with output(args.out) as stream:
            stream.write(to_onnx(model, model.size) if args.out.suffix == ".onnx" else to_safetensors(model))
        print(f"wrote {args.out}, with a threshold of {model.threshold:.2f}")


if __name__ == "__main__":
    main()
