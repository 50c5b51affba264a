"""The layers that mix tokens by a convolution or a recurrent state, so that nothing passes between packed sequences.

transformers keeps packed sequences apart only with some kernels, and those wait for the GPU.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import is_flash_linear_attention_available

from sft.training.step.mixin import add_mixin

_FORGETTING_LOG_DECAY = -40.0
"""It leaves 4e-18 of the state. The kernels add up these logs in float32, so a larger one would round the others."""


def has_convolution(module: torch.nn.Module) -> bool:
    return any(isinstance(child, torch.nn.Conv1d) for child in module.children())


def separate_sequences(module: torch.nn.Module) -> None:
    """Give `module` a forward pass for packed sequences, if it needs one. Each such layer has a convolution."""
    if not has_convolution(module):
        return
    name = type(module).__name__
    forward: type = _PaddedBatches
    if name == "Lfm2ShortConv":
        forward = _ShortConv
    elif name in ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet") and is_flash_linear_attention_available():
        forward = _GatedDeltaNet
    add_mixin(module, forward)


class _ShortConv:
    def forward(self: Any, hidden_states: Tensor, *, seq_idx: Tensor, **_: Any) -> Tensor:
        input_gate, output_gate, inputs = self.in_proj(hidden_states).chunk(3, -1)
        return self.out_proj(output_gate * _causal_convolution(self.conv, input_gate * inputs, seq_idx))


class _GatedDeltaNet:
    """The state is cleared by its own decay, at each sequence's first token."""

    def forward(self: Any, hidden_states: Tensor, *, seq_idx: Tensor, **_: Any) -> Tensor:
        mixed = silu(_causal_convolution(self.conv1d, self.in_proj_qkv(hidden_states), seq_idx))
        query, key, value = mixed.split([self.key_dim, self.key_dim, self.value_dim], -1)
        repeats = self.num_v_heads // self.num_k_heads
        query, key = (part.unflatten(-1, (-1, self.head_k_dim)).repeat_interleave(repeats, 2) for part in (query, key))
        log_decay = -self.A_log.float().exp() * softplus(self.in_proj_a(hidden_states).float() + self.dt_bias)
        log_decay = log_decay.where(_is_same_sequence(seq_idx, 1), _FORGETTING_LOG_DECAY)
        value, beta = value.unflatten(-1, (-1, self.head_v_dim)).contiguous(), self.in_proj_b(hidden_states).sigmoid()
        gate = self.in_proj_z(hidden_states).view(-1, self.head_v_dim)
        output = _gated_delta_rule(self, query, key, value, log_decay, beta)
        return self.out_proj(self.norm(output.reshape_as(gate), gate).view(*hidden_states.shape[:2], -1))


class _PaddedBatches:
    """Any other such layer, as it is, on batches of sequences of similar length that are padded on the right."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, hidden_states: Tensor, *, cu_seq_lens_q: Tensor, **_: Any) -> Tensor:
        sequences = hidden_states[0].split([length for length in cu_seq_lens_q.diff().tolist() if length])
        waiting = sorted(range(len(sequences)), key=lambda index: len(sequences[index]))
        outputs: dict[int, Tensor] = {}
        while waiting:
            longest = len(sequences[waiting[-1]])
            batch = [index for index in waiting if 2 * len(sequences[index]) >= longest]
            del waiting[-len(batch) :]
            padded = pad_sequence([sequences[index] for index in batch], batch_first=True)
            outputs |= zip(batch, super().forward(padded), strict=True)  # type: ignore[misc]
        return torch.cat([outputs[index][: len(sequence)] for index, sequence in enumerate(sequences)])[None]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _gated_delta_rule(module: Any, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    """Despite its name, transformers' function calls flash-linear-attention's kernel."""
    rule = sys.modules[type(module).__module__].torch_chunk_gated_delta_rule
    return rule(query, key, value, g=decay, beta=beta, use_qk_l2norm_in_kernel=True)[0]


def _causal_convolution(convolution: Any, inputs: Tensor, seq_idx: Tensor) -> Tensor:
    """Depthwise, on (1, token, channel). Compiled, it is one kernel."""
    taps, tokens = convolution.weight[:, 0].float().flip(1), inputs.shape[1]
    total = inputs * taps[:, 0]
    for shift in range(1, taps.shape[1]):
        earlier = pad(inputs, (0, 0, shift, 0))[:, :tokens]
        total = total + earlier.where(_is_same_sequence(seq_idx, shift), 0) * taps[:, shift]
    return (total if convolution.bias is None else total + convolution.bias).to(inputs.dtype)


def _is_same_sequence(seq_idx: Tensor, shift: int) -> Tensor:
    """As (1, token, 1): whether the token `shift` places earlier belongs to this one's sequence."""
    return (pad(seq_idx, (shift, 0), value=-1)[:, : seq_idx.shape[1]] == seq_idx)[..., None]
