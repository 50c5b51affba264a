"""The layers of a Llama-like model, run on its own modules and weights. The model itself is not patched."""

from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from sft.training.fast.kernels import PlainKernels, Tensor


def last_hidden(decoder: Any, tokens: Tensor, positions: Tensor, kernels: PlainKernels, recompute: bool) -> Tensor:
    hidden = decoder.embed_tokens(tokens)
    angles = decoder.rotary_emb(hidden, positions[None])
    for layer in decoder.layers:
        if recompute:
            hidden = checkpoint(_layer, layer, hidden, angles, kernels, use_reentrant=False, preserve_rng_state=False)
        else:
            hidden = _layer(layer, hidden, angles, kernels)
    return kernels.norm(decoder.norm, hidden)


def add_weight_gradient(weight: Tensor, inputs: Tensor, output_gradient: Tensor) -> None:
    """Within the matrix product. Autograd would write the gradient out, then read it back to add it."""
    if weight.grad is None:
        weight.grad = output_gradient.T @ inputs
    else:
        weight.grad.addmm_(output_gradient.T, inputs)


def _layer(layer: Any, hidden: Tensor, angles: tuple[Tensor, Tensor], kernels: PlainKernels) -> Tensor:
    attention, mlp = layer.self_attn, layer.mlp
    normed = kernels.norm(layer.input_layernorm, hidden)
    query, key, value = (
        _project(module, normed).unflatten(1, (-1, attention.head_dim))
        for module in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if hasattr(attention, "q_norm"):
        query, key = kernels.norm(attention.q_norm, query), kernels.norm(attention.k_norm, key)
    attended = kernels.attend(*kernels.rotate(query, key, angles), value)
    hidden = hidden + _project(attention.o_proj, attended.flatten(1))
    normed = kernels.norm(layer.post_attention_layernorm, hidden)
    return hidden + _project(
        mlp.down_proj, kernels.gate(_project(mlp.gate_proj, normed), _project(mlp.up_proj, normed))
    )


def _project(module: Any, inputs: Tensor) -> Tensor:
    if type(module) is torch.nn.Linear and module.bias is None and module.weight.requires_grad:
        return _Projection.apply(inputs, module.weight)
    return module(inputs)


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.weight = weight
        context.save_for_backward(inputs)
        return inputs @ weight.T

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        add_weight_gradient(context.weight, context.saved_tensors[0], gradient)
        return gradient @ context.weight, None
