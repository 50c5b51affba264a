"""What a sequence takes of vLLM's KV cache, by the model's config and the rules of vLLM's hybrid allocator.

Where layers differ, vLLM gives them all one page size, and puts those of a kind in groups of equal size, padded where
they do not divide. A block is one page for each layer of a group, and every group takes its blocks from one pool.
"""

from collections import Counter
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

from transformers import PreTrainedConfig

_BLOCK_SIZES = (16, 32, 64, 128)
"""In tokens. The first is the usual one, and some attention kernels and the CPU ask for the others."""
_MOST_STATES = 3
"""For prefix caching, a sequence may hold its state at the end of a block and of its prompt, beside the current one."""
_RECURRENT = ("linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding")
_WITHOUT_ATTENTION = ("linear_attention", "mamba", "conv", "mlp", "moe")
_WINDOW_FIELDS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


@dataclass(frozen=True)
class Attention:
    kv_heads: int
    head_bytes: int
    """One token's key and value."""
    window: int | None = None
    """Sliding or chunked."""

    @property
    def per_token(self) -> int:
        return self.kv_heads * self.head_bytes


@dataclass(frozen=True)
class KvCache:
    """Sizes are in bytes."""

    attention: tuple[Attention, ...]
    """The layers that have keys and values of their own."""
    recurrent_layers: int = 0
    state: int = 0
    """What one recurrent layer keeps for a sequence, however long."""

    @classmethod
    def of(cls, config: PreTrainedConfig, itemsize: int) -> "KvCache":
        text = config.get_text_config()
        types = layer_types(text)
        attention = []
        for index, kind in enumerate(types[: len(types) - first_of(text, "num_kv_shared_layers")]):
            if has_attention(kind):
                layer = text.per_layer_config[index]
                _, kv_heads, head_dim = attention_shape(layer)
                window = first_of(layer, _WINDOW_FIELDS[kind]) if kind in _WINDOW_FIELDS else 0
                attention.append(Attention(kv_heads, 2 * head_dim * itemsize, window or None))
        recurrent = sum(map(is_recurrent, types))
        return cls(tuple(attention), recurrent, _state_bytes(text, itemsize) if recurrent else 0)

    def per_tp_rank(self, size: int) -> "KvCache":
        attention = tuple(replace(layer, kv_heads=ceil(layer.kv_heads / size)) for layer in self.attention)
        return replace(self, attention=attention, state=ceil(self.state / size))

    def usual(self, tokens: float) -> int:
        """For a sequence of this length while it generates."""
        if self._is_uniform:
            return int(tokens * self._per_token)
        return self._allocate(tokens, _BLOCK_SIZES[0], states=1, in_flight=0)

    def most(self, tokens: int) -> int:
        """For a sequence of this length at any moment."""
        if self._is_uniform:
            return (tokens + _BLOCK_SIZES[0]) * self._per_token
        return self._allocate(tokens, _BLOCK_SIZES[0], states=_MOST_STATES, in_flight=0)

    def least(self, max_model_len: int, batched_tokens: int) -> int:
        """Without this much, vLLM does not start. A window frees nothing for the two batches that are in flight."""
        if self._is_uniform:
            return (max_model_len + 2 * _BLOCK_SIZES[-1]) * self._per_token
        in_flight = 2 * batched_tokens
        return max(
            self._allocate(max_model_len, size, _MOST_STATES, in_flight) + self._block_bytes(size)  # One is never used.
            for size in _BLOCK_SIZES
        )

    def max_sequences(self, cache_bytes: int) -> int | None:
        """The most that can each have a state. vLLM refuses to start with more than it has blocks."""
        if not self.recurrent_layers:
            return None
        blocks = min(cache_bytes // self._block_bytes(size) for size in _BLOCK_SIZES)
        return max(1, min(blocks, cache_bytes // self.usual(1)))

    @property
    def min_batched_tokens(self) -> int:
        """States are cached at the ends of blocks, so a batch must hold a whole one."""
        return self._block_size(_BLOCK_SIZES[-1]) if self.attention else 0

    @property
    def _is_uniform(self) -> bool:
        return not self.recurrent_layers and not any(layer.window for layer in self.attention)

    @property
    def _per_token(self) -> int:
        return sum(layer.per_token for layer in self.attention)

    @property
    def _group_size(self) -> int:
        counts = [count for count in (*Counter(self.attention).values(), self.recurrent_layers) if count]
        return max(counts) if max(counts) < 1.5 * min(counts) else min(counts)

    def _block_size(self, multiple: int) -> int:
        """Beside recurrent layers, it grows until a page of keys and values holds a state."""
        widest = max(layer.per_token for layer in self.attention)
        return multiple * max(1, ceil(self.state / (multiple * widest)))

    def _page_bytes(self, multiple: int) -> int:
        if not self.attention:
            return self.state
        return self._block_size(multiple) * max(layer.per_token for layer in self.attention)

    def _block_bytes(self, multiple: int) -> int:
        return self._group_size * self._page_bytes(multiple)

    def _allocate(self, tokens: float, multiple: int, states: int, in_flight: int) -> int:
        page = self._page_bytes(multiple)
        blocks = states * ceil(self.recurrent_layers / self._group_size)
        for layer, count in Counter(self.attention).items():
            block_size = self._block_size(multiple) if page % layer.per_token else page // layer.per_token
            held = ceil(tokens / block_size)
            if layer.window:  # It need not begin where a block does.
                held = ceil(min(tokens, layer.window + in_flight) / block_size) + 1
            blocks += held * ceil(count / self._group_size)
        return blocks * self._block_bytes(multiple)


def layer_types(text: PreTrainedConfig) -> list[str]:
    if types := getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None):
        return list(types)
    is_mamba = not hasattr(text, "num_attention_heads") and hasattr(text, "state_size")
    return ["linear_attention" if is_mamba else "full_attention"] * first_of(text, "num_hidden_layers")


def has_attention(layer_type: str) -> bool:
    return layer_type not in _WITHOUT_ATTENTION


def is_recurrent(layer_type: str) -> bool:
    """Mamba, a gated delta net or a short convolution."""
    return layer_type in _RECURRENT


def attention_shape(layer: PreTrainedConfig) -> tuple[int, int, int]:
    """The query heads, the KV heads, and the size of a head."""
    heads = first_of(layer, "num_attention_heads") or 1
    kv_heads = first_of(layer, "num_key_value_heads") or heads
    return heads, kv_heads, first_of(layer, "head_dim") or layer.hidden_size // heads


def first_of(config: Any, *names: str) -> int:
    """Families name one size differently. 0 if the config has none of these."""
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if value and isinstance(value, int)), 0)


