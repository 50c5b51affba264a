import json

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft.data.rows import Row
from sft.data.splits import hold_out, load_rows
from sft.errors import InputError
from sft.settings import DataSettings

ROWS = [{"id": f"r{n}", "prompt": f"q{n}\u2028é", "res": f"a{n}"} for n in range(20)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.fixture
def load(tmp_path):
    def load(content, name="d.json", **flags):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        sides = load_rows(DataSettings(dataset=tmp_path / name, **flags))
        return [
            [(row.id, row.prompt[-1]["content"], row.answer) for row in side]
            for side in (sides.training, sides.evaluation)
        ]

    return load


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(ROWS, indent=2),
        json.dumps({row["id"]: {"prompt": row["prompt"], "res": row["res"]} for row in ROWS}),
        json.dumps({"train": ROWS}),
        json.dumps([{key.title() + " ": value for key, value in row.items()} for row in ROWS]),
        "\n".join(LINES),
        "\ufeff\r\n" + "\r\n\r\n".join(LINES) + "\r\n",
    ],
)
def test_every_layout_gives_the_same_rows(load, content):
    train, held_out = load(json.dumps(ROWS))
    assert (len(train), len(held_out)) == (18, 2)
    assert sorted(train + held_out) == sorted(tuple(row.values()) for row in ROWS)
    assert load(content) == [train, held_out]


def test_the_test_split_is_preferred_and_then_validation(load):
    assert load(json.dumps({"train": ROWS[:5], "validation": ROWS[5:8], "test": ROWS[8:9]}))[1][0][0] == "r8"
    assert load(json.dumps({"Train": ROWS[:5], "dev": ROWS[5:8]}))[1][0][0] == "r5"


@pytest.mark.parametrize(("splits", "count"), [(["test", "validation"], 3), (["validation"], 4), ([], 1)])
def test_a_hub_dataset_gives_its_test_split_else_validation_else_a_tenth(monkeypatch, splits, count):
    parts = {"train": ROWS[:10], "test": ROWS[10:13], "validation": ROWS[13:17]}
    hub = {"owner/name": {name: datasets.Dataset.from_list(parts[name]) for name in ["train", *splits]}}
    monkeypatch.setattr(datasets, "load_dataset", hub.__getitem__)
    assert len(load_rows(DataSettings(dataset="owner/name")).evaluation) == count


def test_answers_that_are_not_text_keep_their_spelling(load):
    rows = '[{"id":1,"prompt":"a","res":"007"},{"id":"b2","prompt":"b","res":7},{"prompt":"c","res":1.50},'
    rows += '{"prompt":"d","res":{"é":[true,1.50,1e3]}},{"prompt":"e","res":0}]'
    _, held_out = load(f'{{"train":{rows},"test":{rows}}}')
    assert [(key, answer) for key, _, answer in held_out] == [
        ("1", "007"),
        ("b2", "7"),
        ("3", "1.50"),
        ("4", '{"é": [true, 1.50, 1e3]}'),
        ("5", "0"),
    ]


def test_eval_rows_samples_and_does_not_take_the_head(load):
    _, sample = load(json.dumps({"train": ROWS[:1], "test": ROWS[1:]}), eval_rows=5)
    assert len(sample) == 5
    assert [key for key, _, _ in sample] != [f"r{n}" for n in range(1, 6)]


def test_overlap_and_unused_splits_are_reported(load, caplog):
    load(json.dumps({"train": ROWS, "test": ROWS[:2], "extra": ROWS[:3]}))
    assert "2 of 2 evaluation prompts are also trained on" in caplog.text
    assert "'extra' (3 rows) is not used" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"prompt":"a","answer":"b"}]', r"d.json, row 1 has no 'res'.*'answer'.*--res_key"),
        (f'{LINES[0]}\n\n{{"prompt":"a","res":null}}', "d.json, line 3: 'res' is empty"),
        (f'{LINES[0]}\n{{"prompt":"a","res":NaN}}', "line 2: 'res' is empty"),
        (f'{LINES[0]}\n{{"prompt":"a",', "d.json, line 2, column .*not valid JSON"),
        ('{"a":{"prompt":"a","res":"b"},"a":{"prompt":"c","res":"d"}}', "'a' is in one object twice"),
        ('["text"]', "row 1 is not an object"),
        ('[{"prompt":"\\ud83d","res":"b"}]', "row 1 holds half of a character"),
        ('[{"prompt":[{"role":"user","content":"a"}],"res":"b"}]', "chat messages"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "no training rows"),
        (" \n", "is empty"),
        (LINES[0], "one distinct prompt"),
        (json.dumps(ROWS).encode("utf-16"), "Save it as UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_rows_are_named(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(0, 30), min_size=2).filter(lambda prompts: len(set(prompts)) > 1), st.integers(0, 99))
def test_a_split_loses_no_row_and_shares_no_prompt(prompts, seed):
    rows = [Row(str(n), "", [{"role": "user", "content": str(prompt)}], "a") for n, prompt in enumerate(prompts)]
    train, held_out = hold_out(rows, seed)
    assert train and held_out
    assert sorted(train + held_out, key=lambda row: int(row.id)) == rows
    assert not {str(row.prompt) for row in train} & {str(row.prompt) for row in held_out}
    assert hold_out(rows, seed) == (train, held_out)


def test_at_most_2000_rows_are_held_out():
    rows = [Row(str(n), "", [{"content": n}], "a") for n in range(25_000)]
    assert len(hold_out(rows, 0)[1]) == 2000


def test_named_sets_are_sampled_one_by_one_and_keep_their_columns(tmp_path):
    path = tmp_path / "d.json"
    path.write_text(json.dumps([row | {"weight": 1.5} for row in ROWS]))
    for sets in (f"a={path}, b={path}", {"a": path, "b": path}):
        rows = load_rows(DataSettings(dataset=path, eval_dataset=sets, eval_rows=2)).evaluation
        assert [row.set for row in rows] == ["a", "a", "b", "b"]
        assert rows[0].columns == ROWS[int(rows[0].id[1:])] | {"weight": 1.5}
