"""The estimate of a step's activations, against what autograd really saves and what a GPU really holds."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.qwen3_5 import modeling_qwen3_5

from sft.model.activations import Activations
from sft.model.footprint import GIB
from sft.model.new_adapter import add_adapter
from sft.settings import RecipeSettings
from tests.support.families import FAMILIES, family_config, family_model
from tests.support.published import on_meta, published_config
from tests.support.saved_tensors import saved_bytes
from tests.support.steps import rows, stock_trainer

PLAIN = ("llama3", "qwen2_5", "qwen3", "qwen3_vl", "mistral3", "phi4", "granite", "smollm3")


def by_trial(model, length=512):
    return Activations.of(model, True, length, None)


def by_formula(model, length=512):
    return Activations.of(model, False, length, None)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name == "gpt_oss" else pytest.mark.slow) for name in FAMILIES if name not in PLAIN],
)
def test_the_trial_counts_what_a_real_pass_of_another_shape_saves(name):
    model, (count, length) = family_model(name, torch.bfloat16), (3, 192)
    tokens = torch.randint(40, 300, (count, length), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(length) < length - 9).long().expand(count, -1)
    with saved_bytes(model) as sizes, torch.autocast("cpu"):
        model.get_decoder()(input_ids=tokens, attention_mask=mask, use_cache=False)
    estimate = by_trial(on_meta(family_config(name))).trl.saved.at(count * length, length)
    assert estimate == pytest.approx(sum(sizes.values()), rel=0.15)


def test_plain_layers_go_by_the_formula():
    model = on_meta(family_config("qwen3"))
    assert by_trial(model) == by_formula(model)
    hidden, queries, keys, mlp = 128, 256, 128, 256
    assert by_trial(model).trl.working.linear == 2 * (10 * hidden + 6 * queries + 6 * keys + 4 * mlp)
    assert by_trial(model).packed.saved.linear == 2 * 2 * (4 * hidden + 3 * queries + 3 * keys + 3 * mlp)


def test_the_formula_for_experts_agrees_with_a_trial():
    model = on_meta(published_config("qwen3-30b-a3b"))
    tried, computed = by_trial(model), by_formula(model)
    assert tried != computed
    assert computed.in_trl_step(2048, False) == pytest.approx(tried.in_trl_step(2048, False), rel=0.1)


@pytest.mark.slow
def test_an_adapter_on_experts_saves_a_copy_of_them():
    model = family_model("qwen3_moe", torch.bfloat16)
    experts = sum(p.nbytes for name, p in model.named_parameters() if ".experts." in name)
    adapted = get_peft_model(model, LoraConfig(target_modules="all-linear"))
    with saved_bytes(adapted) as sizes:
        adapted.get_decoder()(input_ids=torch.ones(1, 1, dtype=torch.long))
    assert by_formula(adapted).trl.saved.fixed == experts < sum(sizes.values())


@pytest.mark.parametrize(
    ("name", "dtype", "copies"),
    [("qwen3_moe", torch.bfloat16, 0), ("qwen3_moe", torch.float32, 1), ("llama4", torch.bfloat16, 1)],
)
def test_the_packed_step_saves_that_copy_only_where_it_merges(name, dtype, copies):
    model = on_meta(family_config(name), dtype)
    experts = sum(p.nbytes for key, p in model.named_parameters() if ".experts." in key)
    assert by_formula(add_adapter(model, RecipeSettings(lora=2))).packed.saved.fixed == copies * experts


def test_a_kernel_from_outside_torch_is_never_launched_and_the_formula_stands_in(monkeypatch):
    pointers = []
    monkeypatch.setattr(
        modeling_qwen3_5, "torch_chunk_gated_delta_rule", lambda query, *_, **__: pointers.append(query.data_ptr())
    )
    model = on_meta(family_config("qwen3_5"))
    assert by_trial(model) == by_formula(model)
    assert not pointers
    assert not any("forward" in vars(module) for module in model.modules())


def qwen_images(side):
    """As the processor gives them, for one square image of this many patches."""

    def inputs(count):
        tokens = torch.tensor([[5] + [3] * (side**2 // 4) + [6, 50, 51]] * count)
        return {
            "input_ids": tokens,
            "mm_token_type_ids": (tokens == 3).int(),
            "pixel_values": torch.rand(count * side**2, 1536),
            "image_grid_thw": torch.tensor([[1, side, side]] * count),
        }

    return inputs


def test_a_tower_counts_for_each_row_and_by_formula_where_no_trial_runs():
    config = family_config("qwen3_vl")
    config.vision_config.depth = 24
    model = on_meta(config)
    text = by_trial(model, 64).in_trl_step(128, False)
    small, large = (Activations.of(model, True, 64, qwen_images(side)) for side in (4, 8))
    assert large.in_trl_step(128, False) - text == pytest.approx(4 * (small.in_trl_step(128, False) - text), rel=0.05)
    assert large.in_trl_step(128, False) == pytest.approx(2 * large.in_trl_step(64, False), rel=0.01)
    computed = Activations.of(model, False, 64, qwen_images(8))
    assert computed != large
    assert computed.in_trl_step(128, False) == pytest.approx(large.in_trl_step(128, False), rel=0.25)


_WIDE = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 2}
_SIX = _WIDE | {"num_hidden_layers": 6}
MID_SIZED = {
    "qwen3_moe": _SIX | {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256},
    "gpt_oss": _SIX | {"intermediate_size": 256, "layer_types": ["sliding_attention", "full_attention"] * 3},
    "qwen3_5": _SIX | {"layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2},
    "nemotron_h": _WIDE | {"mamba_num_heads": 16, "chunk_size": 64},
    "qwen3_vl": _SIX,
}


def mid_sized(name):
    fields = family_config(name).to_dict()
    fields.get("text_config", fields).update(MID_SIZED[name])
    if "vision_config" in fields:
        tower = {"depth": 8, "hidden_size": 256, "intermediate_size": 1024, "num_heads": 4, "out_hidden_size": 512}
        fields["vision_config"].update(tower)
    return AutoConfig.for_model(**fields)


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", MID_SIZED)
def test_the_estimate_is_near_the_peak_of_trls_step(tmp_path, capsys, name, checkpointing):
    config, images = mid_sized(name), qwen_images(40) if name == "qwen3_vl" else None
    estimate = Activations.of(on_meta(config), True, 512, images).in_trl_step(4 * 512, checkpointing)
    auto = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    with torch.device("cuda"):
        model = auto.from_config(config, dtype=torch.bfloat16)
    batch = rows([512, 500, 490, 480])
    trainer = stock_trainer(model, tmp_path, batch, "cuda", bf16=True)
    if checkpointing:
        model.gradient_checkpointing_enable()
    inputs = trainer.data_collator(batch)
    if images:
        extra = images(len(batch))
        prompts = extra.pop("input_ids")
        inputs["input_ids"][:, : prompts.shape[1]] = prompts
        inputs |= extra | {"mm_token_type_ids": (inputs["input_ids"] == config.image_token_id).int()}
    trainer.training_step(model, dict(inputs))  # The gradients and the kernels' workspaces exist from here on.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    trainer.training_step(model, dict(inputs))
    measured = torch.cuda.max_memory_allocated() - before
    with capsys.disabled():
        print(f"\n{name}, {checkpointing=}: {estimate / GIB:.3f} GiB estimated, {measured / GIB:.3f} measured")
    assert 0.7 * measured < estimate < 2 * measured
