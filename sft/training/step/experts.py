"""A mixture's experts on a GPU, as an experts function for transformers.

On a few rows, each expert sees few tokens, and the time goes into moving its weights and their gradient. So that
gradient is written straight to `weight.grad`, which therefore need not be zeroed either.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from peft.tuners.lora import ParamWrapper
from torch import Tensor
from torch.nn.functional import grouped_mm, pad
from transformers.integrations.moe import ExpertsInterface

from sft.training.step.mixin import add_mixin

_EXPERTS = "sft_grouped_mm"
_BLOCK = 128
_TOKENS_BLOCK = 32


def use_grouped_experts(decoder: Any, has_gradient: Tensor) -> set[Tensor]:
    """Returns the weights whose gradients are added to `weight.grad` if `has_gradient`, and otherwise replace it."""
    if decoder.config._experts_implementation != "grouped_mm":
        return set()
    decoder.config._experts_implementation = _EXPERTS
    all_experts = [module for module in decoder.modules() if hasattr(module, "has_gate")]
    for experts in all_experts:
        experts.has_gradient, experts.adapters = has_gradient, {}
    for wrapper in decoder.modules():
        if isinstance(wrapper, ParamWrapper) and wrapper.get_base_layer() in all_experts:
            (name,) = wrapper.active_adapters
            factors = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.scaling[name]
            wrapper.get_base_layer().adapters[wrapper.parameter_name] = factors
            add_mixin(wrapper, _WithoutMerging)
    return {weight for experts in all_experts for weight in experts.parameters(recurse=False) if weight.ndim == 3}


class _WithoutMerging:
    """PEFT would merge the adapter into a copy of all experts, and keep that for the backward pass."""

    def forward(self: Any, *arguments: Any, **options: Any) -> Tensor:
        return self.base_layer(*arguments, **options)


def grouped_experts(module: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    tokens, top_k = top_k_index.shape
    expert_ids, order = top_k_index.flatten().sort(stable=True)
    every_id = torch.arange(module.num_experts, device=hidden.device)
    ends = torch.searchsorted(expert_ids, every_id, right=True, out_int32=True)

    def oriented(weight: Tensor) -> Tensor:
        return weight if module.is_transposed else weight.mT

    def project(inputs: Tensor, name: str) -> Tensor:
        weight = getattr(module, name)
        inputs = inputs.to(weight.dtype)
        if isinstance(weight, torch.nn.Parameter) and weight.grad is not None:
            output = _grouped_linear(
                inputs, oriented(weight.detach()), ends, oriented(weight.grad), module.has_gradient
            )
        else:
            output = _grouped_linear(inputs, oriented(weight), ends, None, None)
        if name in module.adapters:
            output = output + _low_rank(inputs, ends, *module.adapters[name])
        if not module.has_bias:
            return output
        # As a product, since the gradient of a lookup adds up in bf16 and in any order.
        return output + (expert_ids[:, None] == every_id).to(output.dtype) @ getattr(module, f"{name}_bias")

    inverse = _scatter(torch.arange(len(order), device=order.device), order)
    by_expert = _scatter(hidden.repeat_interleave(top_k, 0), inverse)
    if module.has_gate:
        activated = module._apply_gate(project(by_expert, "gate_up_proj"))
    else:
        activated = module.act_fn(project(by_expert, "up_proj"))
    by_token = _scatter(project(activated, "down_proj"), order).unflatten(0, (tokens, top_k))
    return (by_token * top_k_weights[..., None]).sum(1).to(hidden.dtype)


ExpertsInterface.register(_EXPERTS, grouped_experts)


def _low_rank(inputs: Tensor, ends: Tensor, lora_a: Tensor, lora_b: Tensor, scaling: float) -> Tensor:
    """PEFT stacks the experts' A as (expert, rank, in), and their B as (out, rank, expert)."""
    down, up = lora_a.unflatten(0, (len(ends), -1)), lora_b.unflatten(1, (-1, len(ends))).permute(2, 1, 0)
    padding = 0, 0, 0, -down.shape[1] % 8  # `grouped_mm` takes rows in multiples of 16 bytes.
    down, up = (pad(factor.to(inputs.dtype), padding).contiguous() for factor in (down, up))
    return _grouped_linear(scaling * _grouped_linear(inputs, down.mT, ends, None, None), up, ends, None, None)


