"""A linear layer that adds its weight's gradient to `weight.grad` within the matrix product.

Autograd would write that gradient out, and read it back to add it. On a few rows, this is a tenth of a step.
"""

from typing import Any

import torch
from torch import Tensor


class AccumulatingLinear(torch.nn.Linear):
    """`weight.grad` must be there before the forward pass."""

    def forward(self, input: Tensor) -> Tensor:
        if not input.requires_grad:  # Then `_linear` would have no backward pass.
            return super().forward(input)
        flat = input.flatten(0, -2).to(self.weight.dtype)
        output = _linear(flat, self.weight.detach(), self.weight.grad).unflatten(0, input.shape[:-1])
        return output if self.bias is None else output + self.bias


@torch.library.custom_op("sft::linear", mutates_args=())
def _linear(inputs: Tensor, weight: Tensor, weight_gradient: Tensor) -> Tensor:
    return inputs @ weight.T


@_linear.register_fake
def _linear_shape(inputs: Tensor, weight: Tensor, _: Tensor) -> Tensor:
    return inputs.new_empty(inputs.shape[0], weight.shape[0])


# An operator of its own, because torch.compile would turn `addmm_` into a product and a copy.
@torch.library.custom_op("sft::add_weight_gradient", mutates_args=("weight_gradient",))
def _add_weight_gradient(weight_gradient: Tensor, inputs: Tensor, output_gradient: Tensor) -> None:
    weight_gradient.addmm_(output_gradient.T, inputs)


def _save_for_gradients(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.weight_gradient = inputs[2]


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    inputs, weight = ctx.saved_tensors
    _add_weight_gradient(ctx.weight_gradient, inputs, gradient)
    return gradient @ weight, None, None


_linear.register_autograd(_gradients, setup_context=_save_for_gradients)
