"""Whether a checkpoint is whole. Ours appear whole or not at all, but a copy from a dying machine may not be."""

import json
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

_TORCH_FILES = ["optimizer.pt", "scheduler.pt", "rng_state.pth"]


def has_weights(checkpoint: Path) -> bool:
    index = checkpoint / "model.safetensors.index.json"
    adapter = any(checkpoint.glob("adapter_*"))
    try:
        json.loads((checkpoint / ("adapter_config.json" if adapter else "config.json")).read_bytes())
        single = "adapter_model.safetensors" if adapter else "model.safetensors"
        for name in set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else [single]:
            with safe_open(checkpoint / name, "numpy"):  # It compares the file's size with its header.
                pass
    except (FileNotFoundError, NotADirectoryError, ValueError, SafetensorError):
        return False
    return True


def is_resumable(checkpoint: Path) -> bool:
    """Trainer would go on without an optimizer or a random state, and not say so."""
    try:
        json.loads((checkpoint / "trainer_state.json").read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    # torch's files are zip archives, whose directory is their last bytes.
    return all(zipfile.is_zipfile(checkpoint / name) for name in _TORCH_FILES) and has_weights(checkpoint)
