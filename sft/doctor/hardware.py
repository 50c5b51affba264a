"""Check the machine itself: the driver and the GPU, bitsandbytes' kernels, and free disk and RAM."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from huggingface_hub import constants

from sft.doctor import bitsandbytes_probe
from sft.doctor.result import CheckResult, failure, ok, warning
from sft.engine.launch.driver import CudaVersion, driver_cuda, parse_cuda, show
from sft.errors import one_line
from sft.log import format_bytes
from sft.sampling.host_memory import memory_limit

_BLACKWELL = (10, 0)


@dataclass(frozen=True)
class Requirement:
    """The disk or RAM that a run needs, in bytes."""

    minimum: int
    """With less, the run is sure to fail."""
    peak: int
    """An estimate of the most that it uses."""


def check_gpu(required: bool) -> Iterator[CheckResult]:
    """A driver that is too old for torch is a failure only if the GPU is `required`."""
    driver = driver_cuda()
    torch_cuda = parse_cuda(torch.version.cuda)
    if torch.cuda.is_available():
        if driver and torch_cuda:
            yield ok("driver", f"The driver is for CUDA {show(driver)}, and runs torch's CUDA {show(torch_cuda)}.")
        architectures = torch.cuda.get_arch_list() if torch_cuda else []
        yield check_capability(torch.cuda.get_device_name(), torch.cuda.get_device_capability(), architectures)
    elif os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        yield ok("GPU", "CUDA_VISIBLE_DEVICES hides any GPU, so training runs on the CPU in float32.")
    else:
        yield explain_missing_gpu(driver, torch_cuda, required)


def explain_missing_gpu(driver: CudaVersion | None, torch_cuda: CudaVersion | None, required: bool) -> CheckResult:
    on_cpu = "so training runs on the CPU in float32."
    if driver is None and torch_cuda is None:
        return ok("GPU", f"There is no NVIDIA driver, {on_cpu}")
    if driver is None:
        remedy = "For a GPU, install the driver, or add `--gpus all` to `docker run`."
        return warning("GPU", f"There is no NVIDIA driver, {on_cpu}", remedy)
    if torch_cuda is None:
        return warning("GPU", f"This torch is built without CUDA, {on_cpu}", "For the GPU, install a CUDA build.")
    if torch_cuda[0] > driver[0]:
        message = f"The driver is for CUDA {show(driver)}, too old for torch's CUDA {show(torch_cuda)}."
        remedy = f"Upgrade it, install a torch built for CUDA {driver[0]}, or set CUDA_VISIBLE_DEVICES= to use the CPU."
        return failure("driver", message, remedy) if required else warning("driver", message, remedy)
    return warning("GPU", f"The driver shows torch no GPU, {on_cpu}", "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.")


def check_capability(name: str, capability: tuple[int, int], architectures: Sequence[str]) -> CheckResult:
    gpu = f"{name} has compute capability {show(capability)}"
    if architectures and not any(_runs_on(architecture, capability) for architecture in architectures):
        remedy = "Install a torch that has them; for the image, that is the build argument TORCH_INDEX."
        if capability >= _BLACKWELL:
            remedy = "Install a torch built for CUDA 13, or build the image with BUILD_FLAGS='--build-arg CUDA=cu130'."
        return failure("GPU", f"{gpu}, and this torch has kernels only for {', '.join(architectures)}.", remedy)
    if capability < (8, 0):
        return warning(
            "GPU",
            f"{gpu} and so no bf16. Training and vLLM use float32, since float16 overflows in many models.",
            "That doubles the memory: use --lora if it runs out.",
        )
    return ok("GPU", f"{gpu}, so training and vLLM use bf16.")


def _runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    """Machine code (`sm_80`) runs within its major version. PTX (`compute_80`) runs on anything later."""
    match = re.match(r"(sm|compute)_(\d+)(\d)", architecture)
    if match is None:
        return False
    target = int(match[2]), int(match[3])
    return target <= capability and (match[1] == "compute" or target[0] == capability[0])


def uses_bitsandbytes(optim: str) -> bool:
    return bool(re.search("8bit|bnb|paged|lion|ademamix", optim)) and "torch" not in optim


def check_bitsandbytes(device: str, in_subprocess: bool) -> CheckResult:
    """Use `in_subprocess` on a GPU: at a CUDA error, bitsandbytes' C code exits the process instead of raising."""
    error = _probe_in_subprocess(device) if in_subprocess else _probe_in_process(device)
    if error is None:
        return ok("bitsandbytes", f"A step of the 8-bit optimizer on {device} gave the right weights.")
    return failure(
        "bitsandbytes",
        f"A step of the 8-bit optimizer on {device} failed ({error:.300}).",
        "Install a bitsandbytes built for this GPU and torch's CUDA (`python -m bitsandbytes` shows what it found), "
        """or train without it and without --qlora: --trainer '{"optim": "adamw_torch"}'.""",
    )


