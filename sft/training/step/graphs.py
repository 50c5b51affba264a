"""The padding-free step as CUDA graphs. A short step is otherwise bound by kernel launches.

Each length has a graph for the decoder's forward pass and one for its backward pass. Between them, the LM head runs
uncaptured, on only the tokens that carry loss.
"""

import math
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from sft.sampling.fixed_memory import FixedModel
from sft.training.objectives import Example
from sft.training.step import Batch, TrainStep
from sft.training.step.check import is_dense
from sft.training.step.micro_batch import MAX_PADDING_LENGTH, MicroBatch, pack
from sft.training.step.packed import PackedStep

GRAPH_LENGTH_MULTIPLE = 128
MAX_GRAPH_TOKENS = 4096
"""Each length up to this takes time to capture."""


@dataclass(frozen=True)
class _Graphs:
    inputs: MicroBatch
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph
    router_loss: torch.Tensor


class CudaGraphStep(TrainStep):
    """All graphs are captured as it is made, so no later batch can take more memory than there is."""

    fixed_memory: FixedModel

    def __init__(self, step: PackedStep, batch_size: int, longest_row: int, least_usual_tokens: int = 0) -> None:
        self._step = step
        self.fixed_memory = FixedModel(step.model, step.decoder.trained)
        self._gradients = self.fixed_memory.gradients.tensors()
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        inputs = graph_inputs(step.max_tokens, least_usual_tokens, batch_size, longest_row)
        batches = [batch.to(step.model.device) for batch in inputs]
        step.decoder.start_gradients(self._gradients)
        # A capture allows nothing to be compiled or tuned, and no library to set itself up for a stream.
        # A dense model has no kernel that is tuned for each length.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            hidden = _run_decoder(step, batches[0])
            for batch in batches[-1:] if is_dense(step.model) else batches[1:]:
                _run_decoder(step, batch)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # Otherwise the next tensor could keep a large block of those passes allocated.
        self._hidden = torch.empty_like(hidden)
        """Where a forward pass leaves the last hidden states, and the backward pass finds their gradient."""
        # The longest comes first, so that the others fit into its memory.
        self._graphs = {len(batch): self._capture(batch) for batch in batches}
        step.model.zero_grad()

    def collate(self, examples: Sequence[Example]) -> Batch:
        return self._step.collate(examples)

    def forward_backward(self, batch: Batch, num_targets: Any) -> torch.Tensor:
        """`batch` is a whole optimizer step's, so the gradients start from zero."""
        self._step.decoder.start_gradients(self._gradients)
        total = torch.zeros((), device=self._step.model.device)
        for micro_batch in pack(batch["sequences"], int(num_targets), self._step.max_tokens, self._graphs.keys()):
            graphs, hidden = self._graphs[len(micro_batch)], self._hidden[: len(micro_batch)]
            inputs = graphs.inputs
            fits = micro_batch.max_sequences <= inputs.max_sequences and micro_batch.max_seqlen <= inputs.max_seqlen
            assert fits, "the graphs would leave tokens out"
            for static, values in zip(inputs.tensors(), micro_batch.tensors(), strict=True):
                static.copy_(values.pin_memory(), non_blocking=True)
            graphs.forward.replay()
            loss, gradient = self._step.run_head(hidden, micro_batch)
            hidden.copy_(gradient)
            graphs.backward.replay()
            total += loss + graphs.router_loss
        return total

    def logprobs(self, sequences: Sequence[Example]) -> torch.Tensor:
        return self._step.logprobs(sequences)

    def _capture(self, inputs: MicroBatch) -> _Graphs:
        forward_graph, backward_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # The mode is thread_local because another thread may pin memory meanwhile.
        capturing = partial(torch.cuda.graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local")
        static = self._hidden[: len(inputs)]
        with ExitStack() as decoder:
            with capturing(forward_graph):
                hidden, backward = decoder.enter_context(self._step.run_decoder(inputs))
                static.copy_(hidden)
            with capturing(backward_graph), decoder:
                router_loss = backward(static)
        return _Graphs(inputs, forward_graph, backward_graph, router_loss)


def graph_inputs(max_tokens: int, least_usual_tokens: int, batch_size: int, longest_row: int) -> list[MicroBatch]:
    """One for each graph, from the longest. Of the lengths that are seldom needed, only powers of two get one."""
    multiples = range(max_tokens, 0, -GRAPH_LENGTH_MULTIPLE)
    lengths = [n for n in multiples if n >= min(least_usual_tokens, max_tokens) or n.bit_count() == 1]
    max_seqlen = max(longest_row, MAX_PADDING_LENGTH)
    return [
        _blank(length, batch_size + math.ceil((length - shorter) / MAX_PADDING_LENGTH), max_seqlen)
        for length, shorter in pairwise([*lengths, 0])
    ]


def can_capture(step: PackedStep) -> bool:
    """Whether a pass never waits for the GPU. Mamba's layers do, and so do experts on some cards."""
    if step.decoder.activation_checkpointing or step.max_tokens % GRAPH_LENGTH_MULTIPLE:
        return False  # It has run out of memory.
    batch = _blank(step.max_tokens, step.max_tokens // GRAPH_LENGTH_MULTIPLE, GRAPH_LENGTH_MULTIPLE)
    batch = batch.to(step.model.device)
    step.decoder.start_gradients()
    _run_decoder(step, batch)  # Tuning a kernel waits too, but only once.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            _run_decoder(step, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    step.model.zero_grad()
    return not any("called a synchronizing CUDA operation" in str(warning.message) for warning in caught)


def _run_decoder(step: PackedStep, batch: MicroBatch) -> torch.Tensor:
    with step.run_decoder(batch) as (hidden, backward):
        backward(torch.zeros_like(hidden))
    return hidden


def _blank(length: int, max_sequences: int, max_seqlen: int) -> MicroBatch:
    return MicroBatch(
        input_ids=torch.zeros(length, dtype=torch.long),
        position_ids=torch.arange(length) % max_seqlen,
        targets=torch.zeros(length, dtype=torch.long),
        weights=torch.zeros(length, dtype=torch.float32),
        attention_mask=torch.ones(length, dtype=torch.bool),
        num_targets=torch.tensor(1),
        max_sequences=max_sequences,
        max_seqlen=max_seqlen,
    )
