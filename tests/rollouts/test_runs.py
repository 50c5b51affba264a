"""Whole runs of the tiny model on its own answers."""

import json
import logging
import signal
from itertools import count

import pytest

from sft.cli import run as command
from sft.errors import EngineError, InputError, TrainingError
from sft.run.folder import RunFolder
from sft.run.training_log import ROLLOUT_CURVES, read_steps
from tests.support import rewards, tiny
from tests.support.mock_judge import judging
from tests.support.ranks import Runs, assert_alike
from tests.support.rewards import letters

LETTERS = f"{rewards.__file__}:letters"


def constant(value):
    return lambda predictions, references: {"final": [value] * len(predictions)}


def failing_after(calls):
    """The first call is the trial."""
    left = iter(range(calls))

    def reward(predictions, references):
        if next(left, None) is None:
            raise ConnectionError("the sandbox is down")
        return letters(predictions, references)

    return reward


@pytest.fixture
def rl(job, steady_model):
    def run(score=None, **flags):
        defaults = {"model": steady_model, "objective": "grpo", "reward": letters, "rollouts": 4, "max_new_tokens": 4}
        return RunFolder(job(score, **defaults | flags)["output_dir"])

    return run


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["rejection", "grpo"])
@pytest.mark.parametrize(
    "flags", [{}, {"lora": 16, "learning_rate": 5e-3, "rollouts": 16}, {"fast_step": False}], ids=str
)
def test_rewards_alone_raise_the_held_out_score(rl, objective, flags):
    run = rl(letters, reward=None, objective=objective, max_steps=24, eval_steps=24, **flags)
    steps = read_steps(run.training_log)
    assert sum(step["reward"] for step in steps[-4:]) > 1.5 * sum(step["reward"] for step in steps[:4])
    assert run.evaluation(24).metrics["final"] > run.evaluation(0).metrics["final"] + 0.1
    assert set(ROLLOUT_CURVES) <= steps[0].keys()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{}, {"qlora": 4}], ids=str)
def test_one_swap_serves_several_steps_and_writes_no_checkpoint(rl, fake_engine, flags):
    run = rl(engine="process", max_steps=8, eval_steps=8, keep_checkpoints=9, rollout_temperature=0.7, **flags)
    steps = read_steps(run.training_log)
    assert [step["step"] for step in steps if "swap_seconds" in step] == [1, 5, 7]  # An epoch has six steps.
    assert fake_engine.calls.count("kv_cache") == 3 + 2
    assert run.checkpoints() == [8]
    assert max(step["logprob_gap"] for step in steps) < (0.1 if flags else 1e-3)


@pytest.mark.slow
def test_vllm_gives_the_trainers_log_probabilities(rl, either_vllm):
    run = rl(rollout_temperature=0.7, steps_per_generation=2, **either_vllm)
    assert max(step["logprob_gap"] for step in read_steps(run.training_log)) < 0.1
    assert run.has_best()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{}, {"stop": ["x"]}, {"choices": ["a", "b"]}, {"vllm": "--reasoning-parser qwen3"}])
def test_vllm_has_a_tokenizer_only_if_a_flag_needs_one(rl, mock_vllm, flags):
    assert rl(engine="process", max_steps=1, **flags).has_best()
    assert [("--skip-tokenizer-init" in start["argv"]) for start in mock_vllm.journal("start")] == [not flags]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{"beta": 0.1}, {"objective": "rejection"}, {"lora": 4, "beta": 0.1}], ids=str)
def test_a_reward_that_fails_stops_the_run_which_resumes_to_the_weights_of_an_unbroken_one(rl, tmp_path, flags):
    flags = flags | {"max_steps": 9, "eval_steps": 2, "steps_per_generation": 3}
    with pytest.raises(TrainingError, match=r"reward failed on the answers for step 4: it raised ConnectionError"):
        rl(reward=failing_after(2), **flags)
    assert len(json.loads((tmp_path / "run/checkpoint-2/rollouts.json").read_text())["steps"]) == 1
    assert [step["step"] for step in read_steps(tmp_path / "run/logs/training.jsonl")] == [1, 2, 3]
    resumed, unbroken = rl(reward=failing_after(99), **flags), rl(name="unbroken", **flags | {"eval_steps": 9})
    assert tiny.same_weights(*(tiny.saved_weights(run.checkpoint(9)) for run in (resumed, unbroken)))


@pytest.mark.slow
def test_a_signal_during_sampling_saves_the_step_before_it(rl, model_dir, tmp_path):
    def interrupted_at(call):
        calls = count()

        def reward(predictions, references):
            if next(calls) == call:
                signal.raise_signal(signal.SIGINT)
            return letters(predictions, references)

        return reward

    flags = {"model": model_dir, "max_steps": 8, "eval_steps": 8}  # That model takes the padded step.
    with pytest.raises(KeyboardInterrupt):
        rl(reward=interrupted_at(3), **flags)
    assert RunFolder(tmp_path / "run").checkpoints() == [6]
    resumed, unbroken = (rl(reward=interrupted_at(None), name=name, **flags) for name in ("run", "unbroken"))
    assert tiny.same_weights(*(tiny.saved_weights(run.checkpoint(8)) for run in (resumed, unbroken)))


@pytest.mark.slow
def test_a_model_with_dropout_trains_as_one_without_and_keeps_its_config(rl, model_dir):
    run, steady = rl(model=model_dir), rl(name="steady", fast_step=False)
    assert max(step["logprob_gap"] for step in read_steps(run.training_log)) < 1e-3
    assert tiny.same_weights(*(tiny.saved_weights(each.checkpoint(4)) for each in (run, steady)))
    assert json.loads((run.best / "config.json").read_text())["attention_dropout"] == 0.1


