"""A forward pass without weights, on the meta device, which counts what autograd saves for the backward pass."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

_META = torch.device("meta")
_MAX_OPERATIONS = 10_000
"""A layer that loops over tokens would take many seconds. This is no time limit, since all ranks must plan alike."""


@dataclass
class Saved:
    """By one layer, in bytes."""

    activations: int = 0
    input: int = 0
    """All that it saves under activation checkpointing."""
    largest: int = 0
    """The largest tensor that it makes, saved or not."""


class Trial:
    """For a model on the meta device. Of the layers that are alike, only the first runs."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._decoder, self._dtype = model, model.get_decoder(), model.dtype
        self._weights = {tensor.untyped_storage() for tensor in chain(model.parameters(), model.buffers())}
        self._kinds = {m: _kind_of(m) for m in model.modules() if isinstance(m, GradientCheckpointingLayer)}
        self._layers: list[Saved] = []
        self._current = Saved()
        self._seen: set[torch.UntypedStorage] = set()
        self._results: dict[object, tuple[Saved, Any]] = {}

    def text(self, rows: int, length: int) -> list[Saved]:
        """For each layer of the language model."""
        tokens, mask = torch.zeros(rows, length, dtype=torch.long), torch.ones(rows, length, dtype=torch.long)
        mask[:, -1] = 0  # With padding, keys and values are repeated for each query head.
        # The mask itself is left out. A row so long that it matters is alone in its batch, and so has none.
        with self._counting(with_masks=False):
            self._decoder(input_ids=tokens, attention_mask=mask, use_cache=False)
        return self._layers

    def images(self, inputs: Mapping[str, Any]) -> tuple[list[Saved], Saved]:
        """For each layer of the vision tower, and for the rest of it. `inputs` are the processor's."""

        def stop(*_: object) -> None:
            raise _ReachedDecoderError

        inputs = tree_map(lambda value: value.to(_META, self._dtype) if _is_float(value) else value, dict(inputs))
        with self._decoder.register_forward_pre_hook(stop), self._counting(with_masks=True):
            rest = self._current
            with suppress(_ReachedDecoderError):
                self._model(**inputs, use_cache=False)
        return self._layers, rest

    @contextmanager
    def _counting(self, with_masks: bool) -> Iterator[None]:
        self._layers, self._current, self._seen, self._results = [], Saved(), set(self._weights), {}
        with ExitStack() as stack:
            for layer in self._kinds:
                layer.forward = partial(self._run_layer, layer.forward, layer)
                stack.callback(delattr, layer, "forward")
            stack.enter_context(torch.random.fork_rng(devices=[]))  # Some layers draw a number, to be dropped.
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._count_saved, lambda tensor: tensor))
            stack.enter_context(_AsOnGpu(self._dtype, with_masks))
            stack.enter_context(_RealIndices(self._count_made))
            yield

    def _run_layer(self, forward: Callable[..., Any], layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        hidden = next(filter(_is_float, tree_leaves((args, kwargs))))
        kind = self._kinds[layer], hidden.shape, hidden.requires_grad
        if kind not in self._results:
            outer, self._current = self._current, Saved()
            self._seen.discard(hidden.untyped_storage())  # After a skipped layer, it is an earlier layer's input too.
            output = forward(*args, **kwargs)
            self._current.input = hidden.nbytes if self._current.activations else 0
            self._results[kind], self._current = (self._current, output), outer
        saved, output = self._results[kind]
        self._layers.append(saved)
        return output

    def _count_saved(self, tensor: torch.Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in self._seen:
            self._seen.add(storage)
            self._current.activations += storage.nbytes()

    def _count_made(self, tensor: torch.Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in self._weights:
            self._current.largest = max(self._current.largest, storage.nbytes())


class _ReachedDecoderError(Exception):
    pass


class _RealIndices(TorchDispatchMode):
    """Keeps integers and masks on the CPU, so that code which branches on them or takes sizes from them can run."""

    def __init__(self, on_result: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self._on_result = on_result
        self._operations = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._operations += 1
        if self._operations > _MAX_OPERATIONS:
            raise NotImplementedError(f"it takes more than {_MAX_OPERATIONS} operations")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if not any(tensor.is_meta for tensor in tensors):
            result = func(*args, **kwargs)
            if kwargs.get("device") == _META and not _is_float(result):
                return func(*args, **kwargs | {"device": torch.device("cpu")})
            return result
        if func is not torch.ops.aten.index.Tensor and not all(tensor.is_meta for tensor in tensors):
            args, kwargs = tree_map(lambda x: x.to(_META) if isinstance(x, torch.Tensor) else x, (args, kwargs))
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            self._on_result(result)
        return result


class _AsOnGpu(TorchFunctionMode):
    """The meta device has neither autocast nor a fused attention kernel."""

    def __init__(self, dtype: torch.dtype, with_masks: bool) -> None:
        super().__init__()
        self._dtype = dtype
        self._with_masks = with_masks

    def _cast(self, values: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(value.to(self._dtype) if _is_float(value) else value for value in values)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.data_ptr:  # Triton would launch its kernel on a null pointer.
            raise NotImplementedError("a kernel from outside torch cannot run on the meta device")
        if func is functional.scaled_dot_product_attention:
            mask = kwargs.get("attn_mask") if self._with_masks else None
            return _FusedAttention.apply(*self._cast(args[:3]), None if mask is None else mask.to(_META, self._dtype))
        if func is functional.linear:
            args = self._cast(args)
        elif func is functional.layer_norm:
            args, kwargs = tree_map(lambda x: x.float() if _is_float(x) else x, (args, kwargs))
        return func(*args, **kwargs)


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
    ) -> torch.Tensor:
        rows, heads, length, _ = query.shape
        output = value.new_empty(rows, length, heads, value.shape[-1]).transpose(1, 2)
        ctx.save_for_backward(query, key, value, mask, output)
        return output


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _kind_of(layer: torch.nn.Module) -> object:
    """Layers are alike if their parameters' shapes and their switches are."""
    switches = [value for module in layer.modules() for value in vars(module).values() if isinstance(value, bool)]
    return tuple(switches), tuple((p.shape, p.requires_grad) for p in layer.parameters())
