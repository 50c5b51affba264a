"""A batch's sequences, packed end to end into as few micro-batches as fit."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from sft.training.objectives import Example

MAX_PADDING_LENGTH = 128
"""Longer padding is several sequences, so that its positions stay within any model's context."""


@dataclass(frozen=True)
class MicroBatch:
    """Each tensor has one entry a token, but for `num_targets`."""

    input_ids: Tensor
    position_ids: Tensor
    targets: Tensor
    """The next token."""
    weights: Tensor
    """The weight of predicting it."""
    attention_mask: Tensor
    """False for padding."""
    num_targets: Tensor
    """In the whole optimizer step."""
    max_sequences: int
    """No fewer than it holds. Its padding counts too."""
    max_seqlen: int
    sampled: Tensor | None = None
    """`Example.sampled` of the next token. Only the loss reads it, so it is not among `tensors`."""

    def __len__(self) -> int:
        return len(self.input_ids)

    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self.input_ids, self.position_ids, self.targets, self.weights, self.attention_mask, self.num_targets

    def to(self, device: torch.device) -> "MicroBatch":
        tensors = (to_device(tensor, device) for tensor in self.tensors())
        sampled = None if self.sampled is None else to_device(self.sampled, device)
        return MicroBatch(*tensors, self.max_sequences, self.max_seqlen, sampled)  # type: ignore[arg-type,call-arg]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from memory that is not pinned would wait for the GPU."""
    return tensor.pin_memory().to(device, non_blocking=True) if tensor.is_cpu and device.type == "cuda" else tensor


def pack(
    sequences: Sequence[Example], num_targets: int, max_tokens: int, padded_lengths: Collection[int] = ()
) -> list[MicroBatch]:
    """A sequence that is longer than `max_tokens` gets a micro-batch of its own.

    Each is padded to the shortest of `padded_lengths` that holds it, if one does.
    """
    groups: list[list[Example]] = []
    room = 0
    for sequence in sequences:
        if len(sequence.input_ids) > room:
            groups.append([])
            room = max_tokens
        groups[-1].append(sequence)
        room -= len(sequence.input_ids)
    return [_concatenate(group, max(num_targets, 1), padded_lengths) for group in groups]


def _concatenate(sequences: list[Example], num_targets: int, padded_lengths: Collection[int]) -> MicroBatch:
    length = sum(len(sequence.input_ids) for sequence in sequences)
    sampled = [sequence.sampled for sequence in sequences if sequence.sampled is not None]
    padding = min((padded for padded in padded_lengths if padded >= length), default=length) - length
    pieces = (min(left, MAX_PADDING_LENGTH) for left in range(padding, 0, -MAX_PADDING_LENGTH))
    sequences = [*sequences, *(Example([0] * piece, [0.0] * piece) for piece in pieces)]
    input_ids: list[int] = []
    position_ids: list[int] = []
    weights: list[float] = []
    for sequence in sequences:
        input_ids += sequence.input_ids
        position_ids += range(len(sequence.input_ids))
        weights += [*sequence.weights[1:], 0.0]  # A sequence's last token predicts nothing.
    tokens = torch.tensor(input_ids)
    return MicroBatch(
        input_ids=tokens,
        position_ids=torch.tensor(position_ids),
        targets=tokens.roll(-1),
        weights=torch.tensor(weights, dtype=torch.float32),
        attention_mask=torch.arange(len(tokens)) < length,
        num_targets=torch.tensor(num_targets),
        max_sequences=len(sequences),
        max_seqlen=max(position_ids) + 1,
        sampled=pad(torch.cat(sampled), (0, 0, 0, padding), value=torch.nan).roll(-1, 0) if sampled else None,
    )
