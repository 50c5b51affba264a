"""The vLLM worker extension that takes weights and proves which ones it holds."""

import json
import traceback
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from .checksum import Checksum
from .cuda_ipc import SharedMemory

_EXCHANGE = Path(__file__).parents[1]
_KEPT_AS_LOADED = {"UnquantizedLinearMethod", "UnquantizedEmbeddingMethod"}


class Extension:
    """Mixed into vLLM's workers, and called through /collective_rpc. Each is sent whole tensors and keeps its part."""

    def sft_call(self: Any, request: str) -> dict[str, Any]:
        message = json.loads(request)
        try:
            with torch.no_grad():
                if message["do"] == "probe":
                    return _probe(message["parcel"], self.device)
                if message["do"] == "begin":
                    self._sft_load = _Load(self.get_model(), self.model_config, self.device)
                elif message["do"] == "take":
                    self._sft_load.take(message["parcel"])
                else:
                    return vars(self).pop("_sft_load").finish() | {"workers": self.parallel_config.world_size}
            return {}
        except Exception as error:  # An exception that reached vLLM could take the server down.
            traceback.print_exc()
            return {"error": f"{type(error).__name__}: {error}"}


class _Parcels:
    """Unpacks what the trainer sends. A parcel's tensors are valid until the reply to it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory: SharedMemory | None = None

    def unpack(self, parcel: dict[str, Any]) -> dict[str, torch.Tensor]:
        if "file" in parcel:
            return load_file(_EXCHANGE / parcel["file"], device=str(self._device))
        if self._memory is None or self._memory.handle != parcel["handle"]:
            self.close()
            self._memory = SharedMemory(parcel["size"], parcel["handle"])
        return {
            name: self._memory.tensor(offset, getattr(torch, dtype), shape)
            for name, offset, dtype, shape in parcel["tensors"]
        }

    def close(self) -> None:
        if self._memory:
            self._memory.close()
        self._memory = None


def _probe(parcel: dict[str, Any], device: torch.device) -> dict[str, Any]:
    parcels, checksum = _Parcels(device), Checksum()
    try:
        for name, tensor in parcels.unpack(parcel).items():
            checksum.add(name, tensor)
        return {"checksum": checksum.hexdigest()}
    finally:
        parcels.close()


class _Load:
    """One replacement of all the model's weights."""

    def __init__(self, model: Any, config: Any, device: torch.device) -> None:
        self._model, self._config, self._device = model, config, device
        self._parcels = _Parcels(device)
        self._checksum = Checksum()
        self._unloaded = {name for name, _ in model.named_parameters()}
        # vLLM counts a fused parameter as loaded once any part of it is. What is never written stays NaN.
        for parameter in self._floats().values():
            parameter.fill_(torch.nan)
        self._layerwise = any(_is_repacked(module, device) for module in model.modules())
        if self._layerwise:
            from vllm.model_executor.model_loader.reload import initialize_layerwise_reload

            initialize_layerwise_reload(model)
            # The model now has the parameters of a checkpoint. The others, such as FP8's scales, are derived.
            self._unloaded &= {name for name, _ in model.named_parameters()}

    def take(self, parcel: dict[str, Any]) -> None:
        tensors = self._parcels.unpack(parcel)
        for name, tensor in tensors.items():
            self._checksum.add(name, tensor)
        # A layerwise reload holds on to tensors until their layer is complete, maybe past this parcel.
        weights = [(name, tensor.clone() if self._layerwise else tensor) for name, tensor in tensors.items()]
        loaded = self._model.load_weights(weights)
        self._unloaded = set() if loaded is None else self._unloaded - set(loaded)
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def finish(self) -> dict[str, Any]:
        if self._layerwise:
            from vllm.model_executor.model_loader.reload import layerwise

            # It builds each layer in fresh memory, where no NaN marks a part that never came.
            for name, module in self._model.named_modules():
                progress = layerwise.get_layerwise_info(module)
                if type(module).__name__.endswith("Linear") and progress.can_load() and progress.load_numel:
                    self._unloaded.add(name)
            layerwise.finalize_layerwise_reload(self._model, self._config)
        floats = self._floats()
        poisoned = torch.stack([_has_nan(parameter) for parameter in floats.values()]).tolist()
        self._unloaded |= {name for name, bad in zip(floats, poisoned, strict=True) if bad}
        self._parcels.close()
        if self._layerwise and self._device.type == "cuda":
            torch.cuda.empty_cache()  # The KV cache needs the room in which the layers were built.
        return {"checksum": self._checksum.hexdigest(), "unloaded": sorted(self._unloaded)}

    def _floats(self) -> dict[str, torch.Tensor]:
        return {name: p.data for name, p in self._model.named_parameters() if p.is_floating_point() and p.numel()}


def _has_nan(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.isnan().any() if tensor.itemsize == 1 else tensor.amax().isnan()  # FP8 has no amax.


def _is_repacked(module: Any, device: torch.device) -> bool:
    """Whether vLLM derives other tensors from this module's weights after loading, so must do so again."""
    method = getattr(module, "quant_method", None)
    kept = method is None or (device.type == "cuda" and type(method).__name__ in _KEPT_AS_LOADED)
    return not kept or "MLA" in type(module).__name__
