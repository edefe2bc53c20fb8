"""Adapt someone else's detector, the first DETR from Transformers, with six files copied from ssrt/.

    python examples/adapt_transformers.py --src IMAGES --labels COCO.json --tgt IMAGES --out runs/detr

Copy this file beside cap.py, ema.py, matcher.py, prototypes.py, quota.py and style.py; it needs nothing
else from this project. The source's class names must be among the model's. Shapes are named as in those files.
"""

import argparse
import random
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.datasets import CocoDetection
from torchvision.ops import box_convert, generalized_box_iou
from torchvision.transforms.functional import normalize, to_tensor
from transformers import DetrForObjectDetection

sys.path.append(str(Path(__file__).parents[1] / "ssrt"))  # in the checkout, the originals stand in for the copies

from cap import CAP, View
from ema import EMA, momentum
from matcher import domain_aware_cost
from prototypes import Prototypes
from quota import Quota
from style import translate

Truth = list[dict[str, Tensor]]  # for each image, its "class_labels" and cxcywh "boxes"


def run(model: Any, images: Tensor, truth: Truth | None = None) -> Any:
    return model(pixel_values=normalize(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), labels=truth)


@torch.no_grad()
def matching_cost(out: Any, boxes: Tensor, labels: Tensor) -> Tensor:
    """DETR's own, for padded labels: (B, Q, M)."""
    probability = out.logits.softmax(-1).take_along_dim(labels[:, None], -1)
    giou = torch.vmap(generalized_box_iou)(*(box_convert(x, "cxcywh", "xyxy") for x in (out.pred_boxes, boxes)))
    return (1 - probability) + 5 * torch.cdist(out.pred_boxes, boxes, p=1) + 2 * (1 - giou)


def assign(cost: Tensor, mask: Tensor) -> Tensor:
    """(B, Q, M), (B, M) -> each box's query (B, M), which is 0 in padding."""
    match = torch.zeros_like(mask, dtype=torch.int64)
    for i, real in enumerate(mask):
        match[i, real] = torch.from_numpy(linear_sum_assignment(cost[i][:, real].T.cpu())[1]).to(mask.device)
    return match


class Adaptation:
    def __init__(self, student: Any, counts: Tensor, images: int) -> None:
        """`student` is already trained on the source, whose `images` have `counts` (K,) boxes."""
        self.student, self.ema, device = student.train(), EMA(student), student.device
        self.cap = CAP(counts, tau_q=Quota(0.7 * counts / images)).to(device)
        self.prototypes = Prototypes(len(counts), student.config.d_model).to(device)

    def source_loss(self, source: Tensor, truth: Truth, target: Tensor) -> Tensor:
        """Real, and in the target's style. Prototypes follow the queries that are matched to true boxes."""
        out = run(self.student, source, truth)
        boxes = pad_sequence([image["boxes"] for image in truth], batch_first=True)
        labels = pad_sequence([image["class_labels"] for image in truth], batch_first=True)
        mask = boxes[..., 2] > 0
        image, query = torch.arange(len(mask))[:, None], assign(matching_cost(out, boxes, labels), mask)
        scores = out.logits.softmax(-1)[image, query, labels]
        self.prototypes.update(out.last_hidden_state[image, query], labels, scores, mask)
        return out.loss + run(self.student, translate(source, target), truth).loss

    def target_loss(self, target: Tensor, source: Tensor, t: float) -> tuple[Tensor, Tensor]:
        """The loss, and the classes of the pseudo-labels."""
        with torch.no_grad():
            seen = [run(self.ema.teacher, view) for view in (target, translate(target, source))]
        real, fake = (View(x.logits, x.pred_boxes, x.last_hidden_state) for x in seen)
        pseudo = self.cap(real, fake, self.prototypes.vectors, slots=50, level=self.prototypes.level)

        # DAM. DETR's queries are learnt, so query i is the same in both models.
        out = run(self.student, target)
        standard, queries = matching_cost(out, pseudo.boxes, pseudo.labels), out.last_hidden_state
        cost = domain_aware_cost(standard[None], pseudo.mask, queries[None], real.queries[None], torch.tensor(t))
        query = assign(cost[0], pseudo.mask)

        # Classes alone. A matched query learns its label; the others keep the teacher's doubts.
        goal, (image, slot) = real.logits.softmax(-1), pseudo.mask.nonzero().T
        goal[image, query[image, slot]] = F.one_hot(pseudo.labels[image, slot], goal.shape[-1]).float()
        return F.cross_entropy(out.logits.transpose(1, 2), goal.transpose(1, 2)), pseudo.labels[pseudo.mask]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("--src", "--labels", "--tgt", "--out"):
        parser.add_argument(name, type=Path, required=True)
    for name, default in {"--steps": 1000, "--size": 512, "--batch-size": 2}.items():
        parser.add_argument(name, type=int, default=default)
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"{args.out} exists: choose another --out")
    random.seed(0)
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    student = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").to(device)

    sources = CocoDetection(args.src, args.labels)
    targets = sorted(file for file in args.tgt.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if unknown := [c["name"] for c in sources.coco.cats.values() if c["name"] not in student.config.label2id]:
        parser.error(f"the model has no class {unknown[0]!r}")
    number = {id: student.config.label2id[c["name"]] for id, c in sources.coco.cats.items()}
    classes = torch.tensor([number[box["category_id"]] for box in sources.coco.anns.values()])
    adaptation = Adaptation(student, classes.bincount(minlength=student.config.num_labels), len(sources))

    def pixels(images: list[Image.Image]) -> Tensor:
        return torch.stack([to_tensor(x.convert("RGB").resize((args.size, args.size))) for x in images]).to(device)

    def as_truth(image: Image.Image, objects: list[dict[str, Any]]) -> dict[str, Tensor]:
        boxes = torch.tensor([box["bbox"] for box in objects]).view(-1, 4) / torch.tensor(2 * image.size)
        labels = torch.tensor([number[box["category_id"]] for box in objects], dtype=torch.int64)
        return {"class_labels": labels.to(device), "boxes": box_convert(boxes, "xywh", "cxcywh").to(device)}

    optimizer = torch.optim.AdamW(student.parameters(), 1e-5)
    for step in range(args.steps):
        drawn = random.choices(sources, k=args.batch_size)
        source, truth = pixels([image for image, _ in drawn]), [as_truth(*pair) for pair in drawn]
        target = pixels([Image.open(file) for file in random.choices(targets, k=args.batch_size)])
        on_source = adaptation.source_loss(source, truth, target)
        on_target, labels = adaptation.target_loss(target, source, t=step / args.steps)
        optimizer.zero_grad()
        (on_source + on_target).backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 0.1)
        optimizer.step()
        adaptation.ema.update(momentum(step, memory=args.steps / 8))
        names = [student.config.id2label[label] for label in labels.tolist()]
        print(f"step {step + 1}: source {on_source:.2f}, target {on_target:.2f}, pseudo-labels {names}")
    adaptation.ema.teacher.save_pretrained(args.out)


if __name__ == "__main__":
    main()
