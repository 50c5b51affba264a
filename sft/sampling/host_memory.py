"""How much RAM this process may take, and pinned RAM, which the GPU copies to and from at the bus's full speed."""

import logging
import mmap
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from sft.runtime import run_in_background
from sft.sampling.fixed_memory import ALIGNMENT

logger = logging.getLogger(__name__)


def spare_ram() -> int:
    free, limit = psutil.virtual_memory().available, memory_limit(Path("/"))
    return free if limit is None else min(free, limit - psutil.Process().memory_info().rss)


def memory_limit(root: Path) -> int | None:
    """The tightest limit on this process's control group, or on one above it. /proc/meminfo shows the host's."""
    limits = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            group = Path(name.lstrip("/"))
            for level in [group, *group.parents]:
                with suppress(OSError, ValueError):  # No limit reads `max`.
                    limits.append(int((root / "sys/fs/cgroup" / controllers / level / file).read_text()))
    return min(limits, default=None)


def pinned_empty(size: int) -> torch.Tensor:
    """Exactly `size` bytes. torch's own would round up to a power of two."""
    # Locked pages cannot be swapped out, so where RAM is short it is better to copy more slowly.
    if size > 0.8 * spare_ram():
        logger.warning("RAM is short, so it is not pinned and swaps take longer.")
        return torch.empty(size, dtype=torch.uint8)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError, AttributeError):  # Huge pages are locked and freed in half the time, where there are any.
        pages.madvise(mmap.MADV_HUGEPAGE)
    host = torch.frombuffer(pages, dtype=torch.uint8).zero_()  # Touching them on all cores makes locking them quick.
    runtime: Any = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(host.data_ptr(), size, 0))
    storage = host.untyped_storage()
    weakref.finalize(host, lambda: runtime.cudaHostUnregister(storage.data_ptr())).atexit = False
    return host


class PinnedPool:
    """RAM that is pinned in the background, which takes seconds, and then handed out in pieces."""

    def __init__(self, size: int = 0) -> None:
        self._size, self._used = size, 0
        self._block = run_in_background("pinning", lambda: pinned_empty(size)) if size else None

    def wait(self) -> None:
        if self._block:
            self._block.result()

    def take(self, size: int) -> torch.Tensor | None:
        """None if too little is left. A piece has its own storage, so that saving it does not save the rest."""
        if self._block is None or not 0 < size <= self._size - self._used:
            return None
        start, self._used = self._used, self._used + size + -size % ALIGNMENT
        return torch.from_numpy(self._block.result().numpy()[start : start + size])
