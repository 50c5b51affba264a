"""Passes replayed as CUDA graphs, one for each length. A short step is otherwise bound by Python's launches.

A graph holds the addresses of the weights, so it must not be used where a swap parks them.
"""

from typing import Any

import torch

from sft.data.examples import NO_LOSS
from sft.training.fast.flat import forward_backward
from sft.training.fast.passes import STEP_TARGETS, TARGETS

LENGTH_STEP = 128


class GraphedPasses:
    def __init__(self, model: Any, longest: int) -> None:
        self._model, self._longest = model, longest
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._gradients = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor, torch.Tensor]] = {}

    def run(self, passes: list[torch.Tensor]) -> torch.Tensor:
        """Set the model's gradients to the step's, and return its loss."""
        # The graphs add to these very tensors, which Trainer detaches after every step.
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            parameter.grad = gradient
        if not self._graphs:
            self._warm_up()
            self._capture(self._longest)  # First, so that the shorter ones fit into its memory.
        torch._foreach_zero_(self._gradients)
        total = torch.zeros((), device=self._model.device)
        for lines in passes:
            graph, inputs, loss = self._graphs.get(lines.shape[1]) or self._capture(lines.shape[1])
            inputs.copy_(lines.pin_memory(), non_blocking=True)
            graph.replay()
            total += loss
        return total

    def _warm_up(self) -> None:
        """Libraries set themselves up at their first call on a stream, which a capture does not allow."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            forward_backward(self._model, self._blank(LENGTH_STEP))
        torch.cuda.current_stream().wait_stream(self._stream)

    def _capture(self, length: int) -> tuple[torch.cuda.CUDAGraph, torch.Tensor, torch.Tensor]:
        graph, inputs = torch.cuda.CUDAGraph(), self._blank(length)
        # thread_local: a data loader's thread may pin memory meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            loss = forward_backward(self._model, inputs)
        self._graphs[length] = graph, inputs, loss
        return self._graphs[length]

    def _blank(self, length: int) -> torch.Tensor:
        lines = torch.zeros(4, length, dtype=torch.long, device=self._model.device)
        lines[TARGETS], lines[STEP_TARGETS] = NO_LOSS, 1
        return lines
