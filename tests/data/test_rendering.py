from datetime import datetime
from pathlib import Path

import pytest
import trl
from hypothesis import given, settings
from hypothesis import strategies as st
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from sft.data.chat.renderer import Renderer
from sft.data.dataset import tokenize
from sft.data.rows import ChatFeatures, Row
from sft.data.splits import Splits
from sft.data.tokens import IGNORE_INDEX, tokenize_rows
from sft.errors import InputError
from tests.support import tiny
from tests.support.jobs import eval_suite_of, prompts, references


def trl_template(name):
    return (Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja").read_text()


TOKENIZER = tiny.tokenizer()
SYSTEM = {"role": "system", "content": "Be brief"}
QWEN3 = trl_template("qwen3")
QWEN3_CONTROLS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]


def row(prompt, answer):
    return Row("1", "d.json, row 1", [{"role": "user", "content": prompt}], answer)


def training_columns(rows, renderer, max_length):
    tokenized = tokenize(Splits(rows, []), renderer, max_length, cut=False)
    tokenized.bad_rows.apply_policy("refuse")
    return tokenized.dataset.to_dict()


def test_the_end_token_has_loss_even_if_it_is_also_the_pad_token():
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


def test_a_model_without_a_template_learns_its_end_token():
    renderer = Renderer(tiny.tokenizer(template=None))
    (tokens,) = renderer.render([row("2+2=", "4")])
    assert (TOKENIZER.decode(tokens.prompt), TOKENIZER.decode(tokens.answer)) == ("2+2=", "4<|eos|>")
    assert renderer.stop_token_ids == tokens.answer[-1:]


def test_a_long_row_is_named_and_never_cut():
    with pytest.raises(
        InputError, match=r"1 of the training rows .* than 32 tokens: d.json, row 1 has 60.*--max_length"
    ):
        training_columns([row("a", "b"), row("x" * 50, "y")], Renderer(TOKENIZER), 32)


def test_the_limit_on_new_tokens_is_generous_and_clamped_to_the_context():
    eval_suite = eval_suite_of([row("a", "z" * 29), row("x" * 70, "b")], Renderer(TOKENIZER), 100)
    assert [request.params.max_tokens for request in eval_suite.requests] == [60, 100 - len(prompts(eval_suite)[1])]


def chat(*texts, **last):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return Row("1", "d.json, row 1", turns[:-1], texts[-1], reply=turns[-1] | last)


def with_loss(tokenized, renderer):
    return [
        renderer.detokenize([label for label in sequence.labels if label != IGNORE_INDEX])
        for sequence in tokenized.sequences
    ]


def test_an_empty_think_block_is_part_of_the_prompt_and_not_of_the_reference():
    renderer = Renderer(tiny.tokenizer(QWEN3, QWEN3_CONTROLS))
    rows = [row("Capital of Peru?", "Lima")]
    eval_suite, (trained,) = eval_suite_of(rows, renderer, 99), training_columns(rows, renderer, 99)["input_ids"]
    assert renderer.detokenize(prompts(eval_suite)[0]).endswith("assistant\n<think>\n\n</think>\n\n")
    assert renderer.detokenize(trained) == renderer.detokenize(prompts(eval_suite)[0]) + "Lima<|im_end|>"
    assert references(eval_suite) == ["Lima"]


@pytest.mark.parametrize("native", [True, False])
def test_reasoning_has_loss_and_does_not_change_the_prompt(native):
    renderer = Renderer(
        tiny.tokenizer(QWEN3, QWEN3_CONTROLS) if native else TOKENIZER, features=ChatFeatures(reasoning=True)
    )
    reasoned, plain = renderer.render([chat("Peru?", "Lima", reasoning_content="Hmm"), chat("Peru?", "Lima")])
    assert reasoned.prompt == plain.prompt
    assert renderer.detokenize(reasoned.answer[:-1]) == "<think>\nHmm\n</think>\n\nLima"
    assert renderer.decode(plain.answer) == "Lima"
    assert renderer.decode(reasoned.answer[:-6]).startswith("<think>")


