"""AdamW's step for weights whose state is in pinned RAM.

The state passes through a few buffers on the GPU, so that one chunk is copied in while another is copied out.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle

import torch
from torch import Tensor

from sft.training.adamw_kernel import GROUP_SIZE, Operands

_CHUNK_SIZE = 16 << 20
"""In weights."""
_BUFFERS = 4
_IN_RAM = ("mean", "root", "errors")


class StateBuffers:
    """For one batch of weights. They take the room that the step's activations have left."""

    def __init__(self, copies_in: torch.cuda.Stream, copies_out: torch.cuda.Stream) -> None:
        self._in, self._out, self._kernels = copies_in, copies_out, torch.cuda.current_stream()
        memory = torch.empty(_BUFFERS, len(_IN_RAM), _CHUNK_SIZE, dtype=torch.uint8, device=copies_in.device)
        self._buffers = cycle([(buffer, torch.cuda.Event()) for buffer in memory])
        self._in.wait_stream(self._kernels)

    @contextmanager
    def on_gpu(self, chunk: Operands) -> Iterator[Operands]:
        """What a kernel inside writes to the state is copied back. Nothing here waits for the GPU."""
        buffer, copied_out = next(self._buffers)
        in_ram: dict[str, Tensor] = {name: part for name in _IN_RAM if (part := getattr(chunk, name)) is not None}
        copies = {name: buffer[at, : len(part)].view(part.dtype) for at, (name, part) in enumerate(in_ram.items())}
        self._in.wait_event(copied_out)
        with torch.cuda.stream(self._in):
            for name, part in in_ram.items():
                copies[name].copy_(part, non_blocking=True)
        self._kernels.wait_stream(self._in)
        yield chunk._replace(**copies)
        self._out.wait_stream(self._kernels)
        with torch.cuda.stream(self._out):
            for name, part in in_ram.items():
                part.copy_(copies[name], non_blocking=True)
        self._out.record_event(copied_out)

    def close(self) -> None:
        """Later kernels may use the buffers' memory."""
        self._kernels.wait_stream(self._out)


def split_into_chunks(operands: Operands) -> Iterator[Operands]:
    for start in range(0, operands.weight.numel(), _CHUNK_SIZE):
        values = slice(start, start + _CHUNK_SIZE)
        groups = slice(values.start // GROUP_SIZE, values.stop // GROUP_SIZE)
        parts = {
            name: tensor.view(-1)[groups if name.endswith("scales") else values]
            for name, tensor in operands._asdict().items()
            if tensor is not None
        }
        yield operands._replace(**parts)
