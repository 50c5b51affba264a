"""The memory that activations take in a training step and in vLLM: by formula, and where that would guess, by trial."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from math import ceil
from typing import Any

from transformers import PreTrainedConfig

from sft.errors import one_line
from sft.model.kv_cache import first_of, is_recurrent
from sft.model.layer_sizes import (
    LayerSize,
    layer_sizes,
    longest_image,
    patches_per_token,
    tower_layers,
    tower_per_patch,
)
from sft.model.lora import Model, unwrap_peft
from sft.model.trial import Saved, Trial

logger = logging.getLogger(__name__)

ImageInputs = Callable[[int], Mapping[str, Any]]
"""What the processor gives for so many copies of one row."""

_TRIAL_LENGTH = 256
"""A multiple of every recurrent layer's chunk, so that no padding is counted."""
_PADDING = 1.5
_WINDOWED = ("sliding_attention", "chunked_attention")


@dataclass(frozen=True)
class _Size:
    """Bytes, as they grow with a batch of tokens, or of rows with images."""

    fixed: float = 0
    linear: float = 0
    quadratic: float = 0
    """For each pair that attention relates."""

    def __add__(self, other: "_Size") -> "_Size":
        return _Size(self.fixed + other.fixed, self.linear + other.linear, self.quadratic + other.quadratic)

    def __mul__(self, factor: float) -> "_Size":
        return _Size(self.fixed, self.linear * factor, self.quadratic * factor)

    def at(self, count: int, length: int) -> int:
        return int(self.fixed + count * (self.linear + self.quadratic * length))


@dataclass(frozen=True)
class _Pass:
    """A forward and a backward pass through some layers."""

    saved: _Size = _Size()
    checkpointed: _Size = _Size()
    """What is saved under activation checkpointing."""
    working: _Size = _Size()
    """What the largest layer needs beside that, while it runs."""

    @classmethod
    def through(cls, layers: Sequence["_Pass"]) -> "_Pass":
        working = _Size(*map(max, zip(*(astuple(layer.working) for layer in layers), strict=True)))
        return cls(_total(layer.saved for layer in layers), _total(layer.checkpointed for layer in layers), working)

    def peak(self, count: int, length: int, checkpointing: bool) -> int:
        return ((self.checkpointed if checkpointing else self.saved) + self.working).at(count, length)


@dataclass(frozen=True)
class Activations:
    """Sizes are in bytes."""

    trl: _Pass
    packed: _Pass
    tower: _Pass
    """By the number of rows. Nothing if no row has an image."""
    longest_row: int
    engine_per_token: int
    encoder_per_token: int
    """In vLLM's vision encoder, with what it caches."""
    longest_image: int

    @classmethod
    def of(cls, model: Model, is_trained: bool, longest_row: int, images: ImageInputs | None) -> "Activations":
        """Only a model on the meta device gets a trial."""
        base, sizes, itemsize = unwrap_peft(model), layer_sizes(model), model.dtype.itemsize
        config = base.config
        is_plain = all(size.is_plain for size in sizes) and config.get_text_config()._attn_implementation != "eager"
        trial = None
        if is_trained and base.device.type == "meta" and (images or not is_plain):
            trial = Trial(base)
        measured = _or_none(lambda: _measure_text(trial, sizes, itemsize)) if trial and not is_plain else None
        packed = [_compiled(size, itemsize) for size in sizes]
        for index, size in enumerate(sizes):
            # A trial can run such a layer only if no fused kernel is installed. The packed step then pads its rows.
            if measured and is_recurrent(size.layer_type) and size.layer_type != "conv":
                layer = measured[index]
                packed[index] = _Pass(layer.saved * _PADDING, layer.checkpointed, layer.working * _PADDING)
        tower = _Pass()
        if images:
            one = images(1)
            tried = _or_none(lambda: _measure_tower(trial, one, images(2))) if trial else None
            tower = tried or _tower_by_formula(config, one, itemsize)
        encoder = patches_per_token(config) * tower_per_patch(config) * 2 // 3
        return cls(
            trl=_Pass.through(measured or [_eager(size, itemsize) for size in sizes]),
            packed=_Pass.through(packed),
            tower=tower,
            longest_row=longest_row,
            engine_per_token=max(size.eager for size in sizes) * itemsize // 2,
            encoder_per_token=(encoder + 4 * sizes[0].hidden) * itemsize if encoder else 0,
            longest_image=longest_image(config),
        )

    def in_trl_step(self, tokens: int, checkpointing: bool) -> int:
        """Its rows are padded to the longest."""
        length = min(self.longest_row or tokens, tokens)
        rows = ceil(tokens / max(1, length))
        return self.trl.peak(tokens, length, checkpointing) + self.tower.peak(rows, rows, checkpointing)

    def in_packed_step(self, tokens: int, checkpointing: bool) -> int:
        return self.packed.peak(tokens, min(self.longest_row or tokens, tokens), checkpointing)

    def in_engine(self, batched_tokens: int) -> int:
        """As it starts, vLLM runs its encoder on a batch of the largest images, whatever the rows hold."""
        encoder = max(batched_tokens, self.longest_image) * self.encoder_per_token
        return max(batched_tokens * self.engine_per_token, encoder)


