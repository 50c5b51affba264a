"""Check the machines on which the GPU's memory is not the GPU's alone: the GH200 and the DGX Spark."""

import re
from collections.abc import Iterator
from pathlib import Path

from sft.doctor.result import CheckResult, ok, warning
from sft.engine.launch.driver import CudaVersion
from sft.log import format_bytes

_SUBJECT = "GPU memory"
_R550_CUDA = (12, 4)
"""The CUDA version that NVIDIA's R550 drivers report."""
_HARMLESS_CACHE_BYTES = 1 << 30


def check_gpu_memory(
    name: str, driver: CudaVersion | None, uses_sleep_mode: bool, root: Path = Path("/")
) -> Iterator[CheckResult]:
    """Yields nothing for any other GPU."""
    if re.search(r"\bGB10\b", name):
        yield _check_dgx_spark(uses_sleep_mode)
    elif re.search(r"\bG[HB][23]00\b", name):
        yield _check_file_cache(driver, _file_cache_on_gpus(root))


def _check_dgx_spark(uses_sleep_mode: bool) -> CheckResult:
    message = (
        "A DGX Spark's GPU and CPU share one memory, so offloading frees nothing, and the trainer and vLLM must fit "
        "in it together."
    )
    if not uses_sleep_mode:
        return ok(_SUBJECT, message)
    message += " Waking vLLM from its sleep mode is reported to crash it there."
    return warning(_SUBJECT, message, "Add --swap cold, and --lora if memory runs out.")


def _check_file_cache(driver: CudaVersion | None, cached_bytes: int) -> CheckResult:
    message = f"Linux can keep its file cache in this GPU's memory, and {format_bytes(cached_bytes)} are there now."
    remedy = "Empty it before a run, as root on the host: `sync; echo 1 > /proc/sys/vm/drop_caches`."
    if driver == _R550_CUDA:
        message += " An R550 driver fails to evict it, so a run can end out of memory."
        return warning(_SUBJECT, message, f"Upgrade the driver. {remedy}")
    if cached_bytes > _HARMLESS_CACHE_BYTES:
        return warning(_SUBJECT, f"{message} The memory plan and vLLM count that as taken.", remedy)
    return ok(_SUBJECT, message)


def _file_cache_on_gpus(root: Path) -> int:
    """Linux shows each GPU's memory as a NUMA node that has no CPUs."""
    total = 0
    for node in root.glob("sys/devices/system/node/node[0-9]*"):
        if not (node / "cpulist").read_text().strip():
            total += sum(map(int, re.findall(r"FilePages: +(\d+) kB", (node / "meminfo").read_text()))) << 10
    return total
