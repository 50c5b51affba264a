"""The padding-free step gives stock TRL's loss and gradients on every family."""

from collections import defaultdict
from functools import cache, partial
from itertools import pairwise, product

import pytest
import torch
from transformers import Gemma2Config

from sft.model.new_adapter import add_adapter
from sft.settings import RecipeSettings
from sft.training.step.check import rounding_noise, trial_error, why_not_packed, why_trial_fails
from sft.training.step.graphs import CudaGraphStep, can_capture
from sft.training.step.micro_batch import pack
from sft.training.step.packed import PackedStep
from tests.support import tiny
from tests.support.families import FAMILIES, family_model
from tests.support.steps import SFT, by_step, by_trl, rows, stock_trainer

BATCHES = [rows([9, 100, 2, 40]), rows([70, 3, 50], seed=1)]
TOKENS = BATCHES[0][1]["input_ids"]
KINDS_OF_LAYER = ("gemma4", "gpt_oss", "lfm2", "qwen3_5_moe", "soft_cap")
"""Between them, they have every kind but Mamba's."""
WAIT_FOR_THE_GPU = ("granite_hybrid", "nemotron_h")


def model_of(name):
    if name == "soft_cap":
        model = tiny.model(kind=Gemma2Config, attention_dropout=0.0, attn_logit_softcapping=0.5, sliding_window=16)
        model.set_attn_implementation("eager")  # The default leaves the cap out.
        return model
    model = family_model(name)
    for key, weight in model.named_parameters():
        if name.startswith("gemma4") and "q_norm" in key:  # It takes the place of the attention's scale.
            weight.data /= 8
    if name == "llama4":  # As in the real ones, no row is longer than a chunk.
        model.config.text_config.update({"attention_chunk_size": 128, "floor_scale": 128})
        weights, model = model.state_dict(), type(model)(model.config)
        model.load_state_dict(weights)
    return model


def with_adapter(model, **flags):
    model = add_adapter(model, RecipeSettings(lora=3, **flags))
    for key, weight in model.named_parameters():
        if "lora_B" in key:
            weight.data = (0.02 * torch.randn_like(weight)).bfloat16().float()
    return model


def packed(trainer, max_tokens=256, checkpointing=False):
    coefficient = trainer.router_aux_loss_coef if trainer.aux_loss_enabled else 0
    return PackedStep(trainer.model, SFT.loss, max_tokens, checkpointing, coefficient)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in KINDS_OF_LAYER else pytest.mark.slow) for name in [*FAMILIES, "soft_cap"]],
)
def test_every_family_gets_trls_loss_and_gradients(tmp_path, monkeypatch, name):
    trainer = stock_trainer(model_of(name), tmp_path, BATCHES[0])
    model, expected = trainer.model, by_trl(trainer, BATCHES[0])
    assert why_not_packed(model, {}, 100) is None
    assert trial_error(packed(trainer), TOKENS)[0] < 1e-3
    torch.testing.assert_close(by_step(packed(trainer), model, BATCHES[0]), expected, atol=1e-4, rtol=1e-3)
    # The other way to attend, and the forward pass that a GPU takes for a gated delta net.
    monkeypatch.setattr("sft.training.step.attention._MAX_MASKED_TOKENS", 0)
    monkeypatch.setattr("sft.training.step.recurrent.is_flash_linear_attention_available", lambda: True)
    step = packed(trainer, checkpointing=True)
    torch.testing.assert_close(by_step(step, model, BATCHES[0]), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [{"lora_target_modules": "all-linear"}, {"lora_modules_to_save": "gate"}], ids=" ".join
)
def test_an_adapter_on_experts_and_routers_gets_trls_gradients(tmp_path, flags):
    model = with_adapter(family_model("qwen3_moe"), **flags)
    trainer = stock_trainer(model, tmp_path, BATCHES[0])
    expected = by_trl(trainer, BATCHES[0])
    assert any("experts" in name for name in expected[1])
    torch.testing.assert_close(by_step(packed(trainer), trainer.model, BATCHES[0]), expected, atol=1e-4, rtol=1e-3)


def outer_products(result, left, right, ends, accumulate, *_):
    """What the Triton kernel computes."""
    for expert, (begin, end) in enumerate(pairwise([0, *ends.tolist()])):
        result[expert] = left[begin:end].T @ right[begin:end] + (result[expert] if accumulate else 0)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "lora"), [("qwen3_moe", False), ("qwen3_moe", True), ("gpt_oss", True)])
