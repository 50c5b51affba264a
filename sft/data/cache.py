"""Folders of tokenized rows, kept beside Hugging Face's other caches."""

import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import cached_assets_path

logger = logging.getLogger(__name__)

MOST_KEPT = 8


def cached(key: str, fill: Callable[[Path], None]) -> Path | None:
    """The folder for `key`, if there can be one. `fill` writes a new one, which appears whole or not at all."""
    try:
        root = cached_assets_path("sft", "tokens")
        if (root / key).is_dir():
            logger.info("The rows were tokenized before; reading %s.", root / key)
            os.utime(root / key)
            return root / key
        partial = Path(tempfile.mkdtemp(".partial", dir=root))
    except OSError as error:
        logger.warning("The tokens are not kept for the next run (%s). Point HF_HOME at a writable folder.", error)
        return None
    try:
        fill(partial)
        with suppress(OSError):  # Another process was quicker, with the same content.
            partial.rename(root / key)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    with suppress(FileNotFoundError):  # Another process is clearing up too.
        for old in sorted(root.iterdir(), key=lambda folder: folder.stat().st_mtime)[:-MOST_KEPT]:
            shutil.rmtree(old, ignore_errors=True)
    return root / key
