"""What an adapter trains in each family, and that PEFT reads its config back as the same adapter."""

import pytest
import torch
from peft import PeftModel

from sft.errors import InputError
from sft.model.new_adapter import add_adapter, check_qlora_has_no_experts
from sft.model.targets import expert_weights
from sft.model.weights import weight_stream
from sft.settings import RecipeSettings
from tests.support.families import FAMILIES, family_model

pytestmark = pytest.mark.slow
TOKENS = torch.arange(40, 60)[None]


def streamed(model):
    return {name: tensor.clone() for bucket in weight_stream(model) for name, tensor in bucket.items()}


def learned(family, token_ids=(), **flags):
    model = add_adapter(family_model(family), RecipeSettings(lora=2, **flags), token_ids)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.05)
    return model.eval()


def changed(family, model):
    before, after = family_model(family).state_dict(), model.merge_and_unload().state_dict()
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_default_takes_experts_and_neither_routers_nor_towers(family, tmp_path):
    model = learned(family, token_ids=[41, 42])
    model.save_pretrained(tmp_path)
    expected, stream = model(input_ids=TOKENS).logits, streamed(model)
    again = PeftModel.from_pretrained(family_model(family), tmp_path).eval()
    assert torch.equal(again(input_ids=TOKENS).logits, expected)
    merged = again.merge_and_unload()
    torch.testing.assert_close(merged(input_ids=TOKENS).logits, expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(stream, streamed(merged))

    names = changed(family, model)
    assert names >= set(expert_weights(family_model(family)))
    assert not [name for name in names if any(part in name for part in ("router", ".gate.", "vis", "audio", "modal"))]


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ("down_proj", {"0.mlp.down_proj.weight", "1.mlp.shared_experts.down_proj.weight", "1.mlp.experts.down_proj"}),
        ("shared_experts.up_proj", {"1.mlp.shared_experts.up_proj.weight"}),
        ("experts", {"1.mlp.experts.down_proj", "1.mlp.experts.gate_up_proj"}),
        ("layers.1.*.q_proj", {"1.self_attn.q_proj.weight"}),
    ],
)
def test_a_target_is_the_end_of_a_name(targets, expected):
    names = changed("glm4_5", learned("glm4_5", lora_target_modules=targets))
    assert {name.removeprefix("model.layers.") for name in names} == expected


@pytest.mark.parametrize("flags", [{"use_dora": True}, {"lora_dropout": 0.1}])
def test_experts_take_neither_dora_nor_dropout_and_the_remedy_works(flags):
    with pytest.raises(InputError, match=f"PEFT cannot adapt experts with --{next(iter(flags))}"):
        learned("qwen3_moe", **flags)
    assert len(changed("qwen3_moe", learned("qwen3_moe", lora_target_modules="q_proj,k_proj", **flags))) == 4


@pytest.mark.parametrize(("family", "adapted"), [("granite_hybrid", False), ("nemotron_h", False), ("qwen3_5", True)])
def test_an_output_layer_that_mambas_kernels_bypass_gets_no_adapter(family, adapted):
    assert any("out_proj" in name for name in changed(family, learned(family))) == adapted


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_experts_adapters_are_nested_as_vllm_reads_them(family):
    experts = next(module for name, module in learned(family).named_modules() if name.endswith(".experts"))
    assert (experts.parameter_name, experts.base_layer.parameter_name) == ("down_proj", "gate_up_proj")


def test_qlora_on_experts_is_only_resumed():
    model = learned("gpt_oss", lora_target_modules="all-linear")
    check_qlora_has_no_experts(model, resumes=True)
    with pytest.raises(InputError, match="does not quantize experts"):
        check_qlora_has_no_experts(model, resumes=False)
