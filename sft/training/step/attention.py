"""Causal attention within each sequence of a packed micro-batch, as an attention function for transformers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedConfig

from sft.model.forward import without_cudnn
from sft.model.kv_cache import attention_shape, has_attention, layer_types

ATTENTION = "sft_packed"
"""transformers knows no mask function by this name, so it builds no masks."""
_MIN_CUDNN_TOKENS = 16_384
"""From this length on, cuDNN's faster attention repays the plan that it builds for each length."""
MAX_FLASH_HEAD_DIM = 256
_MAX_MASKED_TOKENS = 2048
"""Up to this length, one mask over all sequences costs less than a call for each, and a CUDA graph can capture it."""
_MAX_SHORT_TOKENS = 2048
"""Of a sequence. Up to this length, `short_attention` is faster than FlashAttention 2."""
_NOT_HONOURED = ("indices", "block_indices", "position_bias")
"""Sparse attention selects all tokens of a short row, so the trial would not show that these are left out."""


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    cu_seq_lens_q: Tensor,
    max_length_q: int,
    seq_idx: Tensor,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (1, head, token, head_dim) and gives (1, token, head, head_dim). `s_aux` holds each head's sink."""
    if attention_mask is not None:
        raise NotImplementedError("the model brings its own attention mask")
    if any(others.get(name) is not None for name in _NOT_HONOURED):
        raise NotImplementedError("the model's attention is sparse, or has a bias")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key = query.to(value.dtype), key.to(value.dtype)  # Some models rotate them in float32.
    if (
        softcap
        or not _suits_flash(query, value)
        or (not sliding_window and s_aux is None and _suits_cudnn(query, max_length_q))
    ):
        output = _masked_attention(query, key, value, seq_idx[0], cu_seq_lens_q, scale, sliding_window, softcap, s_aux)
        return output.transpose(1, 2).contiguous(), None
    query, key, value = (part[0].transpose(0, 1).contiguous() for part in (query, key, value))
    return _flash(query, key, value, s_aux, cu_seq_lens_q, max_length_q, scale, sliding_window)[0][None], None


AttentionInterface.register(ATTENTION, packed_attention)


def kernel_warm_ups(config: PreTrainedConfig) -> list[Callable[[], object]]:
    """Calls that compile the Triton kernels for the model's first attention layer, if it takes any."""
    index = next((index for index, kind in enumerate(layer_types(config)) if has_attention(kind)), None)
    if index is None:
        return []
    heads, key_heads, head_dim = attention_shape(config.per_layer_config[index])
    query, key = (torch.zeros(1, count, head_dim, dtype=torch.bfloat16, device="cuda") for count in (heads, key_heads))
    if not _is_short(query, 1):
        return []
    from sft.training.step import short_attention

    logsumexp, cu_seqlens = torch.zeros(heads, 1, device="cuda"), torch.arange(2, dtype=torch.int32, device="cuda")
    return [
        partial(short_attention.forward, query, key, key, cu_seqlens, 1.0, None),
        partial(short_attention.backward, query, query, key, key, query, logsumexp, cu_seqlens, 1.0, None),
    ]


def _suits_flash(query: Tensor, value: Tensor) -> bool:
    if not value.is_cuda or value.dtype != torch.bfloat16:
        return False
    return not (query.shape[-1] > MAX_FLASH_HEAD_DIM or query.shape[-1] % 8 or query.shape[-1] != value.shape[-1])


def _suits_cudnn(query: Tensor, max_seqlen: int) -> bool:
    return max_seqlen >= _MIN_CUDNN_TOKENS and max_seqlen == query.shape[2]


def _is_short(query: Tensor, max_seqlen: int) -> bool:
    """The kernels' blocks are sized for Hopper."""
    is_hopper = torch.cuda.get_device_capability(query.device)[0] == 9
    return is_hopper and max_seqlen <= _MAX_SHORT_TOKENS and query.shape[-1] in (64, 128)


