"""Writing `best/` from the best step's checkpoint, and proving that it is what was scored."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from peft import PeftModel

from sft.data.rendering import Renderer
from sft.errors import InputError
from sft.run import atomic
from sft.run.folder import RunFolder
from sft.run.selection import Selection
from sft.training.export import link_weights, write_description, write_weights
from sft.training.model import load_checkpoint
from sft.training.weights import weight_stream

logger = logging.getLogger(__name__)


def write_best(
    model: Any, renderer: Renderer, run: RunFolder, selection: Selection, inherited: Collection[int]
) -> None:
    """`inherited` are the steps that an earlier process saved, maybe on another device."""
    evaluations = run.evaluations()
    step = selection.best_step(evaluations)
    if step is None:
        return
    checkpoint, adapter = run.checkpoint(step), isinstance(model, PeftModel)
    with atomic.staged(run.best) as folder:
        write_description(model, renderer, folder)
        written = _write_loaded(model, checkpoint, folder) if adapter else link_weights(checkpoint, folder)
        scored = next(e.checksum for e in evaluations if e.step == step)
        if written != scored and not adapter and step in inherited:
            # A checkpoint that was saved in one precision may have been scored here in another.
            for link in folder.glob("model*.safetensors*"):
                link.unlink()
            written = _write_loaded(model, checkpoint, folder)
        if written != scored:
            if not adapter or step not in inherited:
                raise InputError(f"{checkpoint} has changed since it was scored. Restore it.")
            logger.warning("best/ is not bit for bit what was scored. A merge rounds differently on another device.")


def _write_loaded(model: Any, checkpoint: Path, folder: Path) -> str:
    live = {p: p.detach().clone() for p in model.parameters() if p.requires_grad}
    try:
        load_checkpoint(model, checkpoint)
        return write_weights(weight_stream(model), folder)
    finally:
        for parameter, value in live.items():
            parameter.data.copy_(value)
