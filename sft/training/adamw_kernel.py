"""AdamW's step on flashoptim's state, as one Triton kernel.

The library's own kernel takes no scale for the gradients, and is bound by its divisions rather than by memory.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

GROUP_SIZE = 32
"""So many values of a moment share one scale."""
_GROUPS_IN_A_BLOCK = 64


def adamw_step(
    weight: Tensor,
    errors: Tensor | None,
    gradient: Tensor,
    gradient_scale: Tensor,
    moments: Sequence[Tensor],
    group: Mapping[str, Any],
    step: int,
) -> None:
    """`moments` are the first and its scales, then the second and its scales. `errors` go with bf16 weights."""
    (beta1, beta2), rate, size = group["betas"], group["lr"], weight.numel()
    correction = (1 - beta2**step) ** 0.5
    _adamw[(triton.cdiv(size, GROUP_SIZE * _GROUPS_IN_A_BLOCK),)](
        *(weight, errors, gradient, gradient_scale, *moments, size, float(beta1), float(beta2)),
        *(rate * correction / (1 - beta1**step), group["eps"] * correction, 1.0 - rate * group["weight_decay"]),
        GROUP=GROUP_SIZE,
        GROUPS=_GROUPS_IN_A_BLOCK,
    )


@triton.jit  # type: ignore[untyped-decorator]
def _adamw(
    weights: tl.tensor,
    errors: tl.tensor,
    gradients: tl.tensor,
    gradient_scale: tl.tensor,
    means: tl.tensor,
    mean_scales: tl.tensor,
    roots: tl.tensor,
    root_scales: tl.tensor,
    size: tl.tensor,
    beta1: tl.tensor,
    beta2: tl.tensor,
    step_size: tl.tensor,
    eps: tl.tensor,
    decay: tl.tensor,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """The first moment is stored as 2x / (1 + |x|) in int8, and the second's square root in uint8."""
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    at = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside, group_inside = at < size, group * GROUP < size
    gradient = tl.load(gradients + at, inside, 0.0).to(tl.float32) * tl.load(gradient_scale)
    weight = tl.load(weights + at, inside, 0.0).to(tl.float32)
    if errors is not None:
        weight += tl.load(errors + at, inside, 0).to(tl.float32) * (1 / (127 * 256)) * _power_of_two(weight)
    mean = tl.load(means + at, inside, 0).to(tl.float32)
    mean_scale = tl.load(mean_scales + group, group_inside, 0.0).to(tl.float32)
    mean = libdevice.fast_dividef(mean, 254.0 - tl.abs(mean)) * mean_scale[:, None]
    root_scale = tl.load(root_scales + group, group_inside, 0.0).to(tl.float32) * (1 / 255)
    root = tl.load(roots + at, inside, 0).to(tl.float32) * root_scale[:, None]

    mean = beta1 * mean + (1 - beta1) * gradient
    root = tl.sqrt(beta2 * root * root + (1 - beta2) * gradient * gradient)
    weight = decay * weight - step_size * libdevice.fast_dividef(mean, root + eps)

    rounded = weight.to(weights.dtype.element_ty)
    tl.store(weights + at, rounded, inside)
    if errors is not None:  # In 127ths of half the distance between two bf16 values.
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
