import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft.data.mix import Mix, MixedFile, apportion
from sft.errors import InputError
from sft.training.inspect import describe_job
from tests.support.jobs import prepare

QUICK = settings(max_examples=60, derandomize=True, deadline=None)


@QUICK
@given(st.integers(1, 5000), st.lists(st.floats(1e-300, 1e308), min_size=1, max_size=6))
def test_the_shares_add_up_and_none_is_a_whole_row_off(total, weights):
    counts, scaled = apportion(total, weights), np.array(weights) / max(weights)
    assert sum(counts) == total
    assert np.abs(counts - total * scaled / scaled.sum()).max() < 1


@QUICK
@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 70)), min_size=2, max_size=4), st.integers(0, 2**32 - 1))
def test_each_epoch_has_its_shares_and_no_row_comes_again_before_the_others_have(shapes, seed):
    starts = np.cumsum([0, *(size for size, _ in shapes)])
    files = [MixedFile("", n, range(start, start + n), n, q) for start, (n, q) in zip(starts, shapes, strict=False)]
    mix, seen = Mix(files, seed), Counter()
    for epoch in range(4):
        order = mix.epoch(epoch).tolist()
        assert order == Mix(files, seed).epoch(epoch).tolist()
        seen.update(order)
        for file in files:
            assert sum(index in file.sequences for index in order) == file.per_epoch
            times = [seen[index] for index in file.sequences]
            assert max(times) - min(times) <= 1


@pytest.fixture
def mixed(model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": f"colour {n}", "res": "no", "slots": "blue"} for n in range(20)]
    (tmp_path / "slots.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "general.csv").write_text(
        "question;answer\n" + "".join(f"ping {n};four and a half\n" for n in range(60))
    )

    def run(*changes, **flags):
        blocks = [{"path": "slots.jsonl", "res_key": "slots", "system": "yes"}, {"path": "general.csv"}]
        blocks = [block | change for block, change in zip(blocks, changes or [{}, {}], strict=True)]
        return prepare(model=model_dir, dataset=blocks, **flags)

    return run


def test_each_file_is_read_in_its_own_way_and_holds_out_its_own_rows(mixed):
    job = mixed({"weight": 3}, {})
    splits = job.inputs.splits
    assert Counter((row.set, row.answer, row.prompt[0]["content"] == "yes") for row in splits.evaluation) == {
        ("slots", "blue", True): 2,
        ("general", "four and a half", False): 6,
    }
    seen = Counter(
        splits.training[int(job.training.row_indices[index])].prompt[-1]["content"] for index in job.row_sampler
    )
    assert {count for prompt, count in seen.items() if prompt.startswith("colour")} == {3}
    assert seen.total() == 72
    assert not seen.keys() & {row.prompt[-1]["content"] for row in splits.evaluation}
    assert splits.fingerprint == mixed().inputs.splits.fingerprint


def test_without_weights_every_row_comes_once(mixed):
    job = mixed()
    assert (job.row_sampler, len(job.training.dataset)) == (None, 72)


def test_inspect_shows_each_files_shares_and_how_often_it_is_seen(mixed):
    job = mixed({"weight": 3}, {"weight": 1}, epochs=2)
    short, long = (len(job.eval_suite.sets[n].tokens[0].answer) for n in (0, 1))
    share = 3 * short / (3 * short + long)
    assert [line.split("; ") for line in describe_job(job, False) if "of the rows" in line] == [
        [
            "  slots.jsonl: 18 rows",
            f"75.0% of the rows and {share:.1%} of the trained tokens",
            "each is seen 6 times on average.",
        ],
        [
            "  general.csv: 54 rows",
            f"25.0% of the rows and {1 - share:.1%} of the trained tokens",
            "each is seen 0.667 times on average.",
        ],
    ]


def test_packing_picks_the_rows_once_and_says_which_are_never_seen(mixed):
    job = mixed({"weight": 3}, {}, trainer={"packing": True})
    files = Counter(job.location(index).partition(",")[0] for index in range(len(job.training.dataset)))
    assert (job.row_sampler, files) == (None, {"slots.jsonl": 54, "general.csv": 18})
    assert "and 36 never" in job.describe_mix()[1]


def test_a_file_that_gives_no_rows_is_refused(mixed, tmp_path):
    with pytest.raises(InputError, match=r"weight of general\.csv gives it no row"):
        mixed({"weight": 1e6}, {})
    with pytest.raises(InputError, match=r"No training rows are left in slots\.jsonl"):
        mixed({"system": "yes " * 50}, {}, max_length=40, bad_rows="drop")
    (tmp_path / "general.csv").write_text("question;answer\n")
    with pytest.raises(InputError, match=r"general\.csv has no"):
        mixed()


def test_a_bad_row_is_named_by_its_own_file_and_line(mixed, tmp_path):
    with (tmp_path / "general.csv").open("a") as file:
        file.write("ping;<|end|>\n")
    with pytest.raises(InputError, match=r"general.csv, \w+ 62 holds"):
        mixed(eval_dataset="slots.jsonl")
