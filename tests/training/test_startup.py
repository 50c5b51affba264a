"""Training while vLLM starts."""

import json
import os
import signal
import weakref
from dataclasses import replace

import pytest

from sft.engine.flags import MANY_TOKENS
from sft.errors import EngineError, InputError
from sft.evaluation import best
from sft.model.footprint import GIB
from sft.run.training_log import read_steps
from sft.sampling.plan import Workload
from sft.settings import Settings, resolve
from sft.training import prepare
from sft.training.plan import Hardware, PlanOptions
from sft.training.plan import plan as make_plan
from sft.training.startup import (
    count_answer_tokens,
    plan_rollouts_beside_engine,
    plan_training_beside_engine,
    round_for_compile_cache,
    round_max_num_seqs,
)
from sft.training.trainer import Trainer
from tests.faults import runs
from tests.support import tiny
from tests.training.test_plan import GSM8K, footprint, gpu, on_one

RECIPE = {"engine": "process", "max_steps": 8, "eval_steps": 2}


@pytest.fixture
def steps_taken(monkeypatch):
    taken, step = [], Trainer.training_step
    monkeypatch.setattr(Trainer, "training_step", lambda *arguments: taken.append(1) or step(*arguments))
    return taken


@pytest.fixture
def ready_after(fake_engine, steps_taken):
    """Makes the next start of the engine last for so many steps."""

    def set_start(steps):
        steps_taken.clear()
        fake_engine.is_ready = lambda: len(steps_taken) >= steps

    return set_start


def beside(name, gib, answer_tokens=0, ram=100 * GIB):
    usual = on_one(name, gib, ram=ram, allow_graphs=True, adapter="lora" in name)
    return usual, plan_training_beside_engine(usual, gpu(gib), [GSM8K], answer_tokens, "lora" in name)


@pytest.mark.parametrize("name", ["4b", "4b lora"])
def test_a_4b_on_80_gib_has_room_for_a_step_beside_the_engine(name):
    usual, plan = beside(name, 80)
    engine = plan.swap.engine
    assert plan.step.peak + engine.gpu_memory_utilization * gpu(80).total < gpu(80).available
    assert engine.kv_cache_bytes > 2 / 3 * usual.swap.engine.kv_cache_bytes
    assert (plan.cuda_graphs, plan.step, plan.swap.mode) == (True, usual.step, "park_nothing")


def test_an_engine_that_has_room_beside_a_step_and_a_sync_stays_awake():
    usual, plan = beside("4b", 80)
    awake, engine = plan.swap.stay_awake, plan.swap.engine
    assert usual.swap.stay_awake is None
    assert plan.step.peak == awake.training_bytes
    assert plan.step.peak + awake.sync_bytes + engine.gpu_memory_utilization * gpu(80).total < gpu(80).available
    assert plan.without_packing("of a test").swap.stay_awake is None


@pytest.mark.parametrize(
    ("gib", "max_tokens", "stays_awake"), [(140, 8192, True), (80, 8192, False), (80, 4096, True), (48, 4096, False)]
)
def test_the_engine_stays_awake_for_rollouts_if_its_cache_then_holds_them(gib, max_tokens, stays_awake):
    workloads = [GSM8K, Workload(longest=340, context=4096, sequences=257, usual_length=230)]
    card, options = replace(gpu(gib), total=max(gib, 80) * GIB), PlanOptions(batch_size=64, max_tokens=max_tokens)
    plan = plan_rollouts_beside_engine(
        make_plan(footprint("4b"), Hardware(card), [200, 260], workloads, options), card, workloads
    )
    assert bool(plan and plan.swap.stay_awake) == stays_awake
    assert not plan or plan.swap.engine.kv_cache_bytes >= 257 * 230 * 36 * 2 * 8 * 128 * 2


@pytest.mark.parametrize("changes", [{"gib": 48}, {"answer_tokens": MANY_TOKENS}, {"ram": 0}])
def test_training_waits_if_memory_is_short_or_the_answers_are_many(changes):
    assert beside("4b", **{"gib": 80} | changes)[1] is None


@pytest.mark.parametrize(
    ("flags", "evaluations"), [({}, 11), ({"eval_steps": 100, "epochs": 2}, 6), ({"max_steps": 3}, 4)]
)
def test_the_answers_ahead_are_those_of_every_evaluation_and_the_test_set(flags, evaluations):
    settings = resolve(Settings, {"model": "m", "dataset": "d", "batch_size": 4, "epochs": 1} | flags)
    workloads = [Workload(9, 9, sequences=10, usual_length=5), Workload(9, 9, sequences=1, usual_length=7)]
    assert count_answer_tokens(settings, 1000, workloads) == 50 * evaluations + 7


def test_runs_on_other_rows_ask_for_the_sizes_that_vllm_has_compiled_for():
    sizes = []
    for workload in (GSM8K, Workload(longest=1500, context=4096, sequences=1100, usual_length=400)):
        engine = round_max_num_seqs(on_one("4b", 80, workloads=[round_for_compile_cache(workload)])).swap.engine
        sizes.append((engine.max_model_len, engine.max_num_seqs, engine.max_num_batched_tokens))
    assert sizes == [(2048, 1024, 8192)] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "flags"), [(1, {}), (3, {}), (99, {}), (3, {"lora": 4}), (99, {"qlora": 4})])