def test_turns_share_a_sequence_unless_the_template_rewrites_them():
    conversation = chat("a", "one", "b", "two")
    for tokenizer, expected in [
        (TOKENIZER, ["one<|end|>two<|end|>"]),
        (tiny.tokenizer(template=None), ["one<|eos|>two<|eos|>"]),
        (tiny.tokenizer(QWEN3, QWEN3_CONTROLS), ["one<|im_end|>", "two<|im_end|>"]),
    ]:
        (tokenized,) = tokenize_rows([conversation], Renderer(tokenizer), 99, cut=False)
        assert with_loss(tokenized, Renderer(tokenizer)) == expected


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.text("ab \n", min_size=1), st.booleans()), min_size=1, max_size=5), st.integers(5, 80))
def test_every_weighted_answer_has_loss_once_and_truncation_keeps_a_prefix(answers, max_length):
    renderer, conversation = Renderer(TOKENIZER), chat(*(text for answer, _ in answers for text in ("q", answer)))
    for turn, (_, weighted) in zip(conversation.prompt[1::2], answers, strict=False):
        turn["weight"] = int(weighted)
    expected = "".join(f"{text}<|end|>" for text, weighted in [*answers[:-1], (answers[-1][0], True)] if weighted)
    (whole,) = tokenize_rows([conversation], renderer, 9999, cut=False)
    assert "".join(with_loss(whole, renderer)) == expected
    (cut,) = tokenize_rows([conversation], renderer, max_length, cut=True)
    kept = "".join(with_loss(cut, renderer))
    assert expected.startswith(kept)
    assert (cut.error is None) == (kept == expected)
    assert all(len(sequence.tokens) == len(sequence.labels) <= max_length for sequence in cut.sequences)


def test_a_row_is_refused_if_the_template_leaves_out_part_of_it():
    calls = [{"type": "function", "function": {"name": name, "arguments": {}}} for name in ("first", "second")]
    one_call = trl_template("gptoss")
    renderer = Renderer(tiny.tokenizer(one_call, ["<|return|>", "<|call|>"]), features=ChatFeatures(tools=True))
    with pytest.raises(InputError, match=r"row 1 is refused by it .it leaves out an answer's call to 'second'"):
        renderer.render([chat("Go", "", tool_calls=calls)])
    first_only = tiny.TEMPLATE.replace(
        "in messages", "in messages if message.role != 'system' or message == messages[0]"
    )
    later = Row("1", "d.json, row 1", [*chat("a", "b").turns, SYSTEM, *row("c", "d").prompt], "d")
    with pytest.raises(InputError, match=r"row 1 is refused by it .it takes a system prompt only as the first turn"):
        Renderer(tiny.tokenizer(first_only)).render([later])


@pytest.mark.parametrize("tools", [False, True])
@pytest.mark.parametrize(
    "template",
    [trl_template("gemma"), tiny.TEMPLATE.replace("in messages", "in messages if message.role != 'system'")],
    ids=["raises", "skips"],
)
def test_a_system_prompt_that_the_template_does_not_take_leads_the_first_question(caplog, template, tools):
    caplog.set_level("INFO")
    tokenizer = tiny.tokenizer(template, ["<start_of_turn>", "<end_of_turn>"], bos_token="<bos>")
    renderer = Renderer(tokenizer, features=ChatFeatures(tools=tools))
    expected = renderer.render([chat("Be brief\n\na", "b", "c", "d"), chat("Be brief", "d")])
    assert not caplog.records
    prompts = [[SYSTEM, *chat("a", "b", "c", "d").prompt], [SYSTEM]]
    assert renderer.render([Row("1", "d.json, row 1", prompt, "d") for prompt in prompts]) == expected
    assert caplog.text.count("leads the first question") == 1
    served = tokenizer.apply_chat_template(
        prompts[0], chat_template=renderer.serving_template(), add_generation_prompt=True, tokenize=False
    )
    assert served == renderer.detokenize(expected[0].prompt)


def test_a_template_that_prints_the_date_is_given_the_one_that_is_asked_for():
    renderer = Renderer(tiny.tokenizer("{{ strftime_now('%d %b %Y') }}" + tiny.TEMPLATE), date=datetime(2024, 3, 1))
    assert renderer.detokenize(renderer.render([row("a", "b")])[0].prompt).startswith("01 Mar 2024")