def test_the_gpus_experts_get_trls_gradients_when_traced_on_a_cpu(tmp_path, monkeypatch, name, lora):
    pytest.importorskip("triton")
    from sft.training.step import decoder, experts

    monkeypatch.setattr(experts, "_outer_products", defaultdict(lambda: outer_products))
    traced = cache(partial(torch.compile, dynamic=True, backend="aot_eager"))
    monkeypatch.setattr(decoder, "compile_for_any_length", traced)
    trainer = stock_trainer(with_adapter(model_of(name)) if lora else model_of(name), tmp_path, BATCHES[0])
    expected = by_trl(trainer, BATCHES[0])
    with monkeypatch.context() as patch:
        patch.setattr(decoder, "ParamWrapper", None)  # Or the adapters would be merged, as on a CPU.
        step = packed(trainer)
    step.decoder._compiled, step.decoder._overwritten = True, step.decoder._use_grouped_experts()
    assert step.decoder._overwritten
    torch.testing.assert_close(by_step(step, trainer.model, BATCHES[0]), expected, atol=1e-4, rtol=1e-3)


def test_the_routers_loss_counts_and_leaves_padding_out(tmp_path):
    trainer = stock_trainer(family_model("qwen3_moe"), tmp_path, BATCHES[0], router_aux_loss_coef=1.0)
    model, step, (loss, gradients) = trainer.model, packed(trainer), by_trl(trainer, BATCHES[0])
    assert by_step(PackedStep(model, SFT.loss, 256), model, BATCHES[0])[0] < loss - 1
    examples = SFT.examples(BATCHES[0], 0)
    (padded,) = pack(examples, sum(example.num_targets for example in examples), 256, [512])
    step.decoder.start_gradients()
    assert step.run(padded).item() == pytest.approx(loss, rel=1e-5)
    torch.testing.assert_close({name: p.grad for name, p in model.named_parameters()}, gradients, atol=1e-4, rtol=1e-3)


def error(result, exact):
    """Of the worst tensor, relative to its own norm or, if that is all but nothing, to the others'."""
    floor = 0.01 * torch.stack([wanted.norm() for wanted in exact[1].values()]).norm()
    assert result[1].keys() == exact[1].keys()
    errors = [((result[1][name] - wanted).norm() / (wanted.norm() + floor)).item() for name, wanted in exact[1].items()]
    return torch.tensor([*errors, abs(result[0] / exact[0] - 1)]).max().item()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "lora"),
    [*product([*FAMILIES, "soft_cap"], [False]), *product(["qwen3_moe", "gpt_oss", "gemma3"], [True])],
)
def test_compiled_and_captured_it_is_as_close_to_fp32_as_trl_in_bf16(tmp_path, name, lora):
    model = model_of(name).bfloat16().float()
    if lora:
        model = with_adapter(model)
    trainer = stock_trainer(model, tmp_path, BATCHES[0], "cuda")
    exact = [by_trl(trainer, batch) for batch in BATCHES]
    model.bfloat16()
    of_trl = max(error(by_trl(trainer, batch), wanted) for batch, wanted in zip(BATCHES, exact, strict=True))
    step = packed(trainer)
    results = [error(by_step(step, model, BATCHES[0]), exact[0])]
    trial, capturable = (trial_error(step, TOKENS), rounding_noise(step, TOKENS)), can_capture(step)
    if capturable:
        graphs = CudaGraphStep(step, 4, 100)
        results += [error(by_step(graphs, model, batch), wanted) for batch, wanted in zip(BATCHES, exact, strict=True)]
    step.decoder.activation_checkpointing = True
    results.append(error(by_step(step, model, BATCHES[1]), exact[1]))
    print(f"{name}: TRL {of_trl:.3f}, ours {[round(one, 3) for one in results]}, trial {trial}, graphs {capturable}")
    # Rounding may send a token to another expert, in either step.
    has_experts = any("experts" in key for key in exact[0][1])
    assert max(results) < max(2 * of_trl, 0.2 if has_experts else 0.03) < 0.6
    assert why_trial_fails(step, TOKENS) is None
    assert capturable or name in WAIT_FOR_THE_GPU or name.startswith("qwen3_5")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "nemotron_h"])
def test_given_the_same_routing_our_experts_are_transformers_own(name):
    from sft.training.step.experts import grouped_experts

    experts = next(module for key, module in family_model(name).named_modules() if key.endswith(".experts"))
    experts, torch_options = experts.bfloat16().float().cuda(), {"device": "cuda", "requires_grad": True}
    hidden, weights = torch.randn(150, 128, **torch_options), torch.rand(150, 2, **torch_options)
    routing = torch.rand(150, 3, device="cuda").topk(2).indices  # The last expert gets no token.
    experts(hidden, routing, weights).square().sum().backward()
    tensors = [hidden, weights, *experts.parameters()]
    exact = [2 * tensor.grad for tensor in tensors]
    experts.bfloat16()
    for tensor in tensors:
        tensor.grad.fill_(torch.nan if tensor.ndim == 3 else 0)
    experts.adapters = {}
    for has_gradient in (0, 1):
        experts.has_gradient = torch.tensor(has_gradient, dtype=torch.int32, device="cuda")
        grouped_experts(experts, hidden.bfloat16(), routing, weights.bfloat16()).square().sum().backward()
    for tensor, wanted in zip(tensors, exact, strict=True):
        assert (tensor.grad - wanted).norm() < 0.02 * wanted.norm()
