"""Offloading tensors to RAM and reloading them in place, so that nothing that refers to them notices."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from sft.distributed.sharding import to_local
from sft.model.footprint import measure_gpu
from sft.model.lora import Model
from sft.sampling.fixed_memory import ALIGNMENT, FixedMemory, FixedModel
from sft.sampling.host_memory import PinnedPool, pinned_empty
from sft.settings.engine import SwapMode

_BLOCK_BYTES = 512 << 20
"""Small, because one long-lived tensor that lands in a block's spare end keeps all of it on the GPU."""


def model_tensors(model: Model) -> list[torch.Tensor]:
    parameters = list(model.parameters())
    return list(map(to_local, [*parameters, *model.buffers(), *(p.grad for p in parameters if p.grad is not None)]))


def optimizer_tensors(optimizer: Any) -> list[torch.Tensor]:
    """The optimizer's state. It has none before its first step."""
    if optimizer is None:
        return []
    inner = getattr(optimizer, "optimizer", optimizer)  # Inside accelerate's wrapper.
    states = optimizer.state.values()
    if hasattr(inner, "state_tensors"):  # The compensated optimizer's moments are objects that hold tensors.
        states = [inner.state_tensors(parameter) for parameter in inner.state]
    return [value for state in states for value in state.values() if isinstance(value, torch.Tensor)]


class Offloader:
    """The trainer's side of a swap: `release_cache`, `offload`, `free_gpu`, and afterwards `reload` and `wait`."""

    def __init__(self, device: torch.device, fixed: FixedModel | None = None, pinned: PinnedPool | None = None) -> None:
        self._device, self._fixed = device, fixed
        pinned = pinned or PinnedPool()
        self._weights = _FixedHostBuffer(device, pinned, fixed.weights) if fixed else _HostBuffer(device, pinned)
        self._optimizer = _HostBuffer(device, pinned)

    def release_cache(self) -> None:
        """Give the driver the memory that gradients and activations took."""
        if self._fixed:
            self._fixed.gradients.unmap()
        elif self._device.type == "cuda":
            # Each workspace would keep the whole block that it lies in. CUDA graphs need theirs to stay.
            torch._C._cuda_clearCublasWorkspaces()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def free_bytes(self) -> float:
        return torch.cuda.mem_get_info(self._device)[0] if self._device.type == "cuda" else math.inf

    def usable_bytes(self) -> float:
        """What the trainer holds of the GPU, and what it could still take."""
        gpu, fixed = measure_gpu(self._device), self._fixed.mapped_bytes if self._fixed else 0
        return gpu.available + fixed if gpu else math.inf

    def offload(self, mode: SwapMode, model: Model, optimizer: Any, keep_adapters: bool = False) -> None:
        """Start copying what `mode` offloads. It stays usable until `free_gpu`, and after that through `read`."""
        self._optimizer.copy_to_host([] if mode == "park_nothing" else optimizer_tensors(optimizer))
        weights = model_tensors(model) if mode in ("park_all", "cold") else []
        self._weights.copy_to_host([tensor for tensor in weights if not (keep_adapters and tensor.requires_grad)])

    def read(self, weight: torch.Tensor) -> torch.Tensor:
        """The weight's values, on the GPU or in RAM."""
        return self._weights.read(weight)

    def free_gpu(self) -> None:
        """Free what has been offloaded so far. More may be offloaded afterwards."""
        self._optimizer.free_gpu()
        self._weights.free_gpu()
        self.release_cache()

    def reload(self) -> None:
        """Undo whatever part of the above was done. On return the model can run, and after `wait` it can train."""
        self._weights.allocate_gpu()
        self._optimizer.allocate_gpu()
        if self._fixed:
            self._fixed.gradients.map()
        self._weights.copy_to_gpu()
        self._optimizer.copy_to_gpu(after=self._weights)
        self._weights.wait()

    def wait(self) -> None:
        self._optimizer.wait()


