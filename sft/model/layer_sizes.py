"""The activations of a layer by formula, from the shapes of its weights. It assumes a fused kernel for each mixer."""

from dataclasses import dataclass

import torch
from peft.tuners.lora import ParamWrapper
from transformers import PreTrainedConfig

from sft.model.kv_cache import attention_shape, first_of, has_attention, is_recurrent, layer_types, recurrent_shape
from sft.model.lora import Model, unwrap_peft

_LONGEST_IMAGE = 16_384
"""In tokens, for the towers that take an image at any size."""


@dataclass(frozen=True)
class LayerSize:
    """All sizes but `merged_experts` are elements for each token."""

    layer_type: str
    hidden: int
    inner: int
    """What its matrix products take and give, beside the hidden states."""
    attention: int
    """The queries and the keys."""
    routed: int
    """The copies of the hidden states that go to experts and come back."""
    adapter_inputs: int
    """With the two outputs that DoRA saves for each layer, in float32."""
    merged_experts: int
    """PEFT adds an adapter to the experts' weights, and the sum is saved for the backward pass."""
    has_grouped_experts: bool
    """Whether they take an experts function. In 16 bits, the packed step's needs no such sum."""

    @property
    def eager(self) -> int:
        return 10 * self.hidden + 4 * self.inner // 3 + 2 * self.attention + self.routed

    @property
    def compiled(self) -> int:
        """The norms and the activation functions are computed again, and so save nothing."""
        return 4 * self.hidden + self.inner + self.routed + self.adapter_inputs

    @property
    def is_plain(self) -> bool:
        return self.layer_type == "full_attention" and not self.routed


def layer_sizes(model: Model) -> list[LayerSize]:
    text, layers = model.config.get_text_config(), decoder_layers(model)
    types = layer_types(text)
    count = min(len(types), text.num_hidden_layers)
    # A few models run their layers several times.
    return [_layer_size(layers[i % len(layers)], types[i], text.per_layer_config[i]) for i in range(count)]


def decoder_layers(model: Model) -> list[torch.nn.Module]:
    decoder = unwrap_peft(model).get_decoder()
    lists = (module for module in decoder.modules() if isinstance(module, torch.nn.ModuleList))
    return list(max(lists, key=lambda layers: sum(map(element_count, layers.parameters())), default=[decoder]))


def element_count(parameter: torch.Tensor) -> int:
    """Also of a weight that is held in 4 bits."""
    return getattr(getattr(parameter, "quant_state", None), "shape", parameter.shape).numel()


def expert_elements(layer: torch.nn.Module) -> int:
    return sum(element_count(p) for name, p in layer.named_parameters() if _is_routed(name) and "lora_" not in name)


def tower_per_patch(config: PreTrainedConfig) -> int:
    """The elements that one layer of the vision tower saves. 0 without a tower."""
    vision = getattr(config, "vision_config", None)
    hidden = first_of(vision, "embed_dim", "hidden_size")
    return 16 * hidden + 3 * (first_of(vision, "intermediate_size") or 4 * hidden)


def tower_layers(config: PreTrainedConfig) -> int:
    return first_of(getattr(config, "vision_config", None), "num_hidden_layers", "depth")


def patches_per_token(config: PreTrainedConfig) -> int:
    vision = getattr(config, "vision_config", None)
    if tokens := first_of(config, "mm_tokens_per_image"):
        return max(1, (first_of(vision, "image_size") // (first_of(vision, "patch_size") or 1)) ** 2 // tokens)
    side = first_of(vision, "spatial_merge_size", "pooling_kernel_size")
    return (side or first_of(config, "spatial_merge_size", "scale_factor") or 2) ** 2


def longest_image(config: PreTrainedConfig) -> int:
    """In tokens. 0 where it is less than any batch of vLLM's."""
    return _LONGEST_IMAGE if first_of(getattr(config, "vision_config", None), "spatial_merge_size") else 0


def _is_routed(name: str) -> bool:
    return "experts" in name.split(".")


def _layer_size(layer: torch.nn.Module, kind: str, config: PreTrainedConfig) -> LayerSize:
    hidden, in_experts = config.hidden_size, expert_elements(layer)
    experts = first_of(config, "num_local_experts", "num_experts", "n_routed_experts") or 1
    chosen = first_of(config, "num_experts_per_tok", "top_k_experts") or 1
    if config.model_type == "llama4_text":  # transformers gives every token to every expert.
        chosen = experts
    matrices = {name: p for name, p in layer.named_parameters() if p.ndim == 2}
    adapters = {name: p for name, p in matrices.items() if ".lora_A." in name}
    dora_outputs = sum(p.numel() for name, p in layer.named_parameters() if ".lora_magnitude_vector." in name)
    dense = sum(element_count(p) for name, p in matrices.items() if "lora_" not in name and not _is_routed(name))
    is_merged = any(isinstance(module, ParamWrapper) and _is_routed(name) for name, module in layer.named_modules())
    heads, kv_heads, head_dim = attention_shape(config)
    attention = (heads + kv_heads) * head_dim if has_attention(kind) else 0
    convolved = 3 * recurrent_shape(config)[0] if is_recurrent(kind) else 0
    return LayerSize(
        layer_type=kind,
        hidden=hidden,
        inner=(dense + in_experts * chosen // experts) // hidden + attention + convolved,
        attention=attention,
        routed=2 * chosen * hidden if in_experts else 0,
        adapter_inputs=sum(p.shape[1] for name, p in adapters.items() if not _is_routed(name)) + 4 * dora_outputs,
        merged_experts=in_experts if is_merged else 0,
        has_grouped_experts=any(hasattr(module, "has_gate") for module in layer.modules()),
    )
