"""The vLLM worker extension that loads weights and proves which ones it holds.

The names of the `do_*` methods, their parameters and their replies are a released protocol. In it a `parcel` is a
bucket's handle, a `link` is a broadcast group, and `seal` records the checksum for `holds`.
"""

import json
import traceback
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from .broadcast import BroadcastGroup, open_store
from .checksum import Checksum
from .cuda_ipc import SharedMemory

VERSION = 1
"""Of the protocol. An external server may have a copy of this folder from another release."""
_CPU = torch.device("cpu")
_SHARED_DIR = Path(__file__).parents[1]
_UNQUANTIZED_METHODS = {"UnquantizedLinearMethod", "UnquantizedEmbeddingMethod"}


class Extension:
    """Mixed into vLLM's workers, and called through /collective_rpc. Each is sent whole tensors and keeps its part."""

    def sft_call(self: Any, request: str) -> dict[str, Any]:
        try:
            message = json.loads(request)
            handlers = vars(self).setdefault("_sft_handlers", _Handlers(self))
            with torch.no_grad():
                return getattr(handlers, f"do_{message.pop('do')}")(**message) or {}
        except Exception as error:  # An exception that reached vLLM could take the server down.
            traceback.print_exc()
            return {"error": f"{type(error).__name__}: {error}"}


class _Handlers:
    """One method for each message."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._groups: dict[str, BroadcastGroup] = {}
        self._update: _WeightUpdate | None = None
        self._recorded: tuple[str, str] | None = None
        """The checksum of what was sent, and that of the parameters that vLLM made of it."""

    def do_describe(self) -> dict[str, Any]:
        model = self._worker.model_config
        return {
            "version": VERSION,
            "device": self._worker.device.type,
            "data_parallel": self._worker.parallel_config.data_parallel_size,
            "kv_connector": self._worker.vllm_config.kv_transfer_config is not None,
            "config": json.loads(model.hf_config.to_json_string(use_diff=False)),
            "dtype": str(model.dtype).removeprefix("torch."),
            "quantization": model.quantization,
            "context": model.max_model_len,
            "sampling": model.get_diff_sampling_param(),
        }

    def do_join(self, name: str, host: str, port: int, device: str, timeout: float) -> None:
        self.do_leave(*self._groups)  # A trainer that was killed has left its group behind.
        store = open_store(host, port, timeout)
        rank = self._worker.rank + 1  # The trainer is rank 0.
        world_size = self._worker.parallel_config.world_size + 1
        self._groups[name] = BroadcastGroup(
            store, rank, world_size, self._device if device == "cuda" else _CPU, timeout
        )

    def do_leave(self, name: str | None = None) -> None:
        if name in self._groups:
            self._groups.pop(name).close()

    def do_probe(self, parcel: dict[str, Any]) -> dict[str, Any]:
        with closing(_BucketReader(self._device, self._groups)) as reader:
            return {"checksum": _checksum_of(reader.read(parcel).items())}

    def do_begin(self) -> None:
        self._recorded = None
        if self._update:  # vLLM's layers would count what an interrupted update loaded as part of this one.
            self.do_finish()
        reader = _BucketReader(self._device, self._groups)
        self._update = _WeightUpdate(self._worker.get_model(), self._worker.vllm_config, self._device, reader)

    def do_take(self, parcel: dict[str, Any]) -> None:
        self._current_update().take(parcel)

    def do_finish(self, seal: bool = False) -> dict[str, Any]:
        """With `seal`, `do_holds` can tell later whether anything has changed the weights."""
        update = self._current_update()
        self._update = None
        result = update.finish()
        self._recorded = (result["checksum"], self._parameter_checksum()) if seal else None
        return result | {"workers": self._worker.parallel_config.world_size}

    def do_holds(self) -> dict[str, Any]:
        if self._recorded and self._recorded[1] == self._parameter_checksum():
            return {"checksum": self._recorded[0]}
        return {"checksum": None}

    @property
    def _device(self) -> torch.device:
        return self._worker.device

    def _current_update(self) -> "_WeightUpdate":
        if not self._update:
            raise RuntimeError("another client has ended this hand-over")
        return self._update

    def _parameter_checksum(self) -> str:
        return _checksum_of((name, p) for name, p in self._worker.get_model().named_parameters() if p.numel())


class _BucketReader:
    """From a bucket's handle to its tensors, which are valid only until the reply to that message."""

    def __init__(self, device: torch.device, groups: dict[str, BroadcastGroup]) -> None:
        self._device = device
        self._groups = groups
        self._memory: SharedMemory | None = None

    def read(self, handle: dict[str, Any]) -> dict[str, torch.Tensor]:
        if "file" in handle:
            return load_file(_SHARED_DIR / handle["file"], device=handle.get("device", str(self._device)))
        if "link" in handle:
            return self._receive(handle)
        if self._memory is None or self._memory.handle != handle["handle"]:
            self.close()
            self._memory = SharedMemory(handle["size"], handle["handle"])
        return {
            name: self._memory.tensor(offset, getattr(torch, dtype), shape)
            for name, offset, dtype, shape in handle["tensors"]
        }

    def _receive(self, handle: dict[str, Any]) -> dict[str, torch.Tensor]:
        if not (group := self._groups.get(handle["link"])):
            raise RuntimeError("another client has taken this server over")
        tensors = {
            name: torch.empty(shape, dtype=getattr(torch, dtype), device=group.device)
            for name, dtype, shape in handle["tensors"]
        }
        group.wait(group.broadcast(list(tensors.values())), handle["timeout"])
        return {name: tensor.to(self._device) for name, tensor in tensors.items()}

    def close(self) -> None:
        if self._memory:
            self._memory.close()
        self._memory = None


