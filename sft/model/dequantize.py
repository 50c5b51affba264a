"""Checkpoints published in MXFP4 or FP8, which transformers dequantizes as it loads them."""

import copy
import re
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from transformers import FineGrainedFP8Config, PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming, WeightTransform
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from sft.errors import InputError

_FP8_METHOD = "sft_fp8"
_FUSED_EXPERTS = ("experts.gate_up_proj", "experts.down_proj")
_WEIGHT_SCALE = re.compile(r"(weight|proj)_(global_)?scale")


def quantization_of(config: PreTrainedConfig) -> dict[str, Any]:
    """The checkpoint's `quantization_config`. Empty if it has none."""
    own, text = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    return dict(own or text or {})


def dequantized_format(config: PreTrainedConfig) -> str | None:
    """MXFP4 or FP8. None for a checkpoint that is not quantized, or is in a format that stays as it is."""
    quantization = quantization_of(config)
    method = quantization.get("quant_method")
    if method == "mxfp4":
        return "MXFP4"
    if method == "fp8" or (method == "compressed-tensors" and _is_plain_fp8(quantization)):
        return "FP8"
    return None


def without_quantization(config: PreTrainedConfig) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def dequantizing_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """With which `from_pretrained` dequantizes. Call `finish_dequantizing` on the model that it gives."""
    quantization, dequantizing = quantization_of(config), without_quantization(config)
    if dequantized_format(config) == "MXFP4":
        dequantizing.quantization_config = {"quant_method": "mxfp4", "dequantize": True}
        return dequantizing
    blocks = [quantization.get("weight_block_size"), *(w.get("block_structure") for w in _schemes(quantization))]
    block = next(filter(None, blocks), None)
    dequantizing.quantization_config = {"quant_method": _FP8_METHOD, "dequantize": True, "weight_block_size": block}
    return dequantizing


def finish_dequantizing(model: PreTrainedModel, unread: Iterable[str], dtype: torch.dtype) -> None:
    """Make it as if it had been loaded from an unquantized checkpoint. `unread` names the tensors left on disk."""
    modules = dict(model.named_modules())
    # A layer that transformers does not build, such as one for multi-token prediction, also leaves its scales unread.
    unapplied = [name for name in unread if _WEIGHT_SCALE.search(name) and name.rpartition(".")[0] in modules]
    unapplied += [name for name, parameter in model.named_parameters() if parameter.itemsize == 1]
    if unapplied:
        raise InputError(
            f"{model.name_or_path} is quantized in a layout that cannot be read ({min(unapplied)}). "
            "Name the original model."
        )
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.dtype in (torch.bfloat16, torch.float16):  # Beside a quantizer, a renamed tensor keeps its dtype.
            tensor.data = tensor.data.to(dtype)
    # Saving reverts the conversions of the load, and so would quantize again. Without any, it reverts the family's.
    model._weight_conversions = None


def _schemes(quantization: dict[str, Any]) -> list[dict[str, Any]]:
    """How compressed-tensors rounded the weights of each group of layers."""
    return [group.get("weights") or {} for group in (quantization.get("config_groups") or {}).values()]


def _is_plain_fp8(quantization: dict[str, Any]) -> bool:
    """Whether each weight is just its FP8 value times a scale, which takes no compressed-tensors to read."""
    is_rotated = bool(quantization.get("transform_config"))
    is_sparse = (quantization.get("sparsity_config") or {}).get("format", "dense") != "dense"
    types = {(scheme.get("type"), scheme.get("num_bits")) for scheme in _schemes(quantization)}
    return types == {("float", 8)} and not is_rotated and not is_sparse


class _Dequantize(Fp8Dequantize):
    """transformers infers the blocks' size from their number, which is wrong where the last one is not whole."""

    def _dequantize_one(
        self, quantized: torch.Tensor, scales: torch.Tensor, output_dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        rows, columns = quantized.shape[-2:]
        height, width = self.hf_quantizer.quantization_config.weight_block_size or (1, 1)
        if scales.shape[-2:] != (-(-rows // height), -(-columns // width)) or not (rows % height or columns % width):
            return super()._dequantize_one(quantized, scales, output_dtype)
        padded = torch.nn.functional.pad(quantized.float(), (0, -columns % width, 0, -rows % height))
        return super()._dequantize_one(padded, scales, output_dtype)[..., :rows, :columns].contiguous()


class _DequantizeFusedExperts(_Dequantize):
    def convert(
        self, input_dict: dict[str, Any], full_layer_name: str | None = None, model: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        weight, scales = (input_dict.get(pattern) for pattern in kwargs["source_patterns"])
        assert weight and full_layer_name
        dtype = model.get_parameter(full_layer_name).dtype
        return {full_layer_name: self._dequantize_one(weight[0], scales[0], dtype) if scales else weight[0]}


class _Fp8Quantizer(FineGrainedFP8HfQuantizer):
    """Also reads experts that are saved fused, and scales under vLLM's name. transformers leaves both unscaled."""

    def update_weight_conversions(self, weight_conversions: list[WeightTransform], *more: Any) -> list[WeightTransform]:
        """Newer releases of transformers pass the model too."""
        fused = []
        for name in _FUSED_EXPERTS:
            own = [c for c in weight_conversions if isinstance(c, WeightConverter) and _reads_only(c, name)]
            operations = [_DequantizeFusedExperts(self), *(op for c in own for op in c.operations)]
            fused.append(WeightConverter([f"{name}$", f"{name}_scale_inv$"], name, operations))
        others = super().update_weight_conversions(weight_conversions, *more)
        for converter in others:
            if isinstance(converter, WeightConverter) and isinstance(converter.operations[0], Fp8Dequantize):
                converter.operations[0] = _Dequantize(self)
        return [WeightRenaming(r"\.weight_scale$", ".weight_scale_inv"), *fused, *others]


def _reads_only(converter: WeightConverter, name: str) -> bool:
    return all(pattern.endswith(name) for pattern in converter.source_patterns)


register_quantization_config(_FP8_METHOD)(FineGrainedFP8Config)
register_quantizer(_FP8_METHOD)(_Fp8Quantizer)
