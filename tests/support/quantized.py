"""Checkpoints in the layouts that quantized models are published in, each with the values that it stands for."""

import json
import math
import re
import shutil

import torch
from safetensors.torch import save_file

from tests.support import tiny

BLOCK = 128
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_PROJECTION = re.compile(r"(?<!visual)(?<!vision_tower)\.layers\.\d+\..*(_proj\w*|\.w\d)(?<!_bias)(\.weight)?$")


def _fp8(weight, height, width, scale_dtype=torch.float32):
    """The FP8 values, a scale for each block of them, and their product."""
    rows, columns = weight.shape[-2:]
    scales = torch.empty(*weight.shape[:-2], math.ceil(rows / height), math.ceil(columns / width), dtype=scale_dtype)
    scales.uniform_(1, 4).mul_(weight.abs().max() / 448)
    each = scales.float().repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :columns]
    values = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
    return values, scales, values.float() * each


def _blocks(name, weight):
    values, scales, exact = _fp8(weight, BLOCK, BLOCK)
    return {name: values, f"{name}_scale_inv": scales}, exact


def _per_tensor(name, weight):
    values, scale, exact = _fp8(weight, *weight.shape, torch.bfloat16)
    activations = name.replace(".weight", ".activation_scale")
    return {name: values, f"{name}_scale_inv": scale.squeeze(), activations: torch.tensor(0.5).bfloat16()}, exact


def _vllm_per_tensor(name, weight):
    values, scale, exact = _fp8(weight, *weight.shape)
    return {name: values, f"{name}_scale": scale[0], name.replace(".weight", ".input_scale"): torch.ones(1)}, exact


def _per_channel(name, weight):
    values, scales, exact = _fp8(weight, 1, weight.shape[-1], torch.bfloat16)
    return {name: values, f"{name}_scale": scales}, exact


def _mxfp4(name, weight):
    """Experts alone, by output: 32 inputs share a power of two, and two of them a byte, the first in its low half."""
    if weight.ndim != 3:
        return {name: weight.bfloat16()}, weight.bfloat16().float()
    groups = weight.mT.unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    nearest = ((groups.abs() / 2**exponents)[..., None] - _E2M1).abs().argmin(-1)
    codes = (nearest + 8 * (groups < 0)).to(torch.uint8)
    exact = (groups.sign() * _E2M1[nearest] * 2**exponents).flatten(-2).mT
    blocks, scales = codes[..., ::2] | codes[..., 1::2] << 4, (exponents[..., 0] + 127).to(torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, exact


_CHANNELS = {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True, "block_structure": None}
FORMATS = {
    "mxfp4": (_mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}),
    "fp8 blocks": (
        _blocks,
        {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]},
    ),
    "fp8 per tensor": (_per_tensor, {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}),
    "fp8 of vllm": (_vllm_per_tensor, {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": []}),
    "compressed-tensors": (
        _per_channel,
        {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": _CHANNELS}},
            "ignore": ["lm_head"],
        },
    ),
}


def save_quantized(model, format_name, folder, tokenizer=None):
    """Writes `folder/quantized`, and `folder/plain` with the same values in float32. Returns both."""
    quantize, quantization = FORMATS[format_name]
    quantized, plain = folder / "quantized", folder / "plain"
    model.save_pretrained(plain)
    (tokenizer or tiny.tokenizer()).save_pretrained(plain)
    shutil.copytree(plain, quantized)
    stored, exact = {}, {}
    torch.manual_seed(0)
    for name, weight in tiny.saved_weights(plain).items():
        if weight.ndim > 1 and _PROJECTION.search(name):
            tensors, exact[name] = quantize(name, weight)
        else:
            tensors, exact[name] = {name: weight.bfloat16()}, weight.bfloat16().float()
        stored |= tensors
    for path, tensors in ((quantized, stored), (plain, exact)):
        save_file({name: t.contiguous() for name, t in tensors.items()}, path / "model.safetensors", {"format": "pt"})
    set_quantization(quantized, quantization)
    return quantized, plain


def set_quantization(folder, quantization):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16", "quantization_config": quantization}))
