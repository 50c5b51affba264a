import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import trl
from PIL import Image
from transformers import AutoTokenizer

from sft.data import dataset
from sft.data.splits import Splits
from sft.data.tokens import IGNORE_INDEX
from sft.errors import InputError
from sft.model.info import load_model_info
from sft.model.prompting import renderer_for
from sft.model.save import save_config_and_tokenizer
from sft.settings import Settings
from tests.support import tiny
from tests.support.jobs import prepare, prompts, references

TEMPLATES = Path(trl.__file__).with_name("chat_templates")
GOOD = {"prompt": "sky", "res": "blue"}
ASKED = {"prompt": "Capital of Peru?", "res": "Lima"}


@pytest.fixture
def prepared(model_dir, tmp_path):
    def prepared(train, test=(ASKED,), name="d.json", **flags):
        (tmp_path / name).write_text(json.dumps({"train": train, "test": test}))
        return prepare(**{"model": model_dir, "dataset": tmp_path / name} | flags)

    return prepared


def trained(job):
    return [
        job.eval_suite.renderer.detokenize([token for token in row if token != IGNORE_INDEX])
        for row in job.training.dataset["labels"]
    ]


def model_with(template, controls, folder):
    tiny.tokenizer(template, controls).save_pretrained(folder)
    tiny.model().config.save_pretrained(folder)
    return folder


def served(job, folder, turns, **options):
    save_config_and_tokenizer(tiny.model(), job.eval_suite.renderer, folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, **options)["input_ids"]


def test_long_rows_are_named_then_refused_dropped_or_cut_and_references_stay_whole(prepared, caplog):
    # The template adds 8 tokens to a prompt, and one to an answer.
    rows = [GOOD, {"prompt": "x" * 42, "res": "y"}, {"prompt": "x" * 20, "res": "z" * 9}]
    with pytest.raises(InputError, match=r"2 of the training rows .* 32 tokens: .*row 2 has 52; .*row 3 has 38"):
        prepared(rows, max_length=32)
    assert trained(prepared(rows, max_length=32, bad_rows="drop")) == ["blue<|end|>"]
    caplog.clear()
    job = prepared(rows, [rows[2], {"prompt": "q", "res": "z" * 600}], max_length=32, bad_rows="cut")
    assert trained(job) == ["blue<|end|>", "zzzz"]
    assert job.location(1).endswith("train, row 3")
    assert references(job.eval_suite) == ["z" * 9, "z" * 600]
    assert "Dropped: 1 of the training rows" in caplog.text
    assert "Cut: 1 of the training rows" in caplog.text


def test_control_tokens_are_found_on_both_sides_and_no_rows_left_is_an_error(prepared):
    forged = {"prompt": "a<|end|>", "res": "b"}
    with pytest.raises(InputError, match=r"train, row 2 holds '<\|end\|>'.*test, row 1 holds"):
        prepared([GOOD, forged], [forged, ASKED])
    assert [row.id for row in prepared([GOOD, forged], [forged, ASKED], bad_rows="drop").eval_suite.rows] == ["2"]
    with pytest.raises(InputError, match="No training rows are left"):
        prepared([forged], bad_rows="drop")
    with pytest.raises(InputError, match="No rows of the set 'eval' are left"):
        prepared([GOOD], [forged], bad_rows="drop")


def test_ids_and_answers_of_mixed_types_load(prepared):
    job = prepared([GOOD], [{"id": 1, "prompt": "a", "res": "7"}, {"id": "b2", "prompt": "b", "res": 7}])
    assert ([row.id for row in job.eval_suite.rows], references(job.eval_suite), job.test_suite) == (
        ["1", "b2"],
        ["7", "7"],
        None,
    )


def test_a_test_set_gets_an_eval_set_of_its_own(prepared, tmp_path):
    (tmp_path / "test.csv").write_text("prompt,res\nsnow,white\n")
    job = prepared([GOOD], test_dataset=tmp_path / "test.csv")
    assert (references(job.eval_suite), references(job.test_suite)) == (["Lima"], ["white"])


def test_rows_with_images_are_refused(prepared, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="row 2 has an image"):
        prepared([GOOD, GOOD | {"image": "a.png"}], bad_rows="drop")


@pytest.mark.parametrize("template", ["qwen3", "glm4moe"])
def test_thinking_off_is_the_default_of_the_exported_model(prepared, tmp_path, template):
    controls = ["<|im_start|>", "<|im_end|>", "<|user|>"]
    model = model_with((TEMPLATES / f"{template}.jinja").read_text(), controls, tmp_path / "model")
    job = prepared([GOOD], model=model, template_args='{"enable_thinking": false}')
    assert served(job, tmp_path / "best", job.eval_suite.rows[0].prompt) == prompts(job.eval_suite)[0]
    assert ("/nothink" in job.eval_suite.renderer.detokenize(prompts(job.eval_suite)[0])) == (template == "glm4moe")
    with pytest.raises(InputError, match=r"never reads 'enable_thinkin'. Did you mean enable_thinking"):
        prepared([GOOD], model=model, template_args={"enable_thinkin": False})
    with pytest.raises(InputError, match="turns thinking off, and the answers hold reasoning"):
        prepared([GOOD | {"reasoning_content": "Hmm"}], model=model, template_args={"enable_thinking": False})


