"""GPU memory that can be given back to the driver and taken again at the same addresses.

A CUDA graph holds the addresses of the weights and gradients, and offloading would otherwise move them.
"""

import ctypes
import gc
import weakref
from collections.abc import Sequence
from itertools import accumulate

import torch

from sft.engine.worker.cuda_ipc import DeviceBytes, call_driver
from sft.model.lora import Model

ALIGNMENT = 512
_ON_THE_DEVICE, _READ_AND_WRITE = 1, 3


class FixedModel:
    """Moves a model's parameters into fixed memory, and has room there for the gradients of those `trained`."""

    def __init__(self, model: Model, trained: Sequence[torch.Tensor]) -> None:
        gc.collect()  # If an earlier model were freed during a graph's capture, the capture would fail.
        torch.cuda.empty_cache()
        parameters = list(model.parameters())
        self.weights = FixedMemory(parameters)
        for parameter, fixed in zip(parameters, self.weights.tensors(), strict=True):
            parameter.data = fixed.copy_(parameter.detach())
        torch.cuda.empty_cache()
        self.gradients = FixedMemory(trained)

    @property
    def mapped_bytes(self) -> int:
        return self.weights.mapped_bytes + self.gradients.mapped_bytes


def move_to_fixed_memory(model: Model, adapters: bool) -> None:
    """Move what a quantized or adapted model never offloads out of torch's blocks, which it would keep allocated."""
    tensors = [p.quant_state.absmax for p in model.parameters() if getattr(p, "quant_state", None)]
    tensors += [p for p in model.parameters() if adapters and p.requires_grad]
    if tensors:
        for tensor, fixed in zip(tensors, FixedMemory(tensors).tensors(), strict=True):
            tensor.data = fixed.copy_(tensor.detach())


class FixedMemory:
    """Memory for tensors of these shapes and types. It lives for as long as any tensor in it."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._layouts = [(tensor.nbytes, tensor.dtype, tensor.shape) for tensor in tensors]
        self._offsets = [0, *accumulate(tensor.nbytes + -tensor.nbytes % ALIGNMENT for tensor in tensors)]
        self._range = _AddressRange(self._offsets[-1], tensors[0].device.index)
        self.map, self.unmap = self._range.map, self._range.unmap
        self.map()
        weakref.finalize(self, self._range.free).atexit = False

    @property
    def mapped_bytes(self) -> int:
        return self._offsets[-1] if self._range.is_mapped else 0

    def tensors(self) -> list[torch.Tensor]:
        """Each has a storage of its own, or they would be saved as views of one tensor."""
        pairs = zip(self._offsets, self._layouts, strict=False)
        return [self._at(offset, size).view(dtype).view(shape) for offset, (size, dtype, shape) in pairs]

    def bytes(self) -> torch.Tensor:
        return self._at(0, self._offsets[-1])

    def _at(self, offset: int, size: int) -> torch.Tensor:
        return torch.as_tensor(DeviceBytes(self._range.address.value + offset, size, owner=self), device="cuda")


class _AddressRange:
    """Reserved virtual addresses, with or without physical memory mapped to them."""

    def __init__(self, size: int, device: int) -> None:
        torch.cuda.synchronize(device)  # Also binds this thread to the GPU's context.
        # CUmemAllocationProp and CUmemAccessDesc.
        self._properties = (ctypes.c_int * 8)(1, 0, _ON_THE_DEVICE, device)
        self._access = (ctypes.c_int * 3)(_ON_THE_DEVICE, device, _READ_AND_WRITE)
        page, self.address = ctypes.c_size_t(), ctypes.c_uint64()
        call_driver("cuMemGetAllocationGranularity", ctypes.byref(page), self._properties, 0)
        self._size, zero = ctypes.c_size_t(size + -size % page.value), ctypes.c_uint64()
        call_driver("cuMemAddressReserve", ctypes.byref(self.address), self._size, zero, zero, zero)
        self.is_mapped = False

    def map(self) -> None:
        """Its content is then undefined."""
        if not self.is_mapped:
            memory, zero = ctypes.c_uint64(), ctypes.c_uint64()
            call_driver("cuMemCreate", ctypes.byref(memory), self._size, self._properties, zero)
            try:
                call_driver("cuMemMap", self.address, self._size, zero, memory, zero)
                self.is_mapped = True
            finally:
                call_driver("cuMemRelease", memory)  # The mapping alone keeps it.
            call_driver("cuMemSetAccess", self.address, self._size, self._access, ctypes.c_size_t(1))

    def unmap(self) -> None:
        if self.is_mapped:
            torch.cuda.synchronize()
            self.is_mapped = False
            call_driver("cuMemUnmap", self.address, self._size)

    def free(self) -> None:
        self.unmap()
        call_driver("cuMemAddressFree", self.address, self._size)
