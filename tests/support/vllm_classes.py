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
from unittest.mock import patch

import torch

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "GLOO_SOCKET_IFNAME": "lo"}
# torchvision is here without its compiled operators too, and does not import unless these are declared.
for _name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{_name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")

import vllm.platforms
from vllm.platforms.cpu import CpuPlatform

vllm.platforms.current_platform = CpuPlatform()
# Without Triton's CPU backend, vLLM 0.36 refuses an x86 machine.
CpuPlatform.check_and_update_config = staticmethod(
    patch("vllm.triton_utils.HAS_TRITON", True)(CpuPlatform.check_and_update_config)
)

from vllm import ModelRegistry, distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe import config as moe_config_module
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as moe
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend, backend_to_kernel_cls
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.transformers import base as transformers_backend
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.core import kv_cache_utils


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
transformers_backend.support_torch_compile = lambda **_: lambda cls: cls  # It would change transformers' own class.
torch.accelerator.empty_cache = lambda: None
# On a CPU that has these, vLLM would keep a hybrid's state in float32 where a GPU has it in bf16.
torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_tile_supported = lambda: False


@contextmanager
def _configured(folder, **flags):
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    for name in (architecture, "TransformersForCausalLM"):  # vLLM would import each in a new process, to inspect it.
        if hasattr(ModelRegistry.models.get(name), "module_name"):
            ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    config = EngineArgs(str(folder), enforce_eager=True, **flags).create_engine_config()
    rotary_embedding._ROPE_DICT.clear()  # Models would share their rotary embeddings.
    gc.freeze()  # vLLM collects garbage twice in a load, which would take longer than the load.
    with set_current_vllm_config(config):
        _start_one_rank()
        distributed.initialize_model_parallel()
        try:
            yield config
        finally:
            distributed.destroy_model_parallel()


@contextmanager
def vllm_worker(folder, load_format):
    """What our extension needs of a worker that has loaded `folder` in this format."""
    with _configured(folder, load_format=load_format, max_model_len=1024) as config:
        model, device = get_model(vllm_config=config), torch.device("cpu")
        with set_current_vllm_config(None):  # A worker has none while it answers a call.
            yield SimpleNamespace(
                get_model=lambda: model, device=device, vllm_config=config, parallel_config=config.parallel_config
            )


def vllm_kv_cache(folder, cache_bytes, **flags):
    """The cache that vLLM lays out in these bytes, and how many of the longest sequences it holds. Needs no weights."""
    flags |= {"dtype": "bfloat16", "skip_tokenizer_init": True, "language_model_only": True}
    with _configured(folder, **flags) as config:
        config.scheduler_config.async_scheduling = True  # As on a GPU.
        config.cache_config.kv_cache_layout = "LBHNC"
        with set_default_torch_dtype(torch.bfloat16), torch.device("meta"):
            initialize_model(vllm_config=config)
        vllm.platforms.current_platform.update_block_size_for_backend(config)
        specs = {
            name: layer.get_kv_cache_spec(config)
            for name, layer in config.compilation_config.static_forward_context.items()
            if hasattr(layer, "get_kv_cache_spec") and not getattr(layer, "kv_sharing_target_layer_name", None)
        }
        (cache,) = kv_cache_utils.get_kv_cache_configs(config, [specs], [cache_bytes])
        return cache, kv_cache_utils.get_max_concurrency_for_kv_cache_config(config, cache)


@cache
def _start_one_rank():
    distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