def _total(sizes: Iterable[_Size]) -> _Size:
    return sum(sizes, _Size())


def _or_none(run: Callable[[], Any]) -> Any:
    try:
        return run()
    except Exception as error:  # A model's code may need real values, or a kernel that runs only on a GPU.
        logger.debug("Activations are estimated by formula, because a trial pass failed (%s).", one_line(error))
        return None


def _window_mask(size: LayerSize, itemsize: int) -> _Size:
    """SDPA takes a window as a mask, and each layer saves its own copy."""
    return _Size(quadratic=itemsize if size.layer_type in _WINDOWED else 0)


def _eager(size: LayerSize, itemsize: int) -> _Pass:
    saved = _Size(size.merged_experts * itemsize, size.eager * itemsize) + _window_mask(size, itemsize)
    return _Pass(saved, _Size(linear=size.hidden * itemsize), saved)


def _compiled(size: LayerSize, itemsize: int) -> _Pass:
    merged = 0 if size.has_grouped_experts and itemsize == 2 else size.merged_experts
    saved = _Size(merged * itemsize, size.compiled * itemsize)
    return _Pass(saved, _Size(linear=size.hidden * itemsize), _Size(2 * saved.fixed, 1.5 * saved.linear))


def _measured(runs: Sequence[Saved], fit: Callable[..., _Size]) -> _Pass:
    """The backward pass of a layer holds its largest tensor's gradient, and one product with that."""
    working = fit(*(run.activations + 2 * run.largest for run in runs))
    return _Pass(fit(*(run.activations for run in runs)), fit(*(run.input for run in runs)), working)


def _measure_text(trial: Trial, sizes: Sequence[LayerSize], itemsize: int) -> list[_Pass]:
    length = _TRIAL_LENGTH

    def fit(one_row: int, two_rows: int, twice_as_long: int) -> _Size:
        pairs = max(0, twice_as_long - two_rows) / 2
        tokens = max(0, two_rows - one_row - pairs)
        return _Size(max(0, 2 * one_row - two_rows), tokens / length, pairs / length**2)

    layers = []
    for size, *runs in zip(sizes, trial.text(1, length), trial.text(2, length), trial.text(1, 2 * length), strict=True):
        layer, mask = _measured(runs, fit), _window_mask(size, itemsize)
        layers.append(_Pass(layer.saved + mask, layer.checkpointed, layer.working + mask))
    return layers


def _measure_tower(trial: Trial, one: Mapping[str, Any], two: Mapping[str, Any]) -> _Pass:
    def fit(one_row: int, two_rows: int) -> _Size:
        pairs = max(0, two_rows - 2 * one_row) / 2  # Some towers take all of a batch's images as one sequence.
        return _Size(0, max(0, one_row - pairs), pairs)

    (layers, rest), (layers_of_two, rest_of_two) = trial.images(one), trial.images(two)
    # A tower that runs once for each image runs its layers twice as often.
    repeats = len(layers_of_two) // max(1, len(layers))
    passes = []
    for first, second in zip(layers, layers_of_two, strict=False):
        runs = first, Saved(repeats * second.activations, repeats * second.input, second.largest)
        passes.append(_measured(runs, fit))
    outside = fit(rest.activations, rest_of_two.activations)
    return _Pass.through([*passes, _Pass(outside, outside)])


def _tower_by_formula(config: PreTrainedConfig, inputs: Mapping[str, Any], itemsize: int) -> _Pass:
    vision = getattr(config, "vision_config", None)
    patch = 3 * (first_of(vision, "patch_size") or 14) ** 2 * (first_of(vision, "temporal_patch_size") or 1)
    pixels = sum(value.numel() for name, value in inputs.items() if name.startswith("pixel_values"))
    saved = _Size(linear=pixels / patch * tower_per_patch(config) * itemsize)
    hidden = _Size(linear=pixels / patch * first_of(vision, "embed_dim", "hidden_size") * itemsize)
    return _Pass.through([_Pass(saved, hidden, saved)] * (tower_layers(config) or 1))
