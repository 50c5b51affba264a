"""What a run will take, known before any weight is downloaded."""

import copy
from dataclasses import dataclass

import torch
from accelerate import init_empty_weights
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from sft.doctor.resources import Need
from sft.settings import Settings
from sft.training.description import ModelDescription
from sft.training.memory import Footprint
from sft.training.model import lora_config, training_dtype

_PROGRAM = 2 << 30
"""Python, torch and their working memory."""


@dataclass(frozen=True)
class Sizes:
    """In bytes."""

    weights: int
    trained: int
    """The weights that a checkpoint holds, and as much again for their gradients."""
    optimizer: int
    published: int
    """The weights in the dtype that they are downloaded in."""

    @classmethod
    def of(cls, settings: Settings, description: ModelDescription, optim: str) -> "Sizes":
        dtype = training_dtype()
        with torch.random.fork_rng([]), init_empty_weights():
            config = copy.deepcopy(description.config)
            model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=settings.trust_remote_code)
            model = get_peft_model(model, lora_config(settings.lora)) if settings.lora else model
        model.tie_weights()  # Making the weights empty has untied them.
        footprint = Footprint.of(model, optim, dtype.itemsize)
        published = footprint.weights * (description.config.dtype or dtype).itemsize // dtype.itemsize
        return cls(footprint.weights, footprint.gradients, footprint.optimizer, published)

    def disk(self, keep_checkpoints: int) -> Need:
        checkpoint = self.trained + self.optimizer
        # Beside those kept: the best, the one being written, and best/ or the cold swap's copy of the weights.
        return Need(checkpoint + self.weights, (keep_checkpoints + 2) * checkpoint + self.weights)

    def ram(self, on_gpu: bool) -> Need:
        state = self.weights + self.optimizer
        if on_gpu:  # Whether anything is parked is only known once the model is on the GPU.
            return Need(0, state + _PROGRAM)
        return Need(self.weights + self.trained, state + self.trained + _PROGRAM)