def _checksum_of(tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    checksum = Checksum()
    for name, tensor in tensors:
        checksum.add(name, tensor)
    return checksum.hexdigest()


class _WeightUpdate:
    """One replacement of all the model's weights."""

    def __init__(self, model: Any, config: Any, device: torch.device, reader: _BucketReader) -> None:
        self._model = model
        self._config = config
        self._device = device
        self._reader = reader
        self._checksum = Checksum()
        self._unloaded = {name for name, _ in model.named_parameters()}
        # vLLM counts a fused parameter as loaded once any part of it is. What is never written stays NaN.
        for parameter in self._float_parameters().values():
            parameter.fill_(torch.nan)
        self._layerwise = any(_is_repacked(module, device) for module in model.modules())
        if self._layerwise:
            from vllm.model_executor.model_loader.reload import initialize_layerwise_reload

            initialize_layerwise_reload(model)
            # The model now has the parameters of a checkpoint. The others, such as FP8's scales, are derived.
            self._unloaded &= {name for name, _ in model.named_parameters()}

    def take(self, handle: dict[str, Any]) -> None:
        tensors = self._reader.read(handle)
        for name, tensor in tensors.items():
            self._checksum.add(name, tensor)
        # A layerwise reload holds on to tensors until their layer is complete, maybe past this bucket. And all but one
        # of gpt-oss's workers zero a bias in place, in memory that they share.
        weights = [(name, t.clone() if self._layerwise or name.endswith("bias") else t) for name, t in tensors.items()]
        loaded = self._model.load_weights(weights)
        if loaded is None:
            self._unloaded = set()
        else:
            names = set(map(_reported_name, loaded))
            self._unloaded = {name for name in self._unloaded if _reported_name(name) not in names}
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()
            if self._layerwise:  # The trainer may need the room in which the layer was built, to merge the next.
                torch.cuda.empty_cache()

    def finish(self) -> dict[str, Any]:
        if self._layerwise:
            from vllm.model_executor.model_loader.reload import layerwise

            # It builds each layer in fresh memory, where no NaN marks a part that never came.
            for name, module in self._model.named_modules():
                progress = layerwise.get_layerwise_info(module)
                if _counts_exactly(module) and progress.can_load() and progress.load_numel:
                    self._unloaded.add(name)
            layerwise.finalize_layerwise_reload(self._model, self._config.model_config)
        _restore_constants(self._model, self._config)
        floats = self._float_parameters()
        has_nan = torch.stack([_has_nan(parameter) for parameter in floats.values()]).tolist()
        self._unloaded |= {name for name, bad in zip(floats, has_nan, strict=True) if bad}
        self._reader.close()
        if self._layerwise and self._device.type == "cuda":
            torch.cuda.empty_cache()  # The KV cache needs the room in which the layers were built.
        return {"checksum": self._checksum.hexdigest(), "unloaded": sorted(self._unloaded)}

    def _float_parameters(self) -> dict[str, torch.Tensor]:
        return {name: p.data for name, p in self._model.named_parameters() if p.is_floating_point() and p.numel()}


def _restore_constants(model: Any, config: Any) -> None:
    """Tensors that are in no checkpoint, and that a dummy load makes random or a sleep drops."""
    for zeros in getattr(model, "deepstack_input_embeds", ()):  # Qwen3-VL adds them to every token.
        zeros.zero_()
    for module in model.modules():
        if type(module).__name__ == "FusedMMInputNorm":  # It normalizes the pixels of images.
            from vllm.config import set_current_vllm_config
            from vllm.model_executor.layers.fusion.mm_input_norm import build_mm_input_norm

            with set_current_vllm_config(config):
                module.load_state_dict(build_mm_input_norm(config.model_config).state_dict())


def _reported_name(name: str) -> str:
    """vLLM 0.26 leaves this module out of the names that `load_weights` returns."""
    return name.replace(".routed_experts.", ".")


def _counts_exactly(module: Any) -> bool:
    """Whether a layerwise reload that is short of this module's size has missed a tensor, and not only padding."""
    experts = getattr(module, "w13_weight", None)
    return type(module).__name__.endswith("Linear") or hasattr(experts, "weight_loader_numel")


def _has_nan(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.isnan().any() if tensor.itemsize == 1 else tensor.amax().isnan()  # FP8 has no amax.


def _is_repacked(module: Any, device: torch.device) -> bool:
    """Whether vLLM derives other tensors from this module's weights after loading, so must do so again."""
    method = getattr(module, "quant_method", None)
    is_plain = type(method).__name__ in _UNQUANTIZED_METHODS or _are_plain_experts(module, method)
    is_unchanged = method is None or (device.type == "cuda" and is_plain)
    return not is_unchanged or "MLA" in type(module).__name__


def _are_plain_experts(module: Any, method: Any) -> bool:
    """Triton's kernels read unquantized experts as they are loaded. Those of gpt-oss load in no other way."""
    if getattr(getattr(method, "unquantized_backend", None), "name", None) != "TRITON":
        return False
    # Padding is never written, so it would stay NaN.
    return all(getattr(p, "weight_loader_numel", p.numel()) == p.numel() for p in module.parameters())