class _HostBuffer:
    """RAM for one group of tensors. It is allocated once and used at every swap.

    Storages are emptied and refilled in place, so parameters, ties and views stay the same objects.
    """

    def __init__(self, device: torch.device, pinned: PinnedPool) -> None:
        self._device, self._pinned = device, pinned
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._host = torch.empty(0, dtype=torch.uint8)
        self._copies: list[tuple[torch.UntypedStorage, torch.Tensor]] = []
        """Each offloaded storage, with its part of `_host`."""
        self._gpu_is_freed = False

    def copy_to_host(self, tensors: Sequence[torch.Tensor]) -> None:
        """Start copying, unless the buffer is already in use."""
        if self._copies:
            return
        storages, self._gpu_is_freed = self._storages_of(tensors), False
        self._copies = list(zip(storages, self._host_parts([storage.nbytes() for storage in storages]), strict=True))
        with self._on_side_stream():
            for storage, copy in self._copies:
                copy.copy_(self._as_bytes(storage), non_blocking=True)

    def free_gpu(self) -> None:
        """Finish copying, and free the tensors' memory."""
        self.wait()
        self._gpu_is_freed = True
        for storage, _ in self._copies:
            storage.resize_(0)

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self._gpu_is_freed:
            return tensor
        own = tensor.untyped_storage()
        copy = next((copy for storage, copy in self._copies if storage is own), None)
        if copy is None:
            return tensor
        return copy.view(tensor.dtype)[tensor.storage_offset() :].as_strided(tensor.shape, tensor.stride())

    def allocate_gpu(self) -> None:
        """Allocate what `free_gpu` freed. The driver is slow at that while a copy runs, so it comes first."""
        waiting = [(storage, copy) for storage, copy in reversed(self._copies) if not storage.nbytes()]
        while waiting:
            block = [waiting.pop()]
            size = block[0][1].nbytes
            while waiting and size < _BLOCK_BYTES:
                block.append(waiting.pop())
                size += block[-1][1].nbytes
            # torch caches this block and cuts the storages from it: one call to the driver, and not hundreds.
            torch.empty(size, dtype=torch.uint8, device=self._device)
            for storage, copy in block:
                storage.resize_(copy.nbytes)

    def copy_to_gpu(self, after: "_HostBuffer | None" = None) -> None:
        """Start copying. The tensors must not be used until `wait` returns."""
        if after and after._stream and self._stream:
            self._stream.wait_stream(after._stream)
        if self._gpu_is_freed:
            with self._on_side_stream():
                for storage, copy in self._copies:
                    self._as_bytes(storage).copy_(copy, non_blocking=True)
        self._copies, self._gpu_is_freed = [], False

    def wait(self) -> None:
        if self._stream:
            self._stream.synchronize()

    def _storages_of(self, tensors: Sequence[torch.Tensor]) -> list[torch.UntypedStorage]:
        on_device = [tensor.untyped_storage() for tensor in tensors if tensor.device == self._device]
        storages = {storage.data_ptr(): storage for storage in on_device}.values()
        # Most storages are tiny, such as an optimizer's scales. Each would cost a call and free nothing.
        tiny = sum(storage.nbytes() for storage in storages) // 10_000
        return [storage for storage in storages if storage.nbytes() > tiny and storage.resizable()]

    def _on_side_stream(self) -> AbstractContextManager[object]:
        if not self._stream:
            return nullcontext()
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        return torch.cuda.stream(self._stream)

    def _as_bytes(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)

    def _host_parts(self, sizes: list[int]) -> Iterator[torch.Tensor]:
        padded = [size + -size % ALIGNMENT for size in sizes]
        if sum(padded) > self._host.numel():
            host = self._pinned.take(sum(padded))
            if host is None:
                host = pinned_empty(sum(padded)) if self._stream else torch.empty(sum(padded), dtype=torch.uint8)
            self._host = host
        offset = 0
        for size, padded_size in zip(sizes, padded, strict=True):
            yield self._host[offset : offset + size]
            offset += padded_size


class _FixedHostBuffer(_HostBuffer):
    """For weights that lie in one piece of fixed memory. The model's buffers stay, since CUDA graphs hold them too."""

    def __init__(self, device: torch.device, pinned: PinnedPool, memory: FixedMemory) -> None:
        super().__init__(device, pinned)
        self._memory, self._storage = memory, memory.bytes().untyped_storage()

    def _storages_of(self, tensors: Sequence[torch.Tensor]) -> list[torch.UntypedStorage]:
        return [self._storage] if tensors else []

    def free_gpu(self) -> None:
        self.wait()
        if self._copies:
            self._gpu_is_freed = True
            self._memory.unmap()

    def allocate_gpu(self) -> None:
        self._memory.map()
