"""How a run is carried out on this machine, decided before any weights load."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sft.data.examples import Exam
from sft.settings import Settings
from sft.training.description import ModelDescription, context_of
from sft.training.fast.flat import why_not_flat
from sft.training.memory import GIB, Footprint, Plan, measure_gpu, plan_swap
from sft.training.model import model_without_weights, training_dtype
from sft.training.recipe import training_arguments
from sft.training.step_plan import StepPlan, plan_step

_PACK = 2048


@dataclass(frozen=True)
class Execution:
    dtype: torch.dtype
    arguments: Any
    footprint: Footprint
    step: StepPlan
    swap: Plan | None
    """None for the embedded engine."""

    @property
    def graphs(self) -> bool:
        return self.swap is not None and self.swap.keeps_graphs

    def describe_step(self) -> str:
        return f"Step: {self.step}{', replayed as CUDA graphs' if self.graphs else ''}."

    def __str__(self) -> str:
        sizes = self.footprint
        return (
            f"Memory, estimated: weights {sizes.weights / GIB:.1f} GiB, gradients {sizes.gradients / GIB:.1f}, "
            f"optimizer {sizes.optimizer / GIB:.1f}; a step's peak {self.step.peak / GIB:.1f}.\n"
            f"{self.describe_step()}\n"
            f"""{self.swap or "Swap: none, because transformers answers in the trainer's process."}"""
        )


def plan_execution(
    settings: Settings, model: ModelDescription, lengths: Sequence[int], exam: Exam, uses_vllm: bool
) -> Execution:
    """`lengths` are those of the training rows, in tokens."""
    dtype = training_dtype()
    pack = settings.max_length or max(max(lengths), min(_PACK, context_of(model.config)))
    arguments = training_arguments(settings, dtype, pack)
    outline = model_without_weights(model, settings, dtype)
    footprint = Footprint.of(outline, arguments.optim, dtype.itemsize, quantized=bool(settings.qlora))
    gpu = measure_gpu(arguments.device)
    obstacle = why_not_flat(model.config, arguments, max(lengths)) if settings.fast_step else "--fast_step is off"
    checkpointing = arguments.gradient_checkpointing if "gradient_checkpointing" in settings.trainer else None
    sizes = [arguments.max_length] if arguments.packing else lengths
    step = plan_step(footprint, sizes, settings.batch_size, gpu, obstacle, checkpointing)
    arguments.per_device_train_batch_size = step.rows
    arguments.gradient_accumulation_steps = settings.batch_size // step.rows
    arguments.gradient_checkpointing = step.checkpointing

    graphs = bool(gpu and step.flat_budget and not settings.qlora and uses_vllm)
    # Graphs keep their gradients and activations through a swap.
    kept = step.peak - footprint.weights - footprint.optimizer if graphs else 0
    swap = plan_swap(settings.swap, footprint, exam, gpu, step.peak, kept) if uses_vllm else None
    return Execution(dtype, arguments, footprint, step, swap)