def _scatter(rows: Tensor, places: Tensor) -> Tensor:
    """A permutation. The gradient of a scatter is a gather, where that of a gather needs atomic additions."""
    return torch.empty_like(rows).index_put((places,), rows)


@torch.library.custom_op("sft::grouped_linear", mutates_args=())
def _grouped_linear(
    inputs: Tensor, weight: Tensor, ends: Tensor, weight_gradient: Tensor | None, has_gradient: Tensor | None
) -> Tensor:
    """`weight` is (expert, in, out). `ends` says where each expert's rows of `inputs` end.

    It is an operator also without a `weight_gradient`, since torch.compile gives `grouped_mm` strides that it refuses.
    """
    return grouped_mm(inputs.contiguous(), weight, offs=ends).contiguous()


@_grouped_linear.register_fake
def _grouped_linear_shape(inputs: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return inputs.new_empty(inputs.shape[0], weight.shape[2])


@torch.library.custom_op("sft::write_experts_gradient", mutates_args=("weight_gradient",))
def _write_gradient(
    weight_gradient: Tensor, inputs: Tensor, output_gradient: Tensor, ends: Tensor, has_gradient: Tensor
) -> None:
    left, right = inputs.contiguous(), output_gradient.contiguous()
    if not weight_gradient.is_contiguous():
        weight_gradient, left, right = weight_gradient.mT, right, left
    experts, rows, columns = weight_gradient.shape
    grid = triton.cdiv(columns, _BLOCK), triton.cdiv(rows, _BLOCK), experts
    _outer_products[grid](weight_gradient, left, right, ends, has_gradient, rows, columns, _BLOCK, _TOKENS_BLOCK)


@triton.jit  # type: ignore[untyped-decorator]
def _outer_products(
    result: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    ends: tl.tensor,
    accumulate: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS_BLOCK: tl.constexpr,
) -> None:
    """One tile of `left.T @ right` over one expert's tokens."""
    expert = tl.program_id(2)
    row, column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    begin, end = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(begin, end, TOKENS_BLOCK):
        token = (start + tl.arange(0, TOKENS_BLOCK)).to(tl.int64)[:, None]
        lefts = tl.load(left + token * ROWS + row[None, :], (token < end) & (row[None, :] < ROWS), 0.0)
        rights = tl.load(right + token * COLUMNS + column[None, :], (token < end) & (column[None, :] < COLUMNS), 0.0)
        total = tl.dot(tl.trans(lefts), rights, total)
    tile = result + (expert.to(tl.int64) * ROWS + row[:, None]) * COLUMNS + column[None, :]
    inside = (row[:, None] < ROWS) & (column[None, :] < COLUMNS)
    if tl.load(accumulate):
        total += tl.load(tile, inside, 0.0).to(tl.float32)
    tl.store(tile, total.to(result.dtype.element_ty), inside)


def _save_for_gradients(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, weight, ends, ctx.weight_gradient, ctx.has_gradient = inputs
    is_trained = weight.requires_grad or ctx.weight_gradient is not None
    ctx.save_for_backward(inputs[0] if is_trained else None, weight, ends)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (inputs, weight, ends), of_weight = ctx.saved_tensors, None
    if ctx.weight_gradient is not None:
        _write_gradient(ctx.weight_gradient, inputs, gradient, ends, ctx.has_gradient)
    elif ctx.needs_input_grad[1]:
        of_weight = weight.new_empty(weight.shape)
        _write_gradient(of_weight, inputs, gradient, ends, ends.new_zeros(()))
    return _grouped_linear(gradient, weight.mT, ends, None, None), of_weight, None, None, None


_grouped_linear.register_autograd(_gradients, setup_context=_save_for_gradients)
