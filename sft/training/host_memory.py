"""How much RAM this process may take."""

from contextlib import suppress
from pathlib import Path

import psutil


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
