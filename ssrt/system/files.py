"""Writing a file whole or not at all, and never over one that is not ours; and the cache folder."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """After a kill or a full disk, `path` holds either its old contents or its new ones."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ssrt")
    folder = Path(os.environ.get("SSRT_CACHE") or default)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]


def stamp(paths: Iterable[str]) -> str:
    """Changes if one of these files or folders is written, replaced, removed or made."""

    def state(path: str) -> tuple[int, int, int] | None:
        try:
            status = os.stat(path)  # noqa: PTH116 (a Path for each of 100,000 files would take longer than this)
        except FileNotFoundError, NotADirectoryError:
            return None
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return digest([state(path) for path in paths])


def receipt(path: Path) -> Path:
    """Where we note the state in which we left an output."""
    return cache_folder() / f"wrote-{digest(str(path.resolve()))}"


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[str | Path | None] = ()) -> None:
    """The guard of every command: an output may replace only what we wrote there ourselves, and nobody has changed.

    Call it before the slow work, and write through `output`.
    """
    taken = {Path(path).resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise FileExistsError(
                f"{path} is named twice, and would be overwritten: choose another name for the output"
            )
        taken.add(path.resolve())
        ours = receipt(path).exists() and receipt(path).read_text() == stamp([str(path)])
        if path.is_dir() or (path.is_file() and path.stat().st_size and not ours):
            raise FileExistsError(f"{path} exists, and is not an output of ours: choose another name, or delete it")


@contextmanager
def output(path: Path) -> Iterator[BinaryIO]:
    """A command's result: guarded, written whole, and noted as ours."""
    check_outputs([path])
    if path.exists() and not path.is_file():  # such as /dev/stdout
        with path.open("wb") as stream:
            yield stream
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path.resolve()) as stream:
        yield stream
    receipt(path).write_text(stamp([str(path)]))


def write_json(path: Path, value: object, indent: int | None = 1) -> None:
    with output(path) as stream:
        stream.write(json.dumps(value, indent=indent).encode())
