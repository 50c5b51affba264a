"""A model that runs on a GPU without living there. accelerate's offloading would hide the weights from a hand-over."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch


def visit(model: Any, device: torch.device) -> None:
    """Its layers stay in RAM, and each is copied to `device` while it runs. The rest moves there. Not for training."""
    layers = list(_layers(model, set(model._no_split_modules or ())))
    staying = {parameter for layer in layers for parameter in layer.parameters()}
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor not in staying:
            tensor.data = tensor.data.to(device)
    at_home: dict[torch.Tensor, torch.Tensor] = {}

    def arrive(layer: Any, _: object) -> None:
        for parameter in layer.parameters():
            at_home[parameter] = parameter.data
            parameter.data = parameter.data.to(device)

    def leave(*_: object) -> None:
        while at_home:
            parameter, data = at_home.popitem()
            parameter.data = data

    for layer in layers:
        layer.register_forward_pre_hook(arrive)
        layer.register_forward_hook(leave, always_call=True)


def largest_layer(model: Any) -> int:
    layers = _layers(model, set(model._no_split_modules or ()))
    return max((sum(parameter.nbytes for parameter in layer.parameters()) for layer in layers), default=0)


def _layers(module: Any, kinds: set[str]) -> Iterator[Any]:
    """Only those in a list: a model also names parts, such as a vision tower's embeddings, that are not repeated."""
    for child in module.children():
        if isinstance(module, torch.nn.ModuleList) and type(child).__name__ in kinds:
            yield child
        else:
            yield from _layers(child, kinds)