def recurrent_shape(text: PreTrainedConfig) -> tuple[int, int, int]:
    """The channels of a recurrent layer's convolution, its kernel's size, and the elements of its recurrent state."""
    if kernel := first_of(text, "conv_L_cache"):
        return text.hidden_size, kernel, 0
    if heads := first_of(text, "linear_num_value_heads"):
        values, key_dim = heads * text.linear_value_head_dim, text.linear_key_head_dim
        return 2 * text.linear_num_key_heads * key_dim + values, text.linear_conv_kernel_dim, values * key_dim
    if size := first_of(text, "mamba_d_state", "ssm_state_size", "state_size"):
        heads = first_of(text, "mamba_n_heads", "mamba_num_heads")
        inner = heads * first_of(text, "mamba_d_head", "mamba_head_dim")
        inner = inner or (first_of(text, "mamba_expand", "expand") or 2) * text.hidden_size
        channels = inner + 2 * first_of(text, "mamba_n_groups", "n_groups") * size
        return channels, first_of(text, "mamba_d_conv", "conv_kernel") or 4, inner * size
    heads, _, head_dim = attention_shape(text)  # Any other linear attention has a matrix for each head.
    return 3 * heads * head_dim, 4, 2 * heads * head_dim**2


def _state_bytes(text: PreTrainedConfig, itemsize: int) -> int:
    channels, kernel, state = recurrent_shape(text)
    in_float32 = getattr(text, "mamba_ssm_dtype", None) == "float32" or text.model_type == "nemotron_h"
    return channels * (kernel - 1) * itemsize + state * (4 if in_float32 else itemsize)
