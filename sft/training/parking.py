"""Moving tensors off the GPU and back, without anything that refers to them noticing."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch

_ALIGNMENT = 512


def model_tensors(model: Any) -> list[torch.Tensor]:
    parameters = list(model.parameters())
    return [*parameters, *model.buffers(), *(p.grad for p in parameters if p.grad is not None)]


def optimizer_tensors(optimizer: Any) -> list[torch.Tensor]:
    """The optimizer's state. It has none before its first step."""
    states = optimizer.state.values() if optimizer is not None else ()
    return [value for state in states for value in state.values() if isinstance(value, torch.Tensor)]


class Lot:
    """Host memory in which one group of tensors waits. It is allocated once and used at every swap.

    Storages are emptied and refilled in place, so parameters, ties and views stay the same objects.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._host = torch.empty(0, dtype=torch.uint8)
        self._parked: list[tuple[torch.UntypedStorage, torch.Tensor]] = []

    def copy_out(self, tensors: Iterable[torch.Tensor]) -> None:
        """Start copying. The tensors can still be read until `vacate`."""
        storages = {
            s.data_ptr(): s for t in tensors if t.device == self._device for s in [t.untyped_storage()]
        }
        movable = [storage for storage in storages.values() if storage.nbytes() and storage.resizable()]
        self._parked = list(
            zip(movable, self._places([storage.nbytes() for storage in movable]), strict=True)
        )
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for storage, place in self._parked:
                place.copy_(self._bytes(storage), non_blocking=True)

    def vacate(self) -> None:
        """Finish copying, and give the GPU memory back to the driver, with all that torch has cached."""
        if self._stream:
            self._stream.synchronize()
        for storage, _ in self._parked:
            storage.resize_(0)
        if self._stream:
            torch.cuda.empty_cache()

    def bring_back(self) -> None:
        """Undo whatever part of the above was done."""
        for storage, place in self._parked:
            if not storage.nbytes():
                storage.resize_(place.numel())
                self._bytes(storage).copy_(place, non_blocking=True)
        self._parked = []

    def _bytes(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)

    def _places(self, sizes: list[int]) -> Iterator[torch.Tensor]:
        spans = [size + -size % _ALIGNMENT for size in sizes]
        if sum(spans) > self._host.numel():
            self._host = _pinned(sum(spans)) if self._stream else torch.empty(sum(spans), dtype=torch.uint8)
        offset = 0
        for size, span in zip(sizes, spans, strict=True):
            yield self._host[offset : offset + size]
            offset += span


def _pinned(size: int) -> torch.Tensor:
    """Exactly `size` bytes of page-locked memory. torch's own would round up to a power of two."""
    host = torch.zeros(size, dtype=torch.uint8)  # Touching the pages on all cores makes locking them quick.
    runtime: Any = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(host.data_ptr(), size, 0))
    storage = host.untyped_storage()
    weakref.finalize(host, lambda: runtime.cudaHostUnregister(storage.data_ptr())).atexit = False
    return host
