"""Charts. These need matplotlib."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from ..data.images import SIGNATURE
from ..system.files import output
from .metrics import Scores

plain_text = rc_context({"text.parse_math": False})  # a class may have $ in its name


@plain_text
def curves(rows: list[dict[str, Any]], stream: BinaryIO) -> None:
    """A panel for each kind of value in metrics.jsonl, and the latest pseudo-label funnel."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    panels = {
        "losses": [key for key in keys if key.startswith("loss_")],
        "teacher on the target's val split (%)": [key for key in keys if key in ("map50", "map")],
        "pseudo-labels an image": [key for key in keys if key == "labels_per_image"],
        "pseudo-label health": [key for key in keys if key in ("quality", "agreement", "dam_changed", "label_size")],
        "discriminators (0.5 is fooled)": [key for key in keys if key.startswith("accuracy_")],
    }
    drawn = {"step", "skipped", "seconds", "loss", *(name for names in panels.values() for name in names)}
    panels["other statistics"] = [
        key for key in keys if key not in drawn and any(isinstance(row.get(key), float) for row in rows)
    ]
    panels = {title: names for title, names in panels.items() if names}
    funnel = next((row["funnel"] for row in reversed(rows) if "funnel" in row), None)
    count = max(1, len(panels) + bool(funnel))
    columns, lines = min(3, count), -(-count // 3)
    figure = Figure((4.5 * columns, 3.4 * lines), layout="constrained")
    for i, (title, names) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, columns, i, title=title, xlabel="step")
        for name in names:
            axes.plot(
                *zip(*((row["step"], row[name]) for row in rows if name in row), strict=True), ".-", label=name, ms=3
            )
        axes.set_ylim(bottom=0)
        axes.legend()
    if funnel:
        axes = figure.add_subplot(lines, columns, count, title="labels an image after each stage")
        classes = sorted(funnel["kept"], key=funnel["kept"].get)[-20:]
        for i, (stage, counts) in enumerate(funnel.items()):
            axes.barh(np.arange(len(classes)) - i / 5, [counts[name] for name in classes], 0.2, label=stage)
        axes.set_yticks(np.arange(len(classes)) - (len(funnel) - 1) / 10, classes)
        axes.legend()
    figure.savefig(stream, format="png", dpi=90)


@plain_text
def precision_recall(rows: dict[str, Scores], file: Path) -> None:
    figure = Figure((5.5 * len(rows), 4.5), layout="constrained")
    for i, (title, scores) in enumerate(rows.items(), 1):
        axes = figure.add_subplot(1, len(rows), i, title=title, xlabel="recall (%)", ylabel="precision at IoU 0.5 (%)")
        lines = [axes.plot(np.arange(101), curve)[0] for curve in scores.precision.values()]
        axes.legend(lines, [f"{name} {ap:.1f}" for name, ap in scores.ap50.items()])
    format = file.suffix[1:].lower() or "png"
    with output(file) as stream:
        figure.savefig(stream, format=format, dpi=100, metadata={"comment": SIGNATURE} if format == "png" else None)
