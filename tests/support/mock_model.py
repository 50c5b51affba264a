"""A Llama laid out as vLLM lays it out, with fused projections, in plain torch so that it starts quickly."""

import torch
from torch import nn
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu


class FusedLlama(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        hidden, mlp, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
        query, key = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
        self.widths = [query, key, key]
        self.weights = nn.ParameterDict()
        self.slots = {}
        self._add({"model.embed_tokens": config["vocab_size"]}, hidden)
        self._add({"model.norm": hidden})
        if not config["tie_word_embeddings"]:
            self._add({"lm_head": config["vocab_size"]}, hidden)
        for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"])):
            self._add({f"{layer}.self_attn.{x}_proj": w for x, w in zip("qkv", self.widths, strict=True)}, hidden)
            self._add({f"{layer}.self_attn.o_proj": hidden}, query)
            self._add({f"{layer}.mlp.gate_proj": mlp, f"{layer}.mlp.up_proj": mlp}, hidden)
            self._add({f"{layer}.mlp.down_proj": hidden}, mlp)
            self._add({f"{layer}.input_layernorm": hidden})
            self._add({f"{layer}.post_attention_layernorm": hidden})
        self.requires_grad_(False)

    def _add(self, parts, *columns):
        fused, row = next(iter(parts)).replace(".", "/"), 0
        self.weights[fused] = nn.Parameter(torch.randn(sum(parts.values()), *columns) * 1e-3)
        for name, rows in parts.items():
            self.slots[f"{name}.weight"] = fused, slice(row, row + rows)
            row += rows

    def load_weights(self, weights):
        loaded = set()
        for name, tensor in weights:
            fused, rows = self.slots[name]
            self.weights[fused][rows].copy_(tensor)
            loaded.add(f"weights.{fused}")
        return loaded

    def next_logits(self, tokens):
        size = self.config["head_dim"]
        speeds = self.config["rope_parameters"]["rope_theta"] ** (-torch.arange(0, size, 2) / size)
        angles = (torch.arange(len(tokens))[:, None] * speeds).repeat(1, 2)

        def rotate(x):
            return x * angles.cos() + torch.cat([-x[..., size // 2 :], x[..., : size // 2]], -1) * angles.sin()

        def norm(x, name):
            return rms_norm(x, x.shape[-1:], self.weights[name], self.config["rms_norm_eps"])

        state = self.weights["model/embed_tokens"][tokens]
        for layer in (f"model/layers/{n}" for n in range(self.config["num_hidden_layers"])):
            fused = linear(norm(state, f"{layer}/input_layernorm"), self.weights[f"{layer}/self_attn/q_proj"])
            q, k, v = (x.unflatten(-1, (-1, size)).transpose(0, 1) for x in fused.split(self.widths, -1))
            mixed = scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
            state = state + linear(mixed.transpose(0, 1).flatten(1), self.weights[f"{layer}/self_attn/o_proj"])
            fused = linear(norm(state, f"{layer}/post_attention_layernorm"), self.weights[f"{layer}/mlp/gate_proj"])
            gate, up = fused.chunk(2, -1)
            state = state + linear(silu(gate) * up, self.weights[f"{layer}/mlp/down_proj"])
        head = self.weights["model/embed_tokens" if self.config["tie_word_embeddings"] else "lm_head"]
        return linear(norm(state[-1], "model/norm"), head)
