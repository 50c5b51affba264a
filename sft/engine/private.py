"""The folder that ties an engine to its owner: nobody else can enter it, and its lock is the engine's lease."""

import fcntl
import os
import shutil
import tempfile
from pathlib import Path

from sft.engine.inside import guard


class PrivateFolder:
    def __init__(self, parent: Path) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="sft-", dir=parent))
        self._lock = (self.path / guard.LOCK).open("w")
        fcntl.lockf(self._lock, fcntl.LOCK_EX)  # Unlike flock, forked data loaders do not inherit it.
        self._descriptor: int | None = os.open(self.path, os.O_RDONLY)
        self.shortcut = Path(f"/proc/self/fd/{self._descriptor}")
        """This process's other name for the folder. A socket's path can have at most 107 bytes."""

    def release(self) -> None:
        """The guard ends the engine when this happens, as it does when this process dies."""
        self._lock.close()

    def close(self) -> None:
        self.release()
        shutil.rmtree(self.path, ignore_errors=True)
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None
