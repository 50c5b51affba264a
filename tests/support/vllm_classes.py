"""vLLM's own model classes on the CPU, from the Python of its wheel. They can load weights, and cannot compute.

Import this before transformers, and only in a process that is for this purpose: it changes torch and vLLM for good.
"""

# ruff: noqa: E402

import gc
import json
import os
import tempfile
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import torch

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "GLOO_SOCKET_IFNAME": "lo"}
# torchvision is here without its compiled operators too, and does not import unless these are declared.
for _name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{_name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")

import vllm.platforms
from vllm.platforms.cpu import CpuPlatform

vllm.platforms.current_platform = CpuPlatform()

from vllm import ModelRegistry, distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe import config as moe_config_module
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as moe
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend, backend_to_kernel_cls
from vllm.model_executor.model_loader import get_model


class _LikeCuda(CpuPlatform):
    def is_cuda_alike(self):
        return True


def _triton_experts(moe_config):
    classes = backend_to_kernel_cls(UnquantizedMoeBackend.TRITON)
    return UnquantizedMoeBackend.TRITON, classes[0] if isinstance(classes, list) else classes


# The weights stay as a GPU holds them. For a CPU, vLLM would repack them with its compiled kernels.
layer_utils.dispatch_cpu_unquantized_gemm = lambda layer, remove_weight: None
moe.select_unquantized_moe_backend = _triton_experts
moe_config_module.current_platform = _LikeCuda()  # It would refuse Nemotron-H's experts, which have no gate.
torch.accelerator.empty_cache = lambda: None


@contextmanager
def vllm_worker(folder, load_format):
    """What our extension needs of a worker that has loaded `folder` in this format."""
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    for name in (architecture, "TransformersForCausalLM"):  # vLLM would import each in a new process, to inspect it.
        if hasattr(ModelRegistry.models.get(name), "module_name"):
            ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    arguments = EngineArgs(str(folder), load_format=load_format, max_model_len=1024, enforce_eager=True)
    config = arguments.create_engine_config()
    gc.freeze()  # vLLM collects garbage twice in a load, which would take longer than the load.
    with set_current_vllm_config(config):
        _start_one_rank()
        distributed.initialize_model_parallel()
        try:
            model = get_model(vllm_config=config)
            yield SimpleNamespace(
                get_model=lambda: model,
                device=torch.device("cpu"),
                model_config=config.model_config,
                parallel_config=config.parallel_config,
            )
        finally:
            distributed.destroy_model_parallel()


@cache
def _start_one_rank():
    distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
