"""The table in docs/models.md says what the code does."""

from pathlib import Path

import pytest
import torch

from sft.engine.versions import least_vllm
from sft.errors import InputError
from sft.model.new_adapter import add_adapter, check_qlora_has_no_experts
from sft.settings import RecipeSettings
from sft.training.step.check import why_not_packed
from tests.support.families import FAMILIES, WINDOW, family_model

pytestmark = pytest.mark.slow


def table():
    lines = (Path(__file__).parents[2] / "docs/models.md").read_text().splitlines()
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("| ")][1:]


def meta_model(family):
    with torch.device("meta"):
        return family_model(family)


def expected_row(family):
    model = meta_model(family)
    adapted = add_adapter(model, RecipeSettings(qlora=4))
    trains_experts = any(".experts." in name for name, p in adapted.named_parameters() if p.requires_grad)
    lora, qlora = "With the experts" if trains_experts else "Yes", "Yes"
    try:
        check_qlora_has_no_experts(adapted, resumes=False)
    except InputError:
        qlora = "No"
    fast_step = "No" if why_not_packed(model, {}, WINDOW // 4) else "Yes"
    return [f"`{model.config.model_type}`", fast_step, lora, qlora, least_vllm(model.config.model_type)]


def test_the_table_has_a_true_row_for_each_family():
    rows = table()
    assert [row[1:-1] for row in rows] == [expected_row(family) for family in FAMILIES]
    assert all(row[-1].startswith(("CPU", "GPU")) for row in rows)
