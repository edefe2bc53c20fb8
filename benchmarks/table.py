"""The table and the plot of adaptation.py's grids, with a column for each."""

import json
import statistics
from pathlib import Path
from typing import NamedTuple

BASELINES = ("source", "source-strong")  # a gain is over the better of these


class Cell(NamedTuple):
    """One row of one grid, with a value for each seed."""

    scores: list[float]  # mAP@0.5
    minutes: list[float]  # of training after the burn-in


Grid = dict[str, Cell]


def read(folder: Path, rows: list[str], split: str) -> Grid:
    """Whichever of these rows have been scored."""
    grid: Grid = {}
    for row in rows:
        for file in sorted(folder.glob(f"{row}-[0-9]*/{split}.json")):
            log = map(json.loads, file.with_name("metrics.jsonl").read_text().splitlines())
            burn_in = json.loads(file.with_name("config.json").read_text())["burn_in"]
            cell = grid.setdefault(row, Cell([], []))
            cell.scores.append(json.loads(file.read_text())["map50"])
            cell.minutes.append(sum(line.get("seconds", 0) for line in log if line["step"] > burn_in) / 60)
    if not grid:
        raise FileNotFoundError(f"no row in {folder} has been scored on {split}")
    return grid


def baseline(grid: Grid) -> float | None:
    return max((statistics.mean(grid[row].scores) for row in BASELINES if row in grid), default=None)


def entries(grid: Grid, row: str) -> list[str]:
    """The score, the gain and the time."""
    if row not in grid:
        return [""] * 3
    (scores, minutes), base = grid[row], baseline(grid)
    mean = statistics.mean(scores)
    spread = f" ± {statistics.stdev(scores):.1f} ({len(scores)})" if len(scores) > 1 else ""
    gain = "" if base is None or row in BASELINES else f"{mean - base:+.1f}"
    return [f"{mean:.1f}{spread}", gain, f"{statistics.mean(minutes):.0f}"]


def markdown(grids: dict[str, Grid], rows: list[str], published: dict[str, float]) -> str:
    head = ["Row", *(title for name in grids for title in (name, "gain", "min")), *["published"] * bool(published)]
    lines = [head, ["---"] * len(head)]
    for row in rows:
        cells = [entry for grid in grids.values() for entry in entries(grid, row)]
        if any(cells):
            lines.append([f"`{row}`", *cells, *[str(published.get(row, ""))] * bool(published)])
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def plot(grids: dict[str, Grid], rows: list[str], file: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in rows if any(row in grid for grid in grids.values())]
    figure = Figure((2 + 2.2 * len(grids), 1.3 + 0.26 * len(rows)), layout="constrained")
    figure.supxlabel("mAP@0.5, with a dot for each seed; the line is the better baseline", fontsize=10)
    panels = figure.subplots(1, len(grids), sharey=True, squeeze=False)[0]
    for axes, (name, grid) in zip(panels, grids.items(), strict=True):
        axes.set_title(name, parse_math=False)
        axes.grid(axis="y", color="0.92")
        if (base := baseline(grid)) is not None:
            axes.axvline(base, color="0.6")
        for row, cell in grid.items():
            axes.plot(cell.scores, [-rows.index(row)] * len(cell.scores), "o", color="C0", ms=5)
    panels[0].set_yticks(range(0, -len(rows), -1), rows)
    figure.savefig(file, dpi=90)
