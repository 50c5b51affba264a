"""Which stock vLLM image suits this machine."""

from sft.engine.driver import CudaVersion
from sft.errors import InputError

# By the CUDA that each is built with, newest first. `make lock` appends their digests.
STOCK = {
    (13, 0): "vllm/vllm-openai:v0.26.0",
    (12, 9): "vllm/vllm-openai:v0.26.0-cu129",
}
ARCHITECTURES = ("amd64", "arm64")
"""Each tag holds both, and a pull names the one that it wants."""


def stock_image(driver: CudaVersion | None, architecture: str) -> str:
    remedy = "Name an image that suits this machine with --vllm_image, or use --engine transformers."
    if architecture not in ARCHITECTURES:
        raise InputError(f"vLLM has no stock image for {architecture}. {remedy}")
    if driver is None:
        raise InputError(f"The stock vLLM image needs an NVIDIA GPU, and no driver is here. {remedy}")
    for cuda, image in STOCK.items():
        if cuda[0] <= driver[0]:  # Within a major version, an older driver runs newer programs.
            return image
    raise InputError(f"The stock vLLM images need a driver for CUDA 12, not {driver[0]}. Upgrade it. {remedy}")