def _probe_in_process(device: str) -> str | None:
    try:
        bitsandbytes_probe.step(device)
    except Exception as error:
        return one_line(error)
    return None


def _probe_in_subprocess(device: str) -> str | None:
    command = [sys.executable, "-P", bitsandbytes_probe.__file__, device]
    probe = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if probe.returncode == 0:
        return None
    if "busy or unavailable" in probe.stderr:  # A GPU in exclusive mode admits only this process.
        return _probe_in_process(device)
    lines = probe.stderr.strip().splitlines()
    lines = [line for line in lines if re.match(r"[\w.]*Error\b", line)] or lines
    return lines[-1] if lines else f"exit status {probe.returncode}"


def check_disk(folder: Path, need: Requirement | None) -> CheckResult:
    existing = nearest_existing(folder)
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        remedy = "Choose another --output_dir, or give `docker run --user` the folder's owner."
        return failure("disk", f"This user cannot write to {existing}.", remedy)
    # A resumed run replaces the checkpoints that it already has.
    reusable = sum(file.stat().st_size for file in folder.glob("checkpoint-*/*") if file.is_file())
    free = shutil.disk_usage(existing).free + reusable
    remedy = "Free some, choose another --output_dir, or use --lora."
    return _compare("disk", f"{existing} has {format_bytes(free)} for the run", remedy, need, limit=free, free=free)


def check_cache(repo_id: str, model_bytes: int) -> CheckResult:
    """Check that the Hub cache has room for the part of a model that is still to be downloaded."""
    cache = Path(constants.HF_HUB_CACHE)
    blobs = (cache / f"models--{repo_id.replace('/', '--')}").glob("blobs/*")
    need = Requirement(0, max(0, model_bytes - sum(blob.stat().st_size for blob in blobs)))
    free = shutil.disk_usage(nearest_existing(cache)).free
    remedy = "Free some, or set HF_HUB_CACHE to a larger disk."
    return _compare("model cache", f"{cache} has {format_bytes(free)} free", remedy, need, limit=free, free=free)


def check_ram(need: Requirement | None, root: Path = Path("/")) -> CheckResult:
    memory = psutil.virtual_memory()
    free = memory.available + psutil.Process().memory_info().rss
    cgroup_limit = memory_limit(root)
    if cgroup_limit is not None and cgroup_limit < memory.total:
        message = f"This container or job is limited to {format_bytes(cgroup_limit)}"
        remedy = "Raise the limit (`docker run --memory`), or use --lora."
        return _compare("RAM", message, remedy, need, limit=cgroup_limit, free=min(cgroup_limit, free))
    message = f"{format_bytes(free)} of {format_bytes(memory.total)} are free"
    remedy = "Close other programs, or use --lora or a smaller model."
    return _compare("RAM", message, remedy, need, limit=memory.total, free=free)


def nearest_existing(path: Path) -> Path:
    # Unlike Path.exists, os.path.exists does not raise below a folder that cannot be entered.
    return next(candidate for candidate in [path, *path.parents] if os.path.exists(candidate))  # noqa: PTH110


def _compare(
    subject: str, message: str, remedy: str, need: Requirement | None, *, limit: int, free: int
) -> CheckResult:
    if need is None:
        return ok(subject, f"{message}. Give --model to compare that with a run's needs.")
    if limit < need.minimum:
        return failure(subject, f"{message}, and the run needs at least {format_bytes(need.minimum)}.", remedy)
    message = f"{message}, and the run needs up to about {format_bytes(need.peak)}."
    return warning(subject, message, remedy) if free < need.peak else ok(subject, message)
