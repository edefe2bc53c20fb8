"""A run's folder: whether it holds a run, somebody else's files, or nothing that matters."""

import json
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..config import Config
from ..system.files import atomic, check_outputs
from ..system.version import provenance

FILES = ("config.json", "metrics.jsonl", "last.pt", "burn-in.pt", "curves.png", "pseudo-labels.jpg", "fake-views.jpg")


def written_settings(out: Path) -> dict[str, Any] | None:
    """The config.json of the run in `out`. If there is no run, none of its files' names may be taken."""
    try:
        written = json.loads((out / "config.json").read_bytes())
    except OSError, ValueError:
        written = None
    if isinstance(written, dict) and {"method", "src", "burn_in"} <= written.keys():
        return written
    check_outputs(out / name for name in FILES)
    return None


def has_checkpoint(out: Path) -> bool:
    """A run without one has produced nothing, so another may take its place."""
    return (out / "last.pt").exists() or (out / "burn-in.pt").exists()


def claim(cfg: Config) -> AbstractContextManager[Any]:
    """Writes config.json, and returns the lock that keeps other runs out until it is left."""
    out = Path(cfg.out)
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / ".lock", timeout=0).acquire()
    except Timeout as error:
        raise FileExistsError(f"another process is training in {out}") from error
    settings = asdict(cfg) | provenance()
    if has_checkpoint(out):
        if not cfg.resume:
            raise FileExistsError(f"another run has just taken {out}: choose another --out")
        settings = (written_settings(out) or settings) | {"steps": cfg.steps}  # which a resumed run may raise
    with atomic(out / "config.json") as stream:
        stream.write(json.dumps(settings, indent=1).encode())
    return lock
