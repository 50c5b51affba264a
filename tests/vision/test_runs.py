"""Whole runs on pictures, with tiny models."""

import json
import math

import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from sft import cli
from sft.data.vision import load_processor
from sft.errors import EngineError, InputError
from tests.support import drawings, tiny, tiny_vision

pytestmark = pytest.mark.slow

TEXT_ROW = {"prompt": "ping", "res": "yes"}
LEARNING = {"max_steps": 60, "eval_steps": 60, "batch_size": 6, "learning_rate": 3e-3}
RECOMPUTED = {"gradient_checkpointing": True}


@pytest.fixture
def shapes(tmp_path):
    return drawings.write_dataset(tmp_path, also=[TEXT_ROW] * 3)


def served(best, picture, answer):
    """The loss on `answer`, from nothing but the folder and its own chat template."""
    model = AutoModelForImageTextToText.from_pretrained(best)
    processor = load_processor(str(best), None, AutoConfig.from_pretrained(best))
    asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": drawings.QUESTION}]}]
    text = processor.apply_chat_template(asked, add_generation_prompt=True) + f"{answer}<|end|>"
    inputs = processor(text=[text], images=[[Image.open(picture)]], return_tensors="pt")
    count = len(processor.tokenizer(f"{answer}<|end|>")["input_ids"])
    logits = model(**inputs).logits[0, -count - 1 : -1]
    return torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, -count:], reduction="sum").item()


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_a_model_learns_pictures_and_text_and_best_is_what_was_scored(job, vision_model, shapes, tmp_path, family):
    run = job(model=vision_model(family), dataset=shapes, eval_loss=True, **LEARNING)["output_dir"]
    first, last = tiny.evaluation(run, 0), tiny.evaluation(run, 60)
    assert (first["metrics"]["final"], last["metrics"]["final"]) == (0, 1)
    row = last["rows"][0]
    alone = served(run / "best", tmp_path / row["columns"]["image"], last["reference"][0])
    assert math.isclose(row["loss"][0], alone, rel_tol=1e-2)


@pytest.mark.parametrize("recipe", [{}, {"lora": 4}, {"qlora": 4, "trainer": RECOMPUTED}], ids=str)
def test_a_checkpoint_and_best_score_alone_as_in_training(job, vision_model, shapes, tmp_path, recipe):
    run = job("chrf", model=vision_model(), dataset=shapes, eval_steps=4, eval_loss=True, **recipe)["output_dir"]
    during = tiny.evaluation(run, 4)
    for name in ("checkpoint-4", "best"):
        output = tmp_path / f"{name}.json"
        assert cli.run(["eval", str(run), "--model", str(run / name), "--output", str(output)]) == 0
        alone = json.loads(output.read_text())
        assert alone["predictions"] == during["predictions"]
        assert alone["metrics"] == pytest.approx(during["metrics"], rel=1e-2)


def test_vllm_answers_as_transformers_does_at_every_step(job, vision_model, shapes, either_vllm):
    """The vision tower is trained too, so an image that the engine remembered would show."""
    settings = LEARNING | {"model": vision_model(), "dataset": shapes, "eval_steps": 20}
    theirs, ours = job(name="vllm", **settings, **either_vllm)["output_dir"], job(**settings)["output_dir"]
    for step in (0, 20, 40, 60):
        assert tiny.evaluation(theirs, step)["predictions"] == tiny.evaluation(ours, step)["predictions"]
    assert tiny.evaluation(theirs, 60)["metrics"]["final"] == 1


def test_images_go_as_data_and_the_engine_forgets_them_with_each_load(job, vision_model, shapes, mock_vllm, tmp_path):
    run = job(model=vision_model(), dataset=shapes, engine="process", temperature=1, samples=2)["output_dir"]
    assert [len(row["samples"]) for row in tiny.evaluation(run, 4)["rows"]] == [2] * 9
    requests = [event["body"] for event in mock_vllm.journal("/v1/chat/completions")]
    assert sum(not body["temperature"] for body in requests) == 3  # The logits check's prompt has an image.
    assert all(str(tmp_path) not in json.dumps(body) for body in requests)
    assert len(mock_vllm.journal("/reset_encoder_cache")) == 3


def test_an_engine_that_makes_other_tokens_of_an_image_ends_the_run(job, vision_model, shapes, mock_vllm, tmp_path):
    mock_vllm.inject("other_image_tokens")
    with pytest.raises(InputError, match=r"vLLM makes other tokens than training of the prompt with .*\.png"):
        job(model=vision_model(), dataset=shapes, engine="process")
    assert not tiny.evaluation(tmp_path / "run", 0)["metrics"]


def test_the_answers_of_an_engine_that_does_not_look_are_not_taken(job, vision_model, shapes, mock_vllm):
    taught = job(model=vision_model(), dataset=shapes, name="taught", **LEARNING)["output_dir"] / "best"
    settings = {"model": taught, "dataset": shapes, "engine": "process", "max_steps": 1, "learning_rate": 1e-6}
    mock_vllm.inject("blind", times=6)
    with pytest.raises(EngineError, match="not one that this step's model would give"):
        job(**settings)
    run = job(**settings)["output_dir"]
    assert tiny.evaluation(run, 0)["metrics"]["final"] == 1


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_rows_of_text_need_no_processor(job, vision_model, family, monkeypatch):
    monkeypatch.delattr("sft.data.vision.load_processor")
    run = job(model=vision_model(family), lora=2)["output_dir"]
    assert tiny.evaluation(run, 4)["status"] == "scored"
    assert (run / "best/preprocessor_config.json").exists()
