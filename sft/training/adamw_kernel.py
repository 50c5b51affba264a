"""AdamW's step on flashoptim's state, as one Triton kernel for all weights of one size.

The library's own kernel takes no scale for the gradients, and is bound by its divisions rather than by memory. And
a launch for each of an adapter's hundreds of small matrices takes longer than a short step's backward pass.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

GROUP_SIZE = 32
"""So many values of a moment share one scale."""
_GROUPS_IN_A_BLOCK = 64
_VECTOR_BYTES = 16


class Operands(NamedTuple):
    """All are contiguous."""

    weight: Tensor
    gradient: Tensor
    mean: Tensor
    mean_scales: Tensor
    root: Tensor
    root_scales: Tensor
    errors: Tensor | None
    """They go with bf16 weights."""


def adamw_step(batch: Sequence[Operands], gradient_scale: Tensor, group: Mapping[str, Any], step: int) -> None:
    """The weights in `batch` have the same size and dtype."""
    first = batch[0]
    (beta1, beta2), rate, size = group["betas"], group["lr"], first.weight.numel()
    correction = (1 - beta2**step) ** 0.5
    addresses = [0 if tensor is None else tensor.data_ptr() for operands in batch for tensor in operands]
    table = torch.tensor(addresses, pin_memory=True).to(first.weight.device, non_blocking=True)
    _adamw[(triton.cdiv(size, GROUP_SIZE * _GROUPS_IN_A_BLOCK), len(batch))](
        *(table, gradient_scale, size, float(beta1), float(beta2)),
        *(rate * correction / (1 - beta1**step), group["eps"] * correction, 1.0 - rate * group["weight_decay"]),
        DTYPE=getattr(tl, str(first.weight.dtype).removeprefix("torch.")),
        HAS_ERRORS=first.errors is not None,
        ALIGNMENT=1 if any(address % _VECTOR_BYTES for address in addresses) else _VECTOR_BYTES,
        GROUP=GROUP_SIZE,
        GROUPS=_GROUPS_IN_A_BLOCK,
    )


@triton.jit  # type: ignore[untyped-decorator]
def _adamw(
    table: tl.tensor,
    gradient_scale: tl.tensor,
    size: tl.tensor,
    beta1: tl.tensor,
    beta2: tl.tensor,
    step_size: tl.tensor,
    eps: tl.tensor,
    decay: tl.tensor,
    DTYPE: tl.constexpr,
    HAS_ERRORS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """The first moment is stored as 2x / (1 + |x|) in int8, and the second's square root in uint8."""
    row = table + 7 * tl.program_id(1)
    weights = tl.multiple_of(tl.load(row).to(tl.pointer_type(DTYPE)), ALIGNMENT)
    gradients = tl.multiple_of(tl.load(row + 1).to(tl.pointer_type(DTYPE)), ALIGNMENT)
    means = tl.multiple_of(tl.load(row + 2).to(tl.pointer_type(tl.int8)), ALIGNMENT)
    mean_scales = tl.load(row + 3).to(tl.pointer_type(tl.float16))
    roots = tl.multiple_of(tl.load(row + 4).to(tl.pointer_type(tl.uint8)), ALIGNMENT)
    root_scales = tl.load(row + 5).to(tl.pointer_type(tl.float16))
    errors = tl.multiple_of(tl.load(row + 6).to(tl.pointer_type(tl.int8)), ALIGNMENT)
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    at = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside, group_inside = at < size, group * GROUP < size
    gradient = tl.load(gradients + at, inside, 0.0).to(tl.float32) * tl.load(gradient_scale)
    weight = tl.load(weights + at, inside, 0.0).to(tl.float32)
    if HAS_ERRORS:
        weight += tl.load(errors + at, inside, 0).to(tl.float32) * (1 / (127 * 256)) * _power_of_two(weight)
    mean = tl.load(means + at, inside, 0).to(tl.float32)
    mean_scale = tl.load(mean_scales + group, group_inside, 0.0).to(tl.float32)
    mean = libdevice.fast_dividef(mean, 254.0 - tl.abs(mean)) * mean_scale[:, None]
    root_scale = tl.load(root_scales + group, group_inside, 0.0).to(tl.float32) * (1 / 255)
    root = tl.load(roots + at, inside, 0).to(tl.float32) * root_scale[:, None]

    mean = beta1 * mean + (1 - beta1) * gradient
    root = tl.sqrt(beta2 * root * root + (1 - beta2) * gradient * gradient)
    weight = decay * weight - step_size * libdevice.fast_dividef(mean, root + eps)

    rounded = weight.to(DTYPE)
    tl.store(weights + at, rounded, inside)
    if HAS_ERRORS:  # In 127ths of half the distance between two bf16 values.
        error = libdevice.fast_dividef(weight - rounded, _power_of_two(rounded.to(tl.float32))) * (127 * 256)
        tl.store(errors + at, libdevice.float2int_rn(tl.clamp(error, -127.0, 127.0)).to(tl.int8), inside)
    mean_scale = tl.maximum(tl.max(tl.abs(mean), 1), 1e-12)
    root_scale = tl.maximum(tl.max(root, 1), 1e-12)
    mean = libdevice.fast_dividef(254.0 * mean, mean_scale[:, None] + tl.abs(mean))
    tl.store(means + at, libdevice.float2int_rn(mean).to(tl.int8), inside)
    tl.store(roots + at, libdevice.float2int_rn(root * (255.0 / root_scale)[:, None]).to(tl.uint8), inside)
    tl.store(mean_scales + group, mean_scale.to(tl.float16), group_inside)
    tl.store(root_scales + group, root_scale.to(tl.float16), group_inside)


@triton.jit  # type: ignore[untyped-decorator]
def _power_of_two(values: tl.tensor) -> tl.tensor:
    """The largest that is at most the value's size, or the smallest normal number."""
    return tl.maximum(values.to(tl.int32, bitcast=True) & 0x7F800000, 0x00800000).to(tl.float32, bitcast=True)
