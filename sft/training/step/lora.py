"""LoRA's linear layers in the padding-free step. They compute on copies of the adapters, in the model's dtype."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn import Parameter

from sft.training.step.lora_ops import lora_linears
from sft.training.step.mixin import add_mixin

_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_TENSORS_AT_ONCE = 64
"""So many gradients are converted together: few kernels, and no second copy of all of them."""


class LoraLayers:
    def __init__(self, decoder: torch.nn.Module, dtype: torch.dtype) -> None:
        groups = [layers for parent in decoder.modules() for layers in _by_input(parent, dtype)]
        self._groups = [_Group(layers, dtype) for layers in groups]
        self._adapters = [adapter for group in self._groups for adapter in group.adapters]
        self._copies = [copy for group in self._groups for copy in group.copies()]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around a forward and a backward pass, whose gradients are then added to the adapters'."""
        for group in self._groups:
            group.begin()
        if self._groups:
            with torch.no_grad():
                torch._foreach_copy_(self._copies, self._adapters)
        try:
            yield
            self._add_gradients()
        finally:
            for group in self._groups:
                group.end()

    def _add_gradients(self) -> None:
        pairs = [pair for group in self._groups for pair in group.gradients()]
        for start in range(0, len(pairs), _TENSORS_AT_ONCE):
            totals, gradients = zip(*pairs[start : start + _TENSORS_AT_ONCE], strict=True)
            converted = [torch.empty_like(total) for total in totals]
            torch._foreach_copy_(converted, gradients)
            torch._foreach_add_(totals, converted)


class _Group:
    """Layers that usually take the same input. The first that is called computes for all, with their `a` stacked."""

    _inputs: Tensor | None
    _outputs: list[Tensor | None]
    """What was computed from `_inputs` for the layers that have not been called yet."""

    def __init__(self, layers: list[Any], dtype: torch.dtype) -> None:
        (name,) = layers[0].active_adapters
        a, b = ([getattr(layer, factor)[name].weight for layer in layers] for factor in ("lora_A", "lora_B"))
        self.adapters: list[Any] = a + b
        self._a = _room_for_copy(torch.cat(a), dtype, features_dim=1)
        self._b = [_room_for_copy(factor, dtype, features_dim=0) for factor in b]
        self._scale, self._bases = float(layers[0].scaling[name]), [layer.base_layer for layer in layers]
        self._quantization = [tensor for base in self._bases for tensor in _quantization(base.weight)]
        for index, layer in enumerate(layers):
            add_mixin(layer, _LoraLinear)
            layer.group, layer.index_in_group = self, index
        self.end()

    def copies(self) -> list[Tensor]:
        return [*self._a.detach().chunk(len(self._b)), *self._b]

    def gradients(self) -> list[tuple[Tensor, Any]]:
        """Each adapter's with its copy's, if a backward pass has come through."""
        if self._a.grad is None:
            return []
        of_copies = [*self._a.grad.chunk(len(self._b)), *(factor.grad for factor in self._b)]
        return [(adapter.grad, gradient) for adapter, gradient in zip(self.adapters, of_copies, strict=True)]

    def begin(self) -> None:
        """The weights may have moved, and torch.compile cannot trace bitsandbytes' class."""
        self._weights = [Parameter(base.weight.data, requires_grad=False) for base in self._bases]

    def output(self, index: int, inputs: Tensor) -> Tensor:
        waiting = self._outputs
        if self._inputs is not inputs or waiting[index] is None:
            flat = inputs.flatten(0, -2).to(self._a.dtype)
            waiting = [*lora_linears(flat, self._a, self._b, self._weights, self._quantization, self._scale)[:-1]]
        output: Any = waiting[index]
        others = [None if at == index else other for at, other in enumerate(waiting)]
        is_last = all(other is None for other in others)
        self._inputs, self._outputs = (None, []) if is_last else (inputs, others)
        return output.unflatten(0, inputs.shape[:-1])

    def end(self) -> None:
        self._inputs, self._outputs, self._weights = None, [], []
        for copy in (self._a, *self._b):
            copy.grad = None


class _LoraLinear:
    def forward(self: Any, inputs: Tensor) -> Tensor:
        output, bias = self.group.output(self.index_in_group, inputs), self.base_layer.bias
        return output if bias is None else output + bias.to(output.dtype)


def _room_for_copy(factor: Tensor, dtype: torch.dtype, features_dim: int) -> Tensor:
    """As a Parameter it would have a static shape, and a sweep would compile again for each LoRA rank."""
    copy = torch.empty_like(factor, dtype=dtype, requires_grad=True)
    torch._dynamo.mark_static(copy, features_dim)
    return copy


def _by_input(parent: torch.nn.Module, dtype: torch.dtype) -> list[list[Any]]:
    """Its supported children, together where they may share an input and have the same kind of adapter."""
    groups: dict[object, list[Any]] = {}
    for name, child in parent.named_children():
        layer: Any = child
        if _is_supported(layer, dtype):
            names = next((names for names in _SAME_INPUT if name in names), name)
            kind = layer.in_features, *layer.r.values(), *layer.scaling.values(), type(layer.base_layer)
            groups.setdefault((names, kind), []).append(layer)
    return list(groups.values())


def _is_supported(module: Any, dtype: torch.dtype) -> bool:
    """DoRA and other variants keep PEFT's own forward pass."""
    if not isinstance(module, LoraLayer) or type(module).__name__ not in ("Linear", "Linear4bit"):
        return False
    base: Any = module.base_layer
    if len(module.lora_A) != 1 or module.lora_variant or any(module.lora_bias.values()):
        return False
    if state := getattr(base.weight, "quant_state", None):
        is_usual = state.nested and state.blocksize == 64 and state.shape.numel() % 2 == 0
        return is_usual and dtype == torch.bfloat16 and base.weight.is_cuda
    return type(base) is torch.nn.Linear and base.weight.dtype == dtype and not base.weight.requires_grad


def _quantization(weight: Any) -> list[Tensor]:
    """What `dequantize_4bit` takes beside the weight. Nothing for a plain one."""
    state = getattr(weight, "quant_state", None)
    return [state.code, state.absmax, state.state2.code, state.state2.absmax, state.offset] if state else []
