"""Which code this is, for a run to record."""

import json
import shutil
import subprocess
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from .. import __version__


@cache  # the checkout may move on while a run is going
def provenance() -> dict[str, str | None]:
    """The package's version, and its commit if it runs from a checkout or was installed from one's URL."""
    root, commit = Path(__file__).parents[2], None
    if (root / ".git").exists() and shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip() or None
    for installed in distributions(name="ssrt-detr", path=[str(root)]):  # PEP 610
        commit = json.loads(installed.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id")
    return {"version": __version__, "commit": commit}
