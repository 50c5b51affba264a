"""All that is decided before any weights load: `train` goes on from here, and `inspect` shows it."""

from dataclasses import dataclass
from typing import Any

import torch

from sft.data.examples import Exam, make_exam, training_columns
from sft.data.rendering import Renderer
from sft.data.rows import Row
from sft.errors import InputError
from sft.settings import Settings
from sft.training.description import ModelDescription, context_of
from sft.training.fast.flat import why_not_flat
from sft.training.memory import Footprint, Plan, measure_gpu, plan_swap
from sft.training.model import model_without_weights, training_dtype
from sft.training.recipe import training_arguments
from sft.training.step_plan import StepPlan, plan_step

_PACK = 2048


@dataclass(frozen=True)
class Preparation:
    renderer: Renderer
    columns: dict[str, list[list[int]]]
    exam: Exam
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


def prepare(
    settings: Settings, model: ModelDescription, training: list[Row], evaluation: list[Row], uses_vllm: bool
) -> Preparation:
    context = context_of(model.config)
    if (settings.max_length or 0) > context:
        raise InputError(f"--max_length is past the model's context of {context}. Lower it, or add --yarn_factor.")
    renderer = Renderer(model.tokenizer, model.stop_ids)
    columns = training_columns(training, renderer, settings.max_length or context)
    exam = make_exam(evaluation, renderer, context, settings.max_new_tokens)
    lengths = [len(tokens) for tokens in columns["input_ids"]]

    dtype = training_dtype()
    arguments = training_arguments(settings, dtype, settings.max_length or max(*lengths, min(_PACK, context)))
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
    return Preparation(renderer, columns, exam, dtype, arguments, footprint, step, swap)
