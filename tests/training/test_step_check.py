"""A model for which the padding-free step would compute something else takes TRL's, and the log says why."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from sft.model.new_adapter import add_adapter
from sft.settings import RecipeSettings
from sft.training.step import attention
from sft.training.step.check import rounding_noise, why_not_packed, why_trial_fails
from sft.training.step.packed import PackedStep
from tests.support import tiny
from tests.support.families import family_config, family_model
from tests.support.published import on_meta
from tests.support.steps import SFT, rows

TOKENS = rows([100])[0]["input_ids"]
SMALL = {"num_hidden_layers": 1}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1] * 48, "long_factor": [2] * 48}
PHI_4_MINI = {"max_position_embeddings": 64, "original_max_position_embeddings": 8, "rope_parameters": LONGROPE}


@pytest.mark.parametrize(
    ("model_type", "config", "fields", "longest", "reason"),
    [
        ("llama", {"attention_dropout": 0.1}, {}, 9, "dropout"),
        ("gpt2", {}, {}, 9, "dropout"),
        ("mixtral", {"router_jitter_noise": 0.1}, {}, 9, "dropout"),
        ("bloom", {}, {}, 9, "bloom models take no other attention function"),
        ("mistral", {"sliding_window": 8}, {}, 9, None),
        ("phimoe", {"sliding_window": 100, "router_jitter_noise": 0.0}, {}, 100, None),
        ("phimoe", {"sliding_window": 100, "router_jitter_noise": 0.0}, {}, 101, "past 100"),
        ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 100}, {}, 101, "past 100"),
        ("minimax", {"layer_types": ["linear_attention"]}, {}, 9, "recurrent state"),
        ("phi3", PHI_4_MINI, {}, 8, None),
        ("phi3", PHI_4_MINI, {}, 9, "9 tokens, and past 8"),
        ("llama4_text", {}, {}, 8191, None),
        ("llama4_text", {}, {}, 8192, "past 8191"),
        ("llama", {}, {"loss_type": "dft"}, 9, "loss_type"),
        ("llama", {}, {"neftune_noise_alpha": 5}, 9, "neftune"),
        ("llama", {}, {"torch_compile_mode": "default"}, 9, "torch_compile"),
    ],
)
def test_what_would_change_the_step_takes_trls_own(model_type, config, fields, longest, reason):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SMALL | config))
    said = why_not_packed(model, fields, longest)
    assert reason in said if reason else said is None


def test_a_model_with_its_own_code_takes_trls_step():
    model = tiny.model(attention_dropout=0.0, auto_map={"AutoModel": "own.Model"})
    model._auto_class = "AutoModelForCausalLM"
    assert "own code" in why_not_packed(model, {}, 9)


def test_an_adapter_that_trains_a_convolution_takes_trls_step():
    model = add_adapter(on_meta(family_config("qwen3_5")), RecipeSettings(lora=2, lora_modules_to_save="conv1d"))
    assert "trains a convolution" in why_not_packed(model, {}, 9)


def test_sparse_attention_is_not_taken_for_dense():
    heads, ids = torch.ones(1, 1, 2, 8), torch.ones(1, 2)
    packing = {"cu_seq_lens_q": torch.tensor([0, 2]), "max_length_q": 2, "seq_idx": ids}
    with pytest.raises(NotImplementedError, match="sparse"):
        attention.packed_attention(None, heads, heads, heads, None, indices=ids, **packing)


@pytest.mark.slow
def test_the_trial_keeps_no_copy_of_adapted_experts():
    model = add_adapter(family_model("qwen3_moe"), RecipeSettings(lora=2))
    step, shapes = PackedStep(model, SFT.loss, 128), set()
    experts = {weight.shape for name, weight in model.named_parameters() if weight.ndim == 3}
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: shapes.add(saved.shape) or saved, lambda saved: saved):
        assert rounding_noise(step, TOKENS) < 1e-3
    assert experts and shapes
    assert not [shape for shape in shapes if sorted(shape) in map(sorted, experts)]
    assert not any("forward" in vars(module) for module in model.modules())


def attend_across_rows(query, key, value, sequence_ids, *options, attend=attention._attend):
    return attend(query, key, value, None, *options)


def attend_without_sinks(*arguments, attend=attention._attend):
    return attend(*arguments[:-1], None)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("family", "name", "fault"),
    [
        ("llama3", "attention._attend", attend_across_rows),
        ("gpt_oss", "attention._attend", attend_without_sinks),
        ("lfm2", "decoder.separate_sequences", lambda module: None),
        ("qwen3_5", "decoder.separate_sequences", lambda module: None),
        ("granite", "loss._final_logits", lambda logits, *_: logits.float() * 3),
    ],
)
def test_the_trial_finds_a_wrong_step_and_leaves_nothing_behind(monkeypatch, family, name, fault, dtype):
    model = family_model(family, dtype)
    random_state = torch.get_rng_state()
    assert why_trial_fails(PackedStep(model, SFT.loss, 128), TOKENS) is None
    monkeypatch.setattr(f"sft.training.step.{name}", fault)
    assert "differs from the stock model's by" in why_trial_fails(PackedStep(model, SFT.loss, 128), TOKENS)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(random_state, torch.get_rng_state())


def raises(*_):
    raise RuntimeError("no compiler")


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{}, {"lora": 4}])
@pytest.mark.parametrize(("fault", "reason"), [(attend_across_rows, "differs from the stock"), (raises, "no compiler")])
def test_a_run_whose_step_fails_the_trial_is_the_run_without_it(job, steady_model, monkeypatch, fault, reason, lora):
    monkeypatch.setattr(attention, "_attend", fault)
    runs = [job(name=str(fast), fast_step=fast, model=steady_model, **lora)["output_dir"] for fast in (True, False)]
    assert tiny.same_weights(*(tiny.saved_weights(run / "checkpoint-4") for run in runs))
    log = (runs[0] / "logs/train.log").read_text()
    assert "not padding-free, because it" in log and reason in log
