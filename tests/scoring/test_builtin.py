import json
from fractions import Fraction
from pathlib import Path

import pytest
import sacrebleu
import trl
from hypothesis import given, settings
from hypothesis import strategies as st

from sft.scoring.builtin import BUILT_IN
from sft.scoring.builtin.numbers import final_number
from sft.scoring.scorer import Scorer
from tests.support import tiny

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)
CALL = {"name": "set_light", "arguments": {"room": "a, b: {c}", "level": 5, "code": "7", "on": True}}
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


def score(name, predictions, references):
    return Scorer(BUILT_IN[name], "final").score(predictions, references)


@pytest.mark.parametrize(
    ("name", "prediction", "reference", "expected"),
    [
        ("exact", " a\n", "a", 1),
        ("exact", "A", "a", 0),
        ("exact", "1.0", "1", 0),
        ("contains", "It is  new\nYork.", "New York", 1),
        ("contains", "I do not know", "no", 0),
        ("contains", "42 or 4.5 or 1,4", "4", 0),
        ("contains", "It is 4.", "4", 1),
        ("contains", "首都是北京市", "北京", 1),
        ("f1", "The cat, the hat", "the hat", 2 / 3),
        ("f1", "北京", "南京", 0.5),
        ("f1", "", "?", 0),
        ("number", "3 then $1,200.00.", "so 5\n#### 1200", 1),
        ("number", "none", "0", 0),
        ("math", r"So it is \boxed{\frac{2}{4}}.", "0.5", 1),
        ("math", r"\boxed{\sqrt{12}}", r"2\sqrt{3}", 1),
        ("math", "2", r"2\sqrt{3}", 0),
        ("math", "The answer is $(x+1)^2$", "x^2 + 2x + 1", 1),
        ("math", "She has 18 left.", "She had 20.\n#### 18", 1),
        ("math", "", "1", 0),
        ("choice", "b", "B", 1),
        ("choice", "(B) because A is wrong", "B", 1),
        ("choice", "A good guess is B", "B", 1),
        ("choice", "Not A. The answer is **C**.", "C", 1),
        ("choice", r"A fails, so \boxed{D}", "D", 1),
        ("choice", "A or B", "A", 0),
        ("choice", "(A) or (B)", "A", 0),
        ("choice", "A) red\nB) blue\nC) green", "A", 0),
        ("json", '```json\n{"b": [1.0], "a": "x"}\n```', '{"a": "x", "b": [1]}', 1),
        ("json", '{"a": 1, "c": 3}', '{"a": 1, "b": 2}', 1 / 3),
        ("json", '{"a": true, "b": "2"}', '{"a": 1, "b": 2}', 0),
        ("json", '{"a": 1} Hope that helps!', '{"a": 1}', 0),
        ("json", "[]", "{}", 0),
        ("json", "[" * 100_000, "[]", 0),
        ("rouge", "кот спит дома", "кот дома", 0.8),
        ("tool_call", "It is sunny.", "Sunny, I think.", 1),
        ("tool_call", json.dumps(CALL), "Sunny.", 0),
        ("tool_call", json.dumps([CALL, CALL]), json.dumps([CALL]), 0),
        ("tool_call", json.dumps([CALL, CALL | {"name": "b"}]), json.dumps([CALL | {"name": "b"}, CALL]), 1),
        ("tool_call", json.dumps(CALL).replace('"7"', "7"), json.dumps([CALL]), 0),
        ("tool_call", json.dumps(CALL)[:-1], json.dumps([CALL]), 0),
        ("tool_call", '<tool_call>{"name": "f", "argu', "Sunny.", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_one_answer(name, prediction, reference, expected):
    assert score(name, [prediction], [reference])["final"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-$1,234.50", "-1234.5"),
        ("It costs €-5.", "-5"),
        ("\u22127 degrees", "-7"),
        ("pages 3-5", "5"),
        ("1,2,3", "3"),
        ("12,3456", "3456"),
        ("about .5", "1/2"),
        ("3/4 of it", "3/4"),
        ("2.5e3", "2500"),
        ("50%", "50"),
        ("#### 18 (for 2 days)\nQuestion 2", "18"),
        (r"\boxed{\$1{,}000} in 3 steps", "1000"),
        (r"\boxed{-\frac{1}{2}}", "-1/2"),
        (r"7, or \boxed{none}", None),
        ("9" * 5000, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_final_number(text, value):
    assert final_number(text) == (value and Fraction(value))


@quick
@given(
    st.decimals(-(10**12), 10**12, places=2), st.sampled_from(["{}", "{:,}", "${:,}.", "9 #### {}", "\\boxed{{{}}} 9"])
)
def test_a_number_is_read_back_however_it_is_written(value, form):
    assert final_number("From 12 we get " + form.format(value)) == Fraction(value)


def test_a_label_is_picked_only_if_no_other_is_named():
    references = ["good", "very good", "bad", "bad"]
    predictions = ["Good.", "I find it very good", "good or bad", "Not good. Answer: bad"]
    assert BUILT_IN["choice"](predictions, references) == {"final": [1, 1, 0, 1], "valid": [1, 1, 0, 1]}


@quick
@given(VALUES, VALUES)
def test_json_has_full_marks_exactly_for_the_same_value(first, second):
    texts = [json.dumps(value, sort_keys=True) for value in (first, second)]
    assert score("json", [json.dumps(first, indent=1)], texts[:1]) == {"final": 1, "valid": 1, "exact": 1}
    assert score("json", texts[:1], texts[1:])["exact"] == (texts[0] == texts[1])


@pytest.mark.parametrize("name", sorted(BUILT_IN.keys() - {"math"}))
@quick
@given(
    st.lists(st.sampled_from([*'{}[]()":,.-/$\\e01A \n', "\\boxed{", "####", '{"name":', "<function=f>"]) | st.text())
)
def test_no_answer_makes_a_scorer_fail(name, pieces):
    assert 0 <= score(name, ["".join(pieces)], ["[1]"])["final"] <= 1


@pytest.mark.parametrize("name", ["bleu", "chrf"])
def test_corpus_scores_are_sacrebleus(name):
    predictions = ["the cat sat on the mat today", "a dog", "it rains a lot in the north of Spain"]
    references = ["the cat sat on the mat", "a dog barks at night", "it rains a lot in northern Spain"]
    theirs = getattr(sacrebleu, f"corpus_{name}")(predictions, [references]).score
    assert 100 * score(name, predictions, references)["final"] == pytest.approx(theirs)


@pytest.mark.parametrize(
    "family",
    [
        "qwen2_5",
        "qwen3",
        "qwen3_6",
        "llama3_1",
        "glm4moe",
        "gptoss",
        "gemma4",
        "olmo3_instruct",
        "muse_spark",
        "deepseekv3",
    ],
)
def test_a_call_is_read_as_each_familys_template_writes_it(family):
    template = (Path(trl.__file__).parent / "chat_templates" / f"{family}.jinja").read_text()
    call = CALL | {"arguments": json.dumps(CALL["arguments"])} if family == "deepseekv3" else CALL
    turns = [
        {"role": "user", "content": "QUESTION"},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
    ]
    answer = (
        tiny.tokenizer(template, bos_token="<|eos|>").apply_chat_template(turns, tokenize=False).split("QUESTION")[1]
    )
    assert score("tool_call", [answer], [json.dumps([CALL])]) == {"final": 1, "name": 1}
    assert score("tool_call", [answer.replace("5", "6")], [json.dumps([CALL])]) == {"final": 0, "name": 1}


@pytest.mark.parametrize(
    "answer", ['[TOOL_CALLS]f[ARGS]{"a": 1}', "[f(a=1)]", '{"name": "f", "arguments": "{\\"a\\": 1}"}']
)
def test_other_forms_of_a_call(answer):
    assert score("tool_call", [answer], ['[{"name": "f", "arguments": {"a": 1}}]'])["final"] == 1