@pytest.mark.slow
def test_a_column_that_only_the_reward_reads_may_not_change_before_a_resume(rl, tmp_path):
    def write(first_limit):
        rows = [{"prompt": f"{n} colour", "res": "blue", "limit": 6 if n else first_limit} for n in range(9)]
        (tmp_path / "rows.json").write_text(json.dumps({"train": rows[:8], "test": rows[8:]}))
        return tmp_path / "rows.json"

    with pytest.raises(TrainingError):
        rl(reward=failing_after(2), dataset=write(6))
    with pytest.raises(InputError, match="the data changed"):
        rl(reward=failing_after(99), dataset=write(7))
    assert rl(reward=failing_after(99), dataset=write(6)).has_best()


@pytest.mark.slow
def test_answers_that_cannot_be_trusted_are_not_trained_on(rl, fake_engine, tmp_path):
    def score(predictions, references):
        if "kv_cache" in fake_engine.calls:
            fake_engine.failures += [EngineError("vLLM holds other weights")] * 3
        return {"final": 0}

    with pytest.raises(TrainingError, match="Step 1 has no answers that can be trusted: vLLM holds other weights"):
        rl(score, engine="process")
    assert not read_steps(tmp_path / "run/logs/training.jsonl")


@pytest.mark.slow
def test_fifty_steps_without_signal_are_a_success_only_at_the_top_reward(rl, tmp_path):
    flags = {"max_steps": 80, "eval_steps": 30, "rollouts": 2, "max_new_tokens": 1}
    for _ in range(2):  # The count is in the checkpoint.
        with pytest.raises(TrainingError, match=r"stopped at step 50: for 50 steps, all answers .* as low as 0,"):
            rl(reward=constant(0), name="stuck", **flags)
    assert RunFolder(tmp_path / "stuck").checkpoints() == [30]
    run = rl(reward=constant(1), **flags)
    assert [score.step for score in run.scores()] == [0, 30, 50]
    assert run.read_record().status == "finished" and run.has_best()


@pytest.mark.slow
def test_a_reward_that_rises_alone_is_warned_of_in_the_log_and_the_report(rl, caplog):
    with caplog.at_level(logging.WARNING):
        run = rl(max_steps=24, eval_steps=8)
    warning = "The reward rose, and the held-out score did not."
    assert caplog.text.count(warning) == 1
    assert warning in (run.path / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("turns", [False, True])
def test_rows_need_no_reference_unless_a_scorer_compares_with_one(rl, tmp_path, turns):
    def within_limit(predictions, references, rows):
        assert set(references) == {""}
        return {"final": [len(text) <= row["limit"] for text, row in zip(predictions, rows, strict=True)]}

    prompts = [f"{n} colour" for n in range(12)]
    rows = [{"messages": [{"role": "user", "content": text}]} if turns else {"prompt": text} for text in prompts]
    (dataset := tmp_path / "prompts.jsonl").write_text("\n".join(json.dumps(row | {"limit": 6}) for row in rows))
    flags = {"dataset": dataset, "res_key": None}
    with pytest.raises(InputError, match=r"prompts\.jsonl.* has no reference, which the reward f1 needs"):
        rl(within_limit, reward="f1", **flags)
    with pytest.raises(InputError, match=r"has no reference, which the score exact needs"):
        rl(reward=within_limit, **flags)
    run = rl(LETTERS, reward=within_limit, **flags)
    assert run.has_best()
    assert command(["eval", str(run.path), "--model", str(run.best)]) == 0


@pytest.mark.slow
def test_a_judge_can_be_the_reward_alone_and_later_commands_do_without_it(rl, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "cache")
    with judging() as judge:
        judge.verdict = lambda case, body: f"Score: {len(case['answer']) % 10}"
        run = rl(reward="judge", judge_url=judge.url, judge_model="wise", max_steps=2)
    assert read_steps(run.training_log)[0]["no_signal_share"] < 1
    assert command(["eval", str(run.path), "--model", str(run.best)]) == 0
    assert command(["score", str(run.path / "eval_steps/eval_2.json")]) == 0


@pytest.mark.slow
def test_a_sweep_varies_the_objective(steady_model, tmp_path):
    flags = {"model": steady_model, "dataset": tiny.write_dataset(tmp_path / "colours.json"), "max_steps": 2}
    flags |= {"score": LETTERS, "max_new_tokens": 4, "eval_steps": 2, "output_dir": tmp_path / "sweep"}
    flags |= {"vary": '{"objective": ["sft", "rejection", "grpo"]}'}
    assert command(["sweep", *(f"--{name}={value}" for name, value in flags.items())]) == 0
    for objective, rate in {"sft": 5e-5, "rejection": 1e-6, "grpo": 1e-6}.items():
        run = RunFolder(tmp_path / "sweep" / f"objective={objective}")
        assert run.read_record().settings["learning_rate"] == rate
        assert ("reward" in read_steps(run.training_log)[0]) == (objective != "sft")


@pytest.mark.ranks
@pytest.mark.parametrize(
    "flags",
    [
        {"objective": "rejection", "batch_size": 1},
        {"objective": "grpo", "beta": 0.1, "shard": True, "engine": "process"},
    ],
    ids=str,
)
def test_two_ranks_train_as_one_does(steady_model, mock_vllm, tmp_path, flags):
    runs, flags = Runs(steady_model, tmp_path), flags | {"reward": LETTERS, "rollouts": 3}
    try:
        assert_alike(runs.finish("two", gpus=2, **flags), runs.alone("one", **flags | {"shard": None}))
    finally:
        runs.end_all()