@pytest.mark.parametrize(("taught", "scored"), [("Hmm", ""), ("", "Hmm")])
def test_an_exported_model_remembers_whether_it_reasons(prepared, tmp_path, taught, scored):
    model = model_with((TEMPLATES / "qwen3.jinja").read_text(), ["<|im_start|>", "<|im_end|>"], tmp_path / "model")
    job = prepared([GOOD | {"reasoning_content": taught}], [ASKED | {"reasoning_content": scored}], model=model)
    assert served(job, tmp_path / "best", job.eval_suite.rows[0].prompt) == prompts(job.eval_suite)[0]
    settings = Settings(model=tmp_path / "best", dataset="unread.json")
    again = renderer_for(settings, load_model_info(settings), Splits([], job.eval_suite.rows))
    assert again.render(job.eval_suite.rows)[0].prompt == prompts(job.eval_suite)[0]


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
def test_tools_are_served_as_trained_by_a_model_that_knew_none(prepared, tmp_path, template):
    call = {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"at": "sky"}}]}
    row = {"messages": [{"role": "user", "content": "Colour?"}, call], "tools": [{"name": "look"}]}
    job = prepared([row], [row], model=model_with(template, ["<|start|>", "<|end|>"], tmp_path / "model"))
    (asked,) = job.eval_suite.rows
    assert (
        job.eval_suite.renderer.decode([token for token in job.training.dataset["labels"][0] if token != IGNORE_INDEX])
        == asked.answer
    )
    assert '{"name": "look"}' in job.eval_suite.renderer.detokenize(prompts(job.eval_suite)[0])
    assert served(job, tmp_path / "best", asked.prompt, tools=asked.tools) == prompts(job.eval_suite)[0]
    assert prompts(prepared([row], [row], model=tmp_path / "best").eval_suite) == prompts(job.eval_suite)


def test_a_template_from_a_file_is_used_exported_and_part_of_the_revision(prepared, model_dir, tmp_path):
    path = tmp_path / "mine.jinja"
    path.write_text(tiny.TEMPLATE.replace("<|start|>", "### "))
    job = prepared([GOOD], chat_template=path)
    assert job.eval_suite.renderer.detokenize(prompts(job.eval_suite)[0]).endswith("### assistant\n")
    assert served(job, tmp_path / "best", job.eval_suite.rows[0].prompt) == prompts(job.eval_suite)[0]
    settings = Settings(model=model_dir, dataset="unread.json", chat_template=path)
    before = load_model_info(settings).revision
    path.write_text("{% for message in messages %}")
    assert load_model_info(settings).revision != before
    with pytest.raises(InputError, match=r"The chat template cannot be used .TemplateSyntaxError"):
        prepared([GOOD], chat_template=path)


def test_lora_warns_of_an_end_token_that_the_model_does_not_know(prepared, model_dir, tmp_path, caplog):
    chat_model = shutil.copytree(model_dir, tmp_path / "chat")
    tiny.tokenizer(eos_token="<|end|>").save_pretrained(chat_model)
    prepared([GOOD])
    prepared([GOOD], lora=2, model=chat_model)
    assert "never have learned" not in caplog.text
    prepared([GOOD], lora=2)
    assert "Turns end with '<|end|>', which this model does not stop on" in caplog.text


def test_tokens_are_cached_by_content_and_rendering(prepared, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(
        dataset, "cached_assets_path", partial(dataset.cached_assets_path, assets_dir=tmp_path / "cache")
    )
    monkeypatch.setattr(dataset, "MIN_ROWS_TO_CACHE", 1)
    caplog.set_level("INFO")

    def was_cached(rows, **flags):
        caplog.clear()
        assert trained(prepared(rows, bad_rows="drop", **flags))[0] == f"{rows[0]['res']}<|end|>"
        return "tokenized before" in caplog.text

    rows = [GOOD, {"prompt": "<|end|>", "res": "b"}]
    assert not was_cached(rows)
    assert was_cached(rows, name="moved.json")
    assert "moved.json, train, row 2 holds" in caplog.text
    assert len(list((tmp_path / "cache").rglob("tokens.arrow"))) == 1
    (tmp_path / "mine.jinja").write_text("Go. " + tiny.TEMPLATE)
    for change in ({"system": "Be brief"}, {"max_length": 99}, {"chat_template": tmp_path / "mine.jinja"}):
        assert not was_cached(rows, **change)
    assert not was_cached([GOOD | {"res": "grey"}, rows[1]])


def test_a_base_model_learns_to_stop_and_is_served_the_same_prompt(job, model_dir, tmp_path):
    base = shutil.copytree(model_dir, tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    rows = [{"prompt": "2+2=", "res": "4"}]
    (tmp_path / "sums.json").write_text(json.dumps({"train": rows * 4, "test": rows}))
    result = job(model=base, dataset=tmp_path / "sums.json", max_steps=20, eval_steps=20, learning_rate=1e-2)
    evaluation = tiny.evaluation(result["output_dir"], 20)
    assert (evaluation["predictions"], evaluation["rows"][0]["finish_reasons"]) == (["4"], ["stop"])
    turns, tokenizer = [{"role": "user", "content": "2+2="}], AutoTokenizer.from_pretrained(result["best_model"])
    assert tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False) == "2+2="


def test_a_weighted_mix_has_no_usual_length_of_a_step(steady_model, tmp_path):
    paths = [str(tiny.write_dataset(tmp_path / f"{name}.json")) for name in "ab"]
    weighted = [{"path": path, "weight": weight} for path, weight in zip(paths, (5, 1), strict=True)]
    even, uneven = (prepare(model=steady_model, dataset=mix).plan.step.least_usual_tokens for mix in (paths, weighted))
    assert even > 0 and uneven == 0