def test_a_run_ends_the_same_however_late_the_engine_is_ready(job, ready_after, tmp_path, steps, flags):
    job(name="waited", **RECIPE, **flags)
    ready_after(steps)
    job(**RECIPE, **flags)
    runs.assert_same_run(tmp_path / "run", tmp_path / "waited")
    log = (tmp_path / "run/logs/train.log").read_text()
    assert [step for step in range(9) if f"step {step} is scored later" in log] == ([0, 2] if steps > 2 else [0])
    history = json.loads((tmp_path / "run/checkpoint-8/trainer_state.json").read_text())["log_history"]
    assert [entry["step"] for entry in history if "eval_final" in entry] == [0, 2, 4, 6, 8]


@pytest.mark.slow
def test_patience_stops_at_the_same_step(job, ready_after, tmp_path):
    ready_after(99)
    job(tiny.scripted(0.1, 0.5, 0.4), **RECIPE, patience=1)
    assert [entry["step"] for entry in read_steps(tmp_path / "run/logs/training.jsonl")] == [1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["start_failures", "failures"])
def test_a_model_that_cannot_be_scored_ends_the_run_at_the_next_step(job, fake_engine, ready_after, steps_taken, fault):
    ready_after(1)
    setattr(fake_engine, fault, [EngineError("CUDA error: no kernel image is available")])
    with pytest.raises(EngineError, match="no kernel image"):
        job(**RECIPE)
    assert len(steps_taken) == 1


@pytest.mark.slow
def test_an_engine_that_found_no_memory_beside_the_steps_is_started_again(job, fake_engine, ready_after):
    ready_after(1)
    fake_engine.start_failures = [EngineError("vLLM exited while starting: OutOfMemoryError: CUDA out of memory")]
    assert job(**RECIPE)["unscored"] == []
    assert fake_engine.calls.count("start") == 2


@pytest.mark.slow
@pytest.mark.parametrize("resumed_ready_after", [0, 99])
def test_a_signal_while_step_0_is_scored_late_saves_the_current_step(job, ready_after, tmp_path, resumed_ready_after):
    calls = []

    def score(predictions, references):
        calls.append(1)
        if len(calls) == 2:  # The first is its trial.
            os.kill(os.getpid(), signal.SIGINT)
        return {"final": 0.5}

    ready_after(3)
    with pytest.raises(KeyboardInterrupt):
        job(score, **RECIPE)
    assert runs.checkpoints(tmp_path / "run") == [2, 3]
    ready_after(resumed_ready_after)
    job(score, **RECIPE)
    ready_after(0)
    job(score, name="unbroken", **RECIPE)
    runs.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("step", [3, 4])
def test_a_signal_that_also_ends_the_starting_engine_saves_the_current_step(
    job, fake_engine, steps_taken, tmp_path, caplog, step
):
    """Slurm and systemd signal every process of a job."""

    def is_ready():
        if len(steps_taken) < step:
            return False
        os.kill(os.getpid(), signal.SIGINT)
        raise EngineError("vLLM exited while starting")

    fake_engine.is_ready = is_ready
    with pytest.raises(KeyboardInterrupt):
        job(**RECIPE | {"eval_steps": 4})
    assert runs.checkpoints(tmp_path / "run") == [step]
    assert "did not go cleanly" not in caplog.text


def test_best_is_written_without_reading_the_checkpoint_again(job, monkeypatch, tmp_path):
    monkeypatch.delattr(best, "read_buckets")
    job(lambda predictions, references: {"final": 1.0})
    assert (tmp_path / "run/best/model.safetensors").samefile(tmp_path / "run/checkpoint-4/model.safetensors")


@pytest.mark.slow
def test_a_checkpoint_that_was_overwritten_during_the_run_does_not_become_best(job, model_dir, tmp_path):
    scores, weights = [0.0, 1.0, 0.0, 1.0], tmp_path / "run/checkpoint-2/model.safetensors"

    def score(predictions, references):
        if len(scores) == 1:
            weights.write_bytes((model_dir / "model.safetensors").read_bytes())
        return {"final": scores.pop()}

    with pytest.raises(InputError, match="has changed since it was scored"):
        job(score)


def test_a_run_frees_the_model_of_the_one_before_it_plans_its_own_memory(job, monkeypatch):
    models, alive, plan_job, train = [], [], prepare.plan_job, Trainer.train

    def count_and_plan(*arguments, **options):
        alive.append(sum(model() is not None for model in models))
        return plan_job(*arguments, **options)

    def note_and_train(trainer, *arguments, **options):
        models.append(weakref.ref(trainer.model))
        return train(trainer, *arguments, **options)

    monkeypatch.setattr(prepare, "plan_job", count_and_plan)
    monkeypatch.setattr(Trainer, "train", note_and_train)
    for name in ("first", "second"):
        job(name=name, max_steps=1)
    assert (len(models), alive) == (2, [0, 0])