# torch.nn.attention.varlen wraps the same kernels, without sinks and with arguments that differ between versions.
@torch.library.custom_op("sft::flash_attention", mutates_args=())
def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    cu_seqlens: Tensor,
    max_seqlen: int,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor]:
    """The output as (token, head, head_dim), and the log of the softmax's denominator as (head, token)."""
    if _is_short(query, max_seqlen):
        from sft.training.step import short_attention  # A machine without a GPU may lack Triton.

        output, logsumexp = short_attention.forward(query, key, value, cu_seqlens, scale, window)
    else:
        output, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
            *(query, key, value, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, 0.0, True, False),
            **_flash_options(scale, window),
        )
    if sinks is None:
        return output, logsumexp
    # A sink only adds to the denominator. Given these two, the backward kernel is right as it is.
    with_sinks = torch.logaddexp(logsumexp, sinks[:, None].float())
    return output.mul_((logsumexp - with_sinks).exp().T[..., None]), with_sinks


@torch.library.custom_op("sft::flash_attention_backward", mutates_args=())
def _flash_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    if _is_short(query, max_seqlen):
        from sft.training.step import short_attention

        return short_attention.backward(gradient, query, key, value, output, logsumexp, cu_seqlens, scale, window)
    no_dropout_state = query.new_empty(2, dtype=torch.uint64)
    return torch.ops.aten._flash_attention_backward(
        *(gradient, query, key, value, output, logsumexp, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, 0.0, True),
        *(no_dropout_state, no_dropout_state),
        **_flash_options(scale, window),
    )


@_flash.register_fake
def _flash_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(query), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


@_flash_backward.register_fake
def _flash_backward_shapes(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)


def _flash_options(scale: float, window: int | None) -> dict[str, Any]:
    return {"scale": scale} | ({"window_size_left": window - 1, "window_size_right": 0} if window else {})


def _save_for_flash_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.options = inputs[5:]


def _flash_gradients(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, sinks, cu_seqlens, output, logsumexp = ctx.saved_tensors
    gradients = _flash_backward(gradient.contiguous(), query, key, value, output, logsumexp, cu_seqlens, *ctx.options)
    of_sinks = None
    if ctx.needs_input_grad[3]:
        share = (sinks[:, None].float() - logsumexp).exp()
        of_sinks = -(share * (gradient.float() * output).sum(-1).T).sum(1).to(sinks.dtype)
    return *gradients, of_sinks, None, None, None, None


_flash.register_autograd(_flash_gradients, setup_context=_save_for_flash_gradients)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _masked_attention(
    query: Tensor, key: Tensor, value: Tensor, sequence_ids: Tensor, cu_seqlens: Tensor, *options: Any
) -> Tensor:
    """For what FlashAttention does not take: a CPU, float32, a soft cap, or heads of more than 256."""
    if len(sequence_ids) <= _MAX_MASKED_TOKENS:
        return _attend(query, key, value, sequence_ids, *options)
    lengths = [length for length in cu_seqlens.diff().tolist() if length]
    sequences = zip(query.split(lengths, 2), key.split(lengths, 2), value.split(lengths, 2), strict=True)
    return torch.cat([_attend(*sequence, None, *options) for sequence in sequences], 2)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequence_ids: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Without `sequence_ids`, the tokens are one sequence."""
    tokens, mask = query.shape[2], None
    needs_scores = bool(softcap) or sinks is not None
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    if sequence_ids is not None or needs_scores or tokens > (window or tokens):
        mask = torch.ones(tokens, tokens, dtype=torch.bool, device=query.device).tril().triu(1 - (window or tokens))
        if sequence_ids is not None:
            mask &= sequence_ids[:, None] == sequence_ids
    elif tokens >= _MIN_CUDNN_TOKENS:
        return scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)
    if mask is None or not needs_scores:
        with without_cudnn():
            return scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale)
    scores = (query @ key.mT).float() * scale
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores).masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[None, :, None, None].expand(-1, -1, tokens, 1)], -1)
    return scores.softmax(-1)[..., :tokens].to(value.dtype) @ value
