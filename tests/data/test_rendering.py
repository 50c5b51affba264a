import re
from pathlib import Path

import pytest
import trl
from hypothesis import given, settings
from hypothesis import strategies as st
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from sft.data.examples import make_exam, training_columns
from sft.data.rendering import Renderer
from sft.data.rows import Row
from sft.errors import InputError
from tests.support import tiny

TOKENIZER = tiny.tokenizer()
TEMPLATES = [
    p for p in sorted(Path(trl.__file__).with_name("chat_templates").glob("*.jinja")) if "training" not in p.stem
]
CONTROL = r"<[|｜][^<>\s'\"]+>|<[a-z_]+\|>|</?s>|</?think>|<(?:start|end)_of_\w+>|\[/?INST\]"  # noqa: RUF001


def row(prompt, answer):
    return Row("1", "d.json, row 1", [{"role": "user", "content": prompt}], answer)


def test_each_answer_has_one_end_token_with_loss_when_it_also_pads():
    tokenizer = tiny.tokenizer(eos_token="<|end|>", pad_token="<|end|>")
    columns = training_columns([row("2+2", "4"), row("2+2.5", "four and a half")], Renderer(tokenizer), 99)
    rows = [{"input_ids": ids, "labels": labels} for ids, labels in zip(*columns.values(), strict=True)]
    labels = DataCollatorForLanguageModeling(tokenizer.pad_token_id)(rows)["labels"]
    assert [tokenizer.decode(line[line >= 0]) for line in labels] == ["4<|end|>", "four and a half<|end|>"]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.text(), st.text(min_size=1) | st.sampled_from(["\n\nyes", " a", "assistant\n"]))
def test_loss_falls_on_the_answer_alone_and_the_answer_decodes_to_itself(prompt, answer):
    renderer = Renderer(TOKENIZER)
    (tokens,) = renderer.render([row(f"{prompt}<|start|>assistant\n", answer)])
    assert (
        TOKENIZER.decode(tokens.prompt) == f"<|start|>user\n{prompt}<|start|>assistant\n<|end|>\n<|start|>assistant\n"
    )
    assert TOKENIZER.decode(tokens.answer) == f"{answer}<|end|>"
    assert renderer.decode(tokens.answer) == answer


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_real_templates_train_the_answer_and_its_end_and_serve_the_same_prompt(path):
    template = path.read_text()
    tokenizer = tiny.tokenizer(template, sorted(set(re.findall(CONTROL, template))), bos_token="<|bos|>")
    renderer = Renderer(tokenizer)
    example = row("Capital of Peru?", "Lima")
    (tokens,) = renderer.render([example])
    prompt, ending = tokenizer.decode(tokens.prompt), tokenizer.decode(tokens.answer).strip().removeprefix("Lima")
    assert "Capital of Peru?" in prompt
    assert "Lima" not in prompt
    assert re.fullmatch(rf"(\s*({CONTROL}))+", ending)
    assert [token in renderer.stop_ids for token in tokens.answer].index(True) == len(tokens.answer) - 1
    assert renderer.decode(tokens.answer) == "Lima"
    served = tokenizer.apply_chat_template(
        [renderer._shaped(turn) for turn in example.prompt],
        chat_template=renderer.serving_template(),
        add_generation_prompt=True,
        tokenize=False,
    )
    assert served == prompt


def test_a_model_without_a_template_learns_its_end_token():
    renderer = Renderer(tiny.tokenizer(template=None))
    (tokens,) = renderer.render([row("2+2=", "4")])
    assert (TOKENIZER.decode(tokens.prompt), TOKENIZER.decode(tokens.answer)) == ("2+2=", "4<|eos|>")
    assert renderer.stop_ids == tokens.answer[-1:]


def test_a_long_row_is_named_and_never_cut():
    with pytest.raises(InputError, match=r"1 of 2 rows are longer than 32 tokens: d.json, row 1 has 60.*--max_length"):
        training_columns([row("a", "b"), row("x" * 50, "y")], Renderer(TOKENIZER), 32)


def test_the_limit_on_new_tokens_is_generous_and_clamped_to_the_context():
    exam = make_exam([row("a", "z" * 29), row("x" * 70, "b")], Renderer(TOKENIZER), 100, None)
    assert exam.limits == [60, 100 - len(exam.prompts[1])]


def test_an_answer_that_the_template_would_take_apart_is_refused():
    template = next(path for path in TEMPLATES if path.stem == "qwen3").read_text()
    renderer = Renderer(tiny.tokenizer(template, ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]))
    with pytest.raises(InputError, match="row 1: the chat template takes this answer apart"):
        renderer.render([row("Capital of Peru?", "<think>\nhmm\n</think>\n\nLima")])
