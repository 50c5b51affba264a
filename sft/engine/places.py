"""From `--engine` to where vLLM runs."""

import torch

from sft.engine.process import ChildProcesses
from sft.engine.server import Place
from sft.errors import InputError
from sft.settings import EngineSettings


def choose_place(settings: EngineSettings, on_gpu: bool | None = None) -> Place | None:
    """None stands for the embedded engine."""
    on_gpu = torch.cuda.is_available() if on_gpu is None else on_gpu
    if settings.engine == "transformers" or (settings.engine == "auto" and not on_gpu):
        if settings.engine == "transformers" and (settings.vllm or settings.swap != "auto"):
            raise InputError("--vllm and --swap do nothing with --engine transformers. Remove one or the other.")
        return None
    return ChildProcesses()
