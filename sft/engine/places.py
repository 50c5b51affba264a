"""From `--engine` to where vLLM runs."""

import logging

import torch

from sft.engine.docker import daemon
from sft.engine.docker.siblings import Siblings
from sft.engine.docker.trainer import in_container
from sft.engine.process import ChildProcesses
from sft.engine.server import Place
from sft.errors import InputError
from sft.settings import EngineSettings

logger = logging.getLogger(__name__)


def choose_place(settings: EngineSettings, on_gpu: bool | None = None) -> Place | None:
    """None stands for the embedded engine."""
    on_gpu = torch.cuda.is_available() if on_gpu is None else on_gpu
    if settings.engine == "docker" or settings.vllm_image:
        return Siblings(settings.vllm_image)
    if settings.engine == "transformers" or (settings.engine == "auto" and not on_gpu):
        if settings.vllm or settings.swap != "auto":
            logger.warning("--vllm and --swap do nothing here, because transformers answers and vLLM does not.")
        return None
    return ChildProcesses() if settings.engine == "process" else _sibling_or_child()


def _sibling_or_child() -> Place:
    """If neither can run, the remedy is the one for the set-up that the user seems to have meant."""
    if not daemon.is_there() and not in_container():
        return ChildProcesses()
    try:
        return Siblings(None)
    except InputError as no_sibling:
        try:
            place = ChildProcesses()
        except InputError:
            raise InputError(f"vLLM is not installed, and cannot run in a container. {no_sibling}") from None
        if daemon.is_there():
            logger.info("vLLM runs as a child process, not in a container. %s", no_sibling)
        return place
