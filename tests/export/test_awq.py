import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest

from sft.data.chat.renderer import Renderer
from sft.data.rows import Row
from sft.errors import InputError
from sft.export.awq import choose_group_size, sample_calibration_data
from tests.support import tiny


@pytest.fixture
def llmcompressor(monkeypatch):
    """Stands in for it, and keeps what it was called with."""
    fake = ModuleType("llmcompressor")
    fake.__spec__, fake.calls = ModuleSpec("llmcompressor", None), []
    fake.oneshot = lambda **given: fake.calls.append(given)
    fake.AWQModifier = fake.QuantizationModifier = dict
    fake.IntermediatesCache = SimpleNamespace()
    for name in ("", ".modifiers.quantization", ".modifiers.transform.awq", ".pipelines.cache"):
        monkeypatch.setitem(sys.modules, f"llmcompressor{name}", fake)
    return fake


def test_it_is_calibrated_on_training_rows_as_they_were_trained(trained, export, llmcompressor):
    export(trained, "awq", "model", "--calibration_rows", 10)
    (call,) = llmcompressor.calls
    opening = "<|start|>system\nIt's {{ brief }}.<|end|>\n<|start|>user\n"
    training = {
        f"{opening}{number} colour of {thing}<|end|>\n<|start|>assistant\n{colour}<|end|>"
        for number in range(6)
        for thing, colour in tiny.COLOURS.items()
    }
    drawn = {tiny.tokenizer().decode(row["input_ids"]) for row in call["dataset"]}
    assert len(drawn) == 10
    assert drawn <= training
    assert call["recipe"][1]["ignore"] == ["lm_head"]
    assert "brief" in Path("model/chat_template.jinja").read_text()
    assert Path("model/generation_config.json").read_text() == (trained / "best/generation_config.json").read_text()


def test_its_failure_is_one_line_and_leaves_nothing(trained, export, llmcompressor):
    llmcompressor.oneshot = lambda **_: 1 / 0
    assert "llmcompressor failed (ZeroDivisionError" in export(trained, "awq", "model", status=1).err
    assert not Path("model").exists()


def test_without_the_extra_the_remedy_comes_first(trained, export, monkeypatch):
    monkeypatch.setitem(sys.modules, "llmcompressor", None)
    assert export(trained, "awq", "model", status=2).err.startswith("error: --format awq needs llmcompressor")


def test_groups_are_the_largest_that_divide_every_layer():
    assert [choose_group_size(widths) for widths in ({2560, 9728}, {576, 1536}, {96, 128})] == [128, 64, 32]
    with pytest.raises(InputError, match="divide by 32"):
        choose_group_size({100})


def test_a_long_document_gives_as_many_sequences_as_are_asked_for():
    book = Row("1", "here", [], "the sky is blue\n" * 100)
    assert len(sample_calibration_data([book], Renderer(tiny.tokenizer()), 5, seed=0, context=16)) == 5
