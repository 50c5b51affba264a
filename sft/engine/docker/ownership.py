"""Root in a container would leave files that the user who started it cannot delete."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sft.engine.docker.trainer import in_container


@contextmanager
def handed_back(folder: Path) -> Iterator[None]:
    """Afterwards, what root wrote in `folder` belongs to whoever owns the place where it was made."""
    folder = folder.resolve()
    made = [parent for parent in folder.parents if not parent.exists()]
    places = [folder] if folder.exists() else []
    owners = [place.stat() for place in [*places, folder.parents[len(made)]]] if folder.parents else []
    owner = next((found for found in owners if found.st_uid), None)
    try:
        yield
    finally:
        if owner and os.geteuid() == 0 and in_container():
            within = [Path(root, name) for root, folders, files in os.walk(folder) for name in [*folders, *files]]
            for path in [*made, folder, *within]:
                with suppress(OSError):  # Some network file systems have no owners to change.
                    if path.lstat().st_uid == 0:
                        os.lchown(path, owner.st_uid, owner.st_gid)
