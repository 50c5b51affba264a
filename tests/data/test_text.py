import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft.data import text
from sft.data.chat.renderer import Renderer
from sft.data.rows import Row
from sft.data.splits import load_rows
from sft.data.tokens import IGNORE_INDEX, tokenize_rows
from sft.errors import InputError
from sft.settings import DataSettings, resolve
from tests.support import tiny
from tests.support.jobs import prepare

QUICK = settings(max_examples=80, derandomize=True, deadline=None)
RENDERER = Renderer(tiny.tokenizer())
BOOK = "".join(f"Line {n}: the colour of the sky is blue.\n" for n in range(200))


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows_of(**flags):
    return load_rows(resolve(DataSettings, flags))


def write(name, rows):
    Path(name).write_text("\n".join(map(json.dumps, rows)))
    return name


@QUICK
@given(st.integers(1, 60), st.integers(2, 12), st.sampled_from([None, 0]))
def test_windows_predict_every_token_after_the_first_exactly_once(size, length, bos):
    windows = list(text.windows(range(size), length, bos))
    assert [token for window in windows for token in window[1:]] == list(range(1, size))
    assert all(2 <= len(window) <= length for window in windows)
    assert all(window[0] == (window[1] - 1 if bos is None else bos) for window in windows)


@QUICK
@given(st.lists(st.text("ab é\n", min_size=1, max_size=40), min_size=1, max_size=4), st.integers(2, 16), st.booleans())
def test_a_long_document_is_split_and_all_of_it_carries_loss(documents, max_length, cut):
    rows = [Row("1", "here", [], document) for document in documents]
    for document, result in zip(documents, tokenize_rows(rows, RENDERER, max_length, cut), strict=True):
        labelled = [token for sequence in result.sequences for token in sequence.labels if token != IGNORE_INDEX]
        assert (RENDERER.detokenize(labelled), result.error) == (f"{document}<|eos|>", None)
        assert max(len(sequence.tokens) for sequence in result.sequences) <= max_length


def test_a_model_that_takes_a_bos_token_gets_one_before_every_window_and_no_token_twice():
    tokenizer = tiny.tokenizer(bos_token="<|start|>", add_bos_token=True)
    rows = [
        Row("1", "here", [], document) for document in ("sky blue grass green", "<|start|>sky blue grass green<|eos|>")
    ]
    plain, marked = tokenize_rows(rows, Renderer(tokenizer), 3, False)
    assert plain == marked
    assert len(plain.sequences) > 1
    assert {sequence.tokens.count(tokenizer.bos_token_id) for sequence in plain.sequences} == {1}


def test_a_text_column_is_a_prompt_unless_it_is_named(caplog):
    write("rows.jsonl", [{"Text": f"sky {n}", "label": "blue"} for n in range(30)])
    assert rows_of(dataset="rows.jsonl").training[0].answer == "blue"
    splits = rows_of(dataset="rows.jsonl", text_key="text")
    assert {row.answer for row in [*splits.training, *splits.evaluation]} == {f"sky {n}" for n in range(30)}
    assert (len(splits.evaluation), splits.evaluation[0].columns) == (3, {"label": "blue"})
    assert "also trained on" not in caplog.text


def test_a_lone_text_column_is_refused_with_the_flag_that_reads_it():
    with pytest.raises(InputError, match="--text_key for plain text"):
        rows_of(dataset=write("rows.jsonl", [{"text": "sky"}]))


def test_a_repeated_document_stays_on_one_side_and_one_that_is_trained_on_is_warned_of(caplog):
    splits = rows_of(dataset=write("rows.jsonl", [{"text": f"sky {n % 15}"} for n in range(60)]), text_key="text")
    assert not {row.answer for row in splits.training} & {row.answer for row in splits.evaluation}
    rows_of(dataset="rows.jsonl", text_key="text", eval_dataset=write("e.jsonl", [{"text": "Sky 1"}, {"text": "new"}]))
    assert "1 of 2 evaluation prompts are also trained on" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("book.txt", BOOK.encode(), {}),
        ("BOOK.TXT", b"\xef\xbb\xbf" + BOOK.replace("\n", "\r\n").encode(), {}),
        ("book.txt.gz", gzip.compress(BOOK.encode()), {}),
        ("book.txt", BOOK.encode("utf-16"), {"encoding": "utf-16", "res_key": "res"}),
    ],
)
def test_a_text_file_is_one_document_whose_end_is_held_out(name, content, flags):
    Path(name).write_bytes(content)
    splits = rows_of(dataset=name, **flags)
    (start,), (end,) = splits.training, splits.evaluation
    assert (start.answer + end.answer, start.continues, end.continues) == (BOOK, True, False)
    assert end.answer.startswith("Line 180")


def test_a_large_text_file_becomes_rows_that_know_their_line_and_only_the_last_ends(monkeypatch):
    monkeypatch.setattr(text, "_CHARS_PER_ROW", 500)
    Path("book.txt").write_text(BOOK + "x" * 1200)
    rows = list(text.read_text_file(Path("book.txt"), None))
    assert "".join(row.answer for row in rows) == BOOK + "x" * 1200
    assert [row.continues for row in rows] == [True] * (len(rows) - 1) + [False]
    assert rows[1].answer.startswith(f"Line {int(rows[1].location.rpartition(' ')[2]) - 1}:")
    assert max(len(row.answer) for row in rows) <= 500


def test_a_document_that_is_too_short_to_give_its_end_is_trained_on_whole():
    splits = rows_of(dataset=write("rows.jsonl", [{"text": BOOK}, {"text": "End"}]), text_key="text")
    assert splits.training[0].answer + splits.evaluation[0].answer == BOOK
    assert (splits.training[1].answer, splits.training[1].continues, len(splits.evaluation)) == ("End", False, 1)


def test_a_folder_does_not_give_its_text_files():
    Path("data").mkdir()
    Path("data/README.txt").write_text(BOOK)
    write("data/train.jsonl", [{"prompt": f"sky {n}", "res": "blue"} for n in range(10)])
    assert not any(row.is_text for row in rows_of(dataset="data").training)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "a.txt has no training rows"),
        ("a.txt", b"a", "too short to hold out"),
        ("a.txt", b"sky\n\xe9\n", "a.txt, line 2 is not UTF-8"),
        ("a.jsonl", b'{"body": "sky"}', "line 1 has no 'text'. Its columns are: 'body'"),
        ("a.jsonl", b'{"text": "sky"}\n{"text": " "}', "have no text: a.jsonl, line 2"),
        ("a.jsonl", b'{"text": ["sky"]}', "line 1 has a list"),
    ],
)
def test_bad_text_is_refused_by_file_and_row(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        rows_of(dataset=name, text_key="text")


def test_a_missing_text_file_is_not_taken_for_a_dataset_on_the_hub():
    with pytest.raises(InputError, match="There is no file"):
        rows_of(dataset="books/a.txt")


def test_a_long_evaluation_document_is_scored_whole_and_needs_no_engine(model_dir):
    Path("book.txt").write_text(BOOK)
    Path("other.txt").write_text(BOOK.upper())
    job = prepare(model=model_dir, dataset="book.txt", eval_dataset="other.txt", max_length=64, engine="docker")
    scored = job.eval_suite
    assert (job.launcher, scored.requests, int(job.training.lengths.max())) == (None, [], 64)
    tokens = [*scored.tokens[0].prompt, *(token for part in scored.tokens for token in part.answer)]
    assert scored.renderer.detokenize(tokens) == f"{BOOK.upper()}<|eos|>"
    assert [row.id for row in scored.rows[:2]] == ["1:1", "1:2"]
