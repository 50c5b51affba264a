"""How much RAM this process may still take."""

from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_LIMIT_FILES = ["memory.max", "memory/memory.limit_in_bytes"]


def spare_ram() -> int:
    """Under a container's limit, where there is one: the host's free memory says nothing about that."""
    texts = [path.read_text().strip() for name in _LIMIT_FILES if (path := _CGROUP / name).is_file()]
    process = psutil.Process()
    used = process.memory_info().rss
    return min([psutil.virtual_memory().available, *(int(text) - used for text in texts if text.isdigit())])
