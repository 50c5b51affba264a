from pydantic import PositiveInt

from sft.settings.base import Group


class GpuSettings(Group):
    """Several GPUs"""

    gpus: PositiveInt = 1
    """How many of this machine's GPUs to use, from the first visible one. On a machine without GPUs, that many
    processes."""

    tensor_parallel: PositiveInt | None = None
    """GPUs that one copy of vLLM is spread over. Default: the fewest that hold the model."""
