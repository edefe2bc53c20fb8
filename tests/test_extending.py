"""The layout keeps its promises: imports run one way, and docs/extending.md works as written."""

import ast
import json
import re
import shutil
import subprocess
import sys
from importlib.util import resolve_name

from conftest import ROOT
from helpers import flags

import train


def test_imports_run_one_way():
    """Commands, which are the __main__ files, stand above all of it."""
    order = ["run", "scoring", "data", "system"]
    for file in [*ROOT.glob("ssrt/*/*.py"), *ROOT.glob("rtdetr/*.py")]:
        package = ".".join(file.relative_to(ROOT).parts[:-1])
        nodes = [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)]
        modules = [resolve_name("." * node.level + (node.module or ""), package) for node in nodes]
        used = {module.split(".")[1] for module in modules if module.startswith("ssrt.")}
        here = file.parent.name
        if here == "rtdetr":
            assert not used, file
        elif here in order and file.name != "__main__.py":
            assert used.isdisjoint(order[: order.index(here)]), file
            assert here not in ("data", "system") or used <= {"data", "system"}, file


def test_the_walk_through(pair, tmp_path):
    for name in ("ssrt", "rtdetr"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "train.py", tmp_path)
    blocks = re.findall(r"```(python|diff)\n# (\S+)\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    assert len(blocks) == 3
    for kind, name, text in blocks:
        if kind == "diff":
            changes, text = re.findall(r"(?m)^ (.*\n)((?:\+.*\n)+)", text), (tmp_path / name).read_text()
            for anchor, added in changes:
                assert text.count(anchor) == 1
                text = text.replace(anchor, anchor + re.sub(r"(?m)^\+", "", added))
        (tmp_path / name).write_text(text)

    train.main(flags(*pair, tmp_path / "before", "--method", "source"))
    more = ["--method", "source", "--presence", "--start-from", tmp_path / "before/burn-in.pt", "--compile"]
    traced = "import sys, torch, train; torch.compiler.set_stance(force_backend='eager'); train.main(sys.argv[1:])"
    subprocess.run([sys.executable, "-c", traced, *flags(*pair, tmp_path / "after", *more)], cwd=tmp_path, check=True)
    row = json.loads((tmp_path / "after/metrics.jsonl").read_text().splitlines()[-1])
    assert row["loss_presence"] > 0 and 0 <= row["presence_right"] <= 1
