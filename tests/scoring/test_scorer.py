from pathlib import Path

import numpy as np
import pytest

from sft.errors import InputError, ScorerError
from sft.scoring.loading import load_score_function
from sft.scoring.scorer import Scorer


def test_exact_ignores_only_the_white_space_around_an_answer():
    assert load_score_function("exact")([" a\n", "A", "a b", "1.0"], ["a", "a", "a  b", "1"]) == {"final": 0.25}


def test_the_example_scorer_compares_last_numbers():
    score = load_score_function(f"{Path(__file__).parents[2]}/examples/last_number.py:score")
    assert score(["3 then 1,200.", "none"], ["#### 1200", "#### 4"]) == {"final": 0.5, "has_a_number": 0.5}


def test_a_scorer_imports_its_neighbours_and_may_share_a_librarys_name(tmp_path):
    (tmp_path / "neighbour_of_scorer.py").write_text("VALUE = 0.5")
    (tmp_path / "json.py").write_text("def f(p, r):\n import neighbour_of_scorer as n\n return {'final': n.VALUE}")
    assert load_score_function(f"{tmp_path}/json.py:f")([], []) == {"final": 0.5}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("gone.py:f", "no file"),
        ("s.py:scor", "Did you mean score"),
        ("s.py", "file.py:function"),
        ("bad.py:f", "nowhere"),
    ],
)
def test_a_missing_scorer_is_named(tmp_path, monkeypatch, spec, message):
    monkeypatch.chdir(tmp_path)
    Path("s.py").write_text("def score(p, r): ...")
    Path("bad.py").write_text("import nowhere")
    with pytest.raises(InputError, match=message):
        load_score_function(spec)


@pytest.mark.parametrize("result", [0.5, None, {"final": float("nan")}, {"final": "1"}, {"final": 1, "x": None}])
def test_only_finite_numbers_are_scores(result):
    with pytest.raises(ScorerError):
        Scorer(lambda predictions, references: result, "final").score(["a"], ["a"])


def test_numpy_numbers_are_scores_and_arguments_are_copies():
    predictions = ["a"]
    assert Scorer(lambda p, r: {"final": np.float32(len(p.pop()))}, "final").score(predictions, ["a"]) == {"final": 1}
    assert predictions == ["a"]
