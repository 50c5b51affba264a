"""Whole runs of each family, answered by transformers."""

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from transformers.utils import is_torchvision_available

from sft.errors import InputError
from sft.model.forward import last_logits
from sft.model.info import load_model_info
from sft.model.load import load_model
from sft.model.targets import expert_weights
from sft.settings import ModelSettings
from sft.training import train
from tests.support.families import FAMILIES, family_model, save_family
from tests.support.family_runs import FULL, LORA, RECIPE, last_step_wins, write_rows
from tests.support.steps import by_trl, rows, stock_trainer

pytestmark = pytest.mark.slow

NEED_TORCHVISION = ("llama4", "gemma4", "gemma4_moe", "mistral3")
TOKENS = torch.arange(100, 150)[None]


@pytest.fixture
def trained(monkeypatch):
    """The trainers of the runs so far."""
    trainers, build = [], train.build_trainer
    monkeypatch.setattr(train, "build_trainer", lambda *arguments: trainers.append(build(*arguments)) or trainers[-1])
    return trainers


@pytest.mark.parametrize("recipe", [FULL, LORA, LORA | {"lora": None, "qlora": 8}], ids=["full", "lora", "qlora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_and_best_has_the_trained_logits(family, recipe, job, trained, tmp_path):
    images = "qlora" not in recipe and (is_torchvision_available() or family not in NEED_TORCHVISION)
    settings = RECIPE | recipe | {"dataset": write_rows(family, tmp_path, images), "max_new_tokens": 1}
    settings |= {"model": save_family(family, tmp_path / "base"), "engine": "transformers", "eval_steps": 2}
    if "qlora" in recipe and expert_weights(family_model(family)):
        (tmp_path / "base/model.safetensors").write_bytes(b"")  # The refusal must come before the weights load.
        with pytest.raises(InputError, match=r"^--qlora cannot train this mixture of experts"):
            job(**settings)
        return
    best = job(last_step_wins(), **settings)["output_dir"] / "best"
    saved = load_model(load_model_info(ModelSettings(model=str(best))), torch.float32, False)
    found, expected, before = (
        last_logits(model.eval(), TOKENS, 49)
        for model in (saved, trained[0].model, family_model(family, torch.bfloat16).float())
    )
    assert (found - before).abs().mean() > 0.01
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_trls_step_gives_llama_4_its_own_loss_and_that_of_its_routers(tmp_path):
    model, batch, router_logits = family_model("llama4"), rows([50]), []
    tokens, labels = (torch.tensor([batch[0][name]]) for name in ("input_ids", "labels"))
    routers = [module for name, module in model.named_modules() if name.endswith(".router")]
    hooks = [router.register_forward_hook(lambda _, __, output: router_logits.append(output[1])) for router in routers]
    own = model(input_ids=tokens, labels=labels).loss.item()
    for hook in hooks:
        hook.remove()
    config = model.config.get_text_config()
    balance = load_balancing_loss_func(tuple(router_logits), config.num_local_experts, config.num_experts_per_tok)
    expected = own + config.router_aux_loss_coef * balance.item()
    assert by_trl(stock_trainer(model, tmp_path, batch), batch)[0] == pytest.approx(expected, rel=1e-5)
