import json

import pytest

from tests.support import tiny


@pytest.fixture
def test_rows(tmp_path):
    """Longer than any evaluation prompt, so the engine has to be sized for it."""
    (tmp_path / "kept.json").write_text(json.dumps([{"prompt": "the " * 100 + "colour of sky", "res": "kept apart"}]))
    return tmp_path / "kept.json"


def scoring(calls, fails=()):
    """Step 2 beats step 4. `calls` counts the test set's scorings, and first its trial."""

    def score(predictions, references):
        if references != ["kept apart"]:
            return {"final": {2: 0.9}.get(len(seen.append(0) or seen) - 1, 0.1)}
        calls.append(predictions)
        if len(calls) in fails:
            raise RuntimeError("down")
        return {"final": 0.25}

    seen = []
    return score


@pytest.mark.parametrize("lora", [None, 4])
def test_the_best_step_answers_it_once_on_the_running_engine(job, mock_vllm, test_rows, lora):
    calls = []
    result = job(scoring(calls), test_dataset=test_rows, engine="process", lora=lora)
    saved = json.loads((result["output_dir"] / "test.json").read_text())
    assert (result["best_step"], saved["step"], saved["metrics"]) == (2, 2, {"final": 0.25})
    assert saved["checksum"] == tiny.evaluation(result["output_dir"], 2)["checksum"]
    assert (result["test_metrics"], len(calls), len(mock_vllm.journal("start"))) == ({"final": 0.25}, 2, 1)
    job(scoring(calls), test_dataset=test_rows, engine="process", lora=lora)
    assert (len(calls), len(mock_vllm.journal("start"))) == (3, 1)


def test_a_failed_test_has_no_score_and_the_same_command_makes_it_up(job, test_rows):
    calls = []
    assert job(scoring(calls, fails=[2]), test_dataset=test_rows)["test_metrics"] is None
    result = job(scoring(calls), test_dataset=test_rows)
    assert (result["best_step"], result["test_metrics"]) == (2, {"final": 0.25})
    assert tiny.same_weights(*(tiny.saved_weights(result["output_dir"] / name) for name in ("best", "checkpoint-2")))
