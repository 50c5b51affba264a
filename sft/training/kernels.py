"""Compiling our Triton kernels in the background while the model loads. The first step would wait for each in turn."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import torch

from sft.model.footprint import COMPENSATED
from sft.runtime import run_in_background
from sft.training.prepare import TrainJob
from sft.training.step.attention import kernel_warm_ups

logger = logging.getLogger(__name__)


def start_compiling(job: TrainJob) -> "list[Future[None]]":
    """Start a thread for each kernel, and Inductor's workers, without which it compiles its own one by one."""
    if not torch.cuda.is_available():
        return []
    warm_ups: list[Callable[[], object]] = []
    if job.plan.step.max_tokens and job.dtype == torch.bfloat16:
        from torch._inductor.async_compile import maybe_warm_pool

        maybe_warm_pool()
        warm_ups += kernel_warm_ups(job.info.config.get_text_config())
    if job.optimizer == COMPENSATED:
        from sft.training.compensated import compile_kernels

        warm_ups.append(partial(compile_kernels, torch.float32 if job.inputs.settings.lora else job.dtype))
    device = torch.cuda.current_device()
    return [run_in_background("kernels", partial(_run_on, device, warm_up)) for warm_up in warm_ups]


def _run_on(device: int, warm_up: Callable[[], object]) -> None:
    torch.cuda.set_device(device)
    try:
        warm_up()
    except Exception:  # It fails again at its first use, where the step can fall back or report it.
        logger.debug("Compiling a kernel ahead of its use failed.", exc_info=True)
