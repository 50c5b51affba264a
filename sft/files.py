"""Atomic writes: a reader, or a run resumed after a crash, never sees a partly written file or folder."""

import errno
import json
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from sft.errors import InputError

PARTIAL = ".partial-"


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False, default=str) + "\n")


def write_text(path: Path, text: str) -> None:
    with staged(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write a file or folder to. It is flushed and renamed to `path` when the block ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(PARTIAL + path.name)
    _delete(partial)
    try:
        yield partial
        written = [*partial.rglob("*"), partial]
        apply_umask(filter(Path.is_file, written), path.parent)
        for each in written:
            _fsync(each)
        if path.is_dir():
            remove_folder(path)
        partial.replace(path)
        _fsync(path.parent)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):  # A failed write names no file.
            error.filename = str(path)
        raise
    finally:
        _delete(partial)


def is_on_local_disk(path: Path) -> bool:
    """Network and FUSE file systems have no device of their own. Nor have a few local ones."""
    return os.major(path.stat().st_dev) != 0


def flush_so_far(folder: Path) -> None:
    """For files that other threads are still writing, and may rename."""
    for path in list(folder.iterdir()):
        with suppress(FileNotFoundError):
            _fsync(path)


def new_file_mode(folder: Path) -> int:
    """The mode that a file made in `folder` gets. Reading the umask means changing it, for every thread."""
    probe = folder / f"{PARTIAL}{uuid4().hex}"
    probe.touch()
    try:
        return stat.S_IMODE(probe.stat().st_mode)
    finally:
        probe.unlink()


def apply_umask(paths: Iterable[Path], folder: Path) -> None:
    """Give files the mode of a new one in `folder`. safetensors writes files that only their owner can read."""
    mode = new_file_mode(folder)
    for path in paths:
        with suppress(OSError):  # Not every file system has modes, and a hard link may have another owner.
            path.chmod(mode)


def remove_folder(folder: Path) -> None:
    """Delete a folder without ever leaving half of it under its name."""
    to_delete = folder.with_name(f"{PARTIAL}old-{folder.name}")
    _delete(to_delete)
    _delete(folder.rename(to_delete))


def remove_partial(folder: Path) -> None:
    """Delete what a killed process left half-written."""
    for path in list(folder.glob(f"{PARTIAL}*")):
        _delete(path)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)


def job_file_of(path: Path) -> Path:
    """The hidden file that names the `generate` job whose output `path` is."""
    return path.with_name(f".{path.name}.sft")


def check_writable(output: str | Path) -> Path:
    """Call this before the work that fills `output`. It also refuses a folder, which `staged` would replace."""
    path = Path(output).absolute()
    if path.exists() and not path.is_file():
        raise InputError(f"--output {output} is not a file. Name one.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write to {path.parent}. Make that folder, or change --output.")
    return path
