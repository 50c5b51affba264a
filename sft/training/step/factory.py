"""From a plan to a padding-free step that is compiled, checked against the stock model and captured."""

import logging
import os
import time
from collections.abc import Sequence
from itertools import cycle, islice

import torch

from sft.errors import one_line
from sft.model.lora import Model
from sft.training.objectives import Example, Loss
from sft.training.plan import TrainPlan
from sft.training.step import TrainStep
from sft.training.step.check import why_trial_fails
from sft.training.step.graphs import CudaGraphStep, can_capture
from sft.training.step.packed import PackedStep, is_compiled

logger = logging.getLogger(__name__)


class CannotPack(Exception):
    """The padding-free step does not work for this model. The message completes "because"."""


def make_packed_step(
    model: Model,
    loss: Loss,
    plan: TrainPlan,
    router_aux_loss_coef: float,
    tokens: Sequence[int],
    longest_row: int,
    is_checked: bool = False,
) -> TrainStep:
    """`tokens` are some of the training rows', for the trial. A step that `is_checked` has passed one before."""
    assert plan.step.max_tokens
    start = time.monotonic()
    if model.device.type == "cuda" and not plan.cuda_graphs:
        _use_expandable_segments()
    try:
        step = PackedStep(model, loss, plan.step.max_tokens, plan.step.activation_checkpointing, router_aux_loss_coef)
        if is_compiled(model):
            _compile(step, tokens, longest_row)
        reason = None if is_checked else why_trial_fails(step, tokens)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # It runs the code of any model that transformers has.
        logger.debug("The padding-free step failed.", exc_info=True)
        reason = f"it fails on this model ({one_line(error):.300})"
    if reason:
        raise CannotPack(reason)
    if is_compiled(model):
        logger.info("The step is compiled and agrees with the stock model (%.0f s).", time.monotonic() - start)
    if not plan.cuda_graphs:
        return step
    if can_capture(step):
        return CudaGraphStep(step, plan.step.micro_batch_size, longest_row, plan.step.least_usual_tokens)
    logger.info("The step is not replayed as CUDA graphs after all, because it waits for the GPU.")
    return step


def _compile(step: PackedStep, tokens: Sequence[int], longest_row: int) -> None:
    """One compilation serves every length, and is tuned for the first that it sees: the longest."""
    length = min(longest_row, step.max_tokens)
    sequences = [Example(list(islice(cycle(tokens), length)), [1.0] * length)] * (step.max_tokens // length)
    step.forward_backward(step.collate(sequences), sum(sequence.num_targets for sequence in sequences))
    step.model.zero_grad()


def _use_expandable_segments() -> None:
    """Each micro-batch has another length, and torch would keep blocks of each: half as much again as it needs."""
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
