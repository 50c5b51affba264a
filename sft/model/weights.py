"""The one way that weights leave the trainer: buckets of tensors under their checkpoint names."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby
from weakref import WeakSet

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from sft.distributed.sharding import full_tensor
from sft.model.lora import Model, ReadWeight, are_trained_as_one, is_adapted, merged_tensors, unwrap_peft

Bucket = dict[str, torch.Tensor]
"""Some of a model's weights, under their names in a checkpoint."""

BUCKET_BYTES = 512 << 20
_LAYER = re.compile(r".*?\.\d+\.")
_NEEDS_NO_CONVERSION: WeakSet[PreTrainedModel] = WeakSet()
"""Models whose live tensors are already those of a checkpoint. Finding that out takes longer than a weight sync."""


def weight_stream(
    model: Model, bucket_bytes: int = BUCKET_BYTES, read: ReadWeight = lambda tensor: tensor
) -> Iterator[Bucket]:
    """The model as a plain checkpoint, adapters merged. The live weights are read and never written.

    A bucket holds at most `bucket_bytes`, unless it is a single larger tensor. `read` finds offloaded weights.
    Sharded weights are gathered one tensor at a time, so every rank must read the stream to its end.
    """
    bucket: Bucket = {}
    size = 0
    for name, tensor in _checkpoint_tensors(model, lambda tensor: full_tensor(read(tensor))):
        if bucket and size + tensor.nbytes > bucket_bytes:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += tensor.nbytes
        if size >= bucket_bytes:  # It is sent before the next tensor is merged, which takes memory too.
            yield bucket
            bucket, size = {}, 0
    if bucket:
        yield bucket


def drain(stream: Iterable[object]) -> None:
    """For a rank that only contributes its shards to a stream."""
    deque(stream, maxlen=0)


def tied_copies(model: Model) -> set[str]:
    """The parameters that are tied to another, and so are not saved. LoRA on either one unties them."""
    base = unwrap_peft(model)
    ties: dict[str, str] = base.all_tied_weights_keys
    pairs = [[base.get_submodule(name.rpartition(".")[0]) for name in tie] for tie in ties.items()]
    if any(is_adapted(module) for pair in pairs for module in pair):
        return set(ties) if all(are_trained_as_one(*pair) for pair in pairs) else set()
    return {name for name, first in ties.items() if base.get_parameter(name) is base.get_parameter(first)}


@torch.no_grad()
def _checkpoint_tensors(model: Model, read: ReadWeight) -> Iterator[tuple[str, torch.Tensor]]:
    base, copies = unwrap_peft(model), tied_copies(model)
    live = ((name, tensor) for name, tensor in merged_tensors(base, "", read) if name not in copies)
    if base in _NEEDS_NO_CONVERSION:
        yield from live
        return
    # Some models fuse, split or rename tensors on loading. That never reaches across layers.
    unchanged = True
    for _, group in groupby(live, key=lambda item: match[0] if (match := _LAYER.match(item[0])) else ""):
        saved, is_unchanged = _convert_layer(base, dict(group))
        unchanged &= is_unchanged
        for name in list(saved):
            yield name, saved.pop(name)  # A merged or dequantized layer is large, so none of it is kept.
    if unchanged:
        _NEEDS_NO_CONVERSION.add(base)


def _convert_layer(base: PreTrainedModel, layer: Bucket) -> tuple[Bucket, bool]:
    """Its tensors as a checkpoint has them, and whether those are the same."""
    saved = _revert_conversion(base, layer)
    if base.config.model_type == "qwen3_vl_moe":
        saved |= {name: saved[name].mT.contiguous() for name in layer if _is_left_transposed(name, layer, saved)}
    return saved, all(layer.get(name) is tensor for name, tensor in saved.items())


def _revert_conversion(base: PreTrainedModel, layer: Bucket) -> Bucket:
    """transformers looks up some weights by name for their shapes, and would not find those under an adapter."""
    base.get_parameter = lambda name: layer[name] if name in layer else type(base).get_parameter(base, name)
    try:
        return revert_weight_conversion(base, dict(layer))
    finally:
        del base.get_parameter


def _is_left_transposed(name: str, live: Bucket, saved: Bucket) -> bool:
    """transformers transposes Qwen3-VL-MoE's experts on loading, unless they are square, and not back on saving."""
    shape = live[name].shape
    return ".mlp.experts." in name and name in saved and saved[name].shape == shape and shape[-1] != shape[-2]
