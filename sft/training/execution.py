"""How a run is carried out on this machine, decided before any weights load."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sft.data.examples import Exam
from sft.settings import Settings
from sft.training.description import ModelDescription, context_of
from sft.training.fast.flat import why_not_flat
from sft.training.fast.graphs import LONGEST_GRAPH
from sft.training.host_memory import spare_ram
from sft.training.memory import GIB, Footprint, measure_gpu
from sft.training.model import model_without_weights, training_dtype
from sft.training.optimizer import optimizer_name
from sft.training.recipe import training_arguments
from sft.training.step_plan import StepPlan, plan_step
from sft.training.swap_plan import Plan, plan_swap

_PACK = 2048
_PADDING = 16 << 20
"""Between the tensors in pinned memory."""


@dataclass(frozen=True)
class Execution:
    dtype: torch.dtype
    arguments: Any
    optimizer: str
    outline: Any
    """The model without its weights."""
    longest_row: int
    footprint: Footprint
    step: StepPlan
    swap: Plan | None
    """None for the embedded engine."""
    saves_in_background: bool

    @property
    def graphs(self) -> bool:
        return self.swap is not None and self.swap.keeps_graphs

    @property
    def loads_beside_engine(self) -> bool:
        """Whether the trainer can get ready while the engine is awake, in the room of its unmade optimizer."""
        sizes = self.footprint
        extra = max(sizes.weights, sizes.gradients) if self.graphs else 0
        return self.swap is not None and self.swap.mode == "park_nothing" and extra <= sizes.optimizer

    @property
    def parked(self) -> int:
        sizes, mode = self.footprint, self.swap.mode if self.swap else "park_nothing"
        return {"park_nothing": 0, "park_optimizer": sizes.optimizer}.get(mode, sizes.weights + sizes.optimizer)

    @property
    def ram_to_pin(self) -> int:
        size = self.parked + self.saves_in_background * (self.footprint.weights + self.footprint.optimizer)
        return size and size + _PADDING

    def describe_step(self) -> str:
        return f"Step: {self.step}{', replayed as CUDA graphs' if self.graphs else ''}. Optimizer: {self.optimizer}."

    def __str__(self) -> str:
        sizes = self.footprint
        return (
            f"Memory, estimated: weights {sizes.weights / GIB:.1f} GiB, gradients {sizes.gradients / GIB:.1f}, "
            f"optimizer {sizes.optimizer / GIB:.1f}; a step's peak {self.step.peak / GIB:.1f}.\n"
            f"{self.describe_step()}\n"
            f"""{self.swap or "Swap: none, because transformers answers in the trainer's process."}"""
        )


def plan_execution(
    settings: Settings,
    model: ModelDescription,
    lengths: Sequence[int],
    exam: Exam,
    uses_vllm: bool,
    test: Exam | None = None,
) -> Execution:
    """`lengths` are those of the training rows, in tokens."""
    dtype = training_dtype()
    longest = int(np.max(lengths))
    pack = settings.max_length or max(longest, min(_PACK, context_of(model.config)))
    arguments = training_arguments(settings, dtype, pack)
    outline = model_without_weights(model, settings, dtype)
    optimizer = optimizer_name(settings)
    footprint = Footprint.of(outline, optimizer, dtype.itemsize, quantized=bool(settings.qlora))
    gpu = measure_gpu(arguments.device)
    row = pack if arguments.packing else longest
    obstacle = why_not_flat(model.config, arguments, row) if settings.fast_step else "--fast_step is off"
    checkpointing = arguments.gradient_checkpointing if "gradient_checkpointing" in settings.trainer else None
    sizes = [arguments.max_length] if arguments.packing else lengths
    step = plan_step(footprint, sizes, settings.batch_size, gpu, obstacle, checkpointing)
    arguments.per_device_train_batch_size = step.rows
    arguments.gradient_accumulation_steps = settings.batch_size // step.rows
    arguments.gradient_checkpointing = step.checkpointing

    graphs = (
        gpu is not None
        and dtype == torch.bfloat16
        and 0 < (step.flat_budget or 0) <= LONGEST_GRAPH
        and not (step.checkpointing or arguments.packing or settings.qlora)
    )
    kept = footprint.activations(step.peak) if graphs else 0
    swap = (
        plan_swap(settings.swap, footprint, exam, gpu, step.peak, kept, test=test, samples=settings.samples)
        if uses_vllm
        else None
    )
    # A snapshot must fit beside what parking takes. An adapter is saved too quickly to need one.
    background = not (settings.lora or settings.qlora) and 3 * (footprint.weights + footprint.optimizer) < spare_ram()
    return Execution(dtype, arguments, optimizer, outline, longest, footprint, step, swap, background)
