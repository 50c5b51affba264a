"""What a run will take, known before any weight is downloaded."""

from dataclasses import dataclass
from pathlib import Path

from sft.doctor.resources import Need
from sft.settings import Settings
from sft.training.description import ModelDescription
from sft.training.memory import Footprint
from sft.training.model import model_without_weights, training_dtype

_PROGRAM = 2 << 30
"""Python, torch and their working memory."""


@dataclass(frozen=True)
class Sizes:
    """In bytes."""

    weights: int
    trained: int
    """The weights that a checkpoint holds, and as much again for their gradients."""
    optimizer: int
    exported: int
    """The weights as best/ holds them."""
    published: int
    """The weights in the dtype that they are downloaded in."""
    hub_id: str | None
    parked: int = 0
    """Known only once the rows are."""

    @classmethod
    def of(cls, settings: Settings, description: ModelDescription, optim: str) -> "Sizes":
        dtype = training_dtype()
        model = model_without_weights(description, settings, dtype)
        return cls.given(Footprint.of(model, optim, dtype.itemsize, quantized=bool(settings.qlora)), description)

    @classmethod
    def given(cls, footprint: Footprint, description: ModelDescription, parked: int = 0) -> "Sizes":
        dtype, whole = training_dtype(), footprint.engine_weights
        published = whole * (description.config.dtype or dtype).itemsize // dtype.itemsize
        hub_id = None if Path(description.base).is_dir() else description.base
        return cls(footprint.weights, footprint.gradients, footprint.optimizer, whole, published, hub_id, parked)

    def disk(self, keep_checkpoints: int) -> Need:
        checkpoint = self.trained + self.optimizer
        # Beside those kept: the best, the one being written, and best/ or the cold swap's copy of the weights.
        return Need(checkpoint + self.exported, (keep_checkpoints + 2) * checkpoint + self.exported)

    def ram(self, on_gpu: bool) -> Need:
        state = self.weights + self.optimizer
        if on_gpu:
            return Need(self.parked, state + _PROGRAM)
        return Need(self.weights + self.trained, state + self.trained + _PROGRAM)
