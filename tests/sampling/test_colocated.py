"""Whole runs through the swap."""

import json
import os
import signal
from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from trl import SFTConfig

import sft
from sft.errors import EngineError
from sft.sampling.offload import Offloader
from sft.sampling.plan import plan_swap
from sft.training.trainer import Trainer
from tests.support import tiny

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def chat(prompt, answer):
    return {
        "prompt": [{"role": "user", "content": prompt}],
        "completion": [{"role": "assistant", "content": answer}],
    }


def test_each_evaluation_answers_from_its_own_step(either_vllm, tmp_path):
    trainer = sft.SFTTrainerWithVLLMEval(
        tiny.model(attention_dropout=0.0),
        SFTConfig(
            tmp_path / "run",
            max_steps=80,
            eval_strategy="steps",
            eval_steps=40,
            save_strategy="no",
            learning_rate=3e-3,
            lr_scheduler_type="constant",
            per_device_train_batch_size=1,
            train_sampling_strategy="sequential",
            use_cpu=not torch.cuda.is_available(),
            bf16=torch.cuda.is_available(),
        ),
        train_dataset=Dataset.from_list([chat("ping", "ZEBRA")] * 40 + [chat("ping", "OTTER")] * 40),
        eval_dataset=Dataset.from_list([chat("ping", "OTTER")]),
        processing_class=tiny.tokenizer(),
        swap="park_all",
        **either_vllm,
    )
    trainer.train()
    assert [tiny.evaluation(tmp_path / "run", step)["predictions"] for step in (40, 80)] == [
        ["ZEBRA"],
        ["OTTER"],
    ]
    assert (tmp_path / "run/logs/train.log").read_text().count("Starting vLLM") == 1


@pytest.mark.parametrize(("swap", "lora"), [("park_all", None), ("park_optimizer", 4), ("cold", 4)])
def test_training_ends_with_the_weights_of_a_run_without_evaluations(job, either_vllm, monkeypatch, swap, lora):
    def disturbing(predictions, references):
        return {"final": torch.rand(()).item() + torch.rand((), device=DEVICE).item()}

    recipe = {"lora": lora, "max_steps": 8}
    evaluated = job(disturbing, "evaluated", swap=swap, eval_steps=8 if swap == "cold" else 3, **recipe, **either_vllm)
    assert evaluated["unscored"] == []
    monkeypatch.setattr("sft.training.trainer.Trainer.evaluate", lambda self, **_: {})
    plain = job(name="plain", engine="transformers", **recipe | {"trainer": {"save_steps": 8}})
    assert plain["metrics"] == {}
    first, second = (tiny.saved_weights(run["output_dir"] / "checkpoint-8") for run in (evaluated, plain))
    assert tiny.same_weights(first, second)
    assert "Trying again" not in (evaluated["output_dir"] / "logs/train.log").read_text()


def test_a_lora_run_has_its_base_weights_after_every_sleep_and_no_stale_prefix(job, mock_vllm):
    recipe = {"lora": 4, "learning_rate": 2e-2, "system": "ping colour of the sky " * 20}
    served, embedded = job(name="served", engine="process", **recipe), job(name="embedded", **recipe)
    ours, theirs = ([tiny.evaluation(run["output_dir"], step) for step in (0, 2, 4)] for run in (served, embedded))
    assert [(e["predictions"], e["checksum"]) for e in ours] == [(e["predictions"], e["checksum"]) for e in theirs]
    assert ours[0]["predictions"] != ours[1]["predictions"]
    assert [event["query"] for event in mock_vllm.journal("/sleep")] == [{"level": ["2"]}] * 4
    assert len(mock_vllm.journal("start")) == 1
    assert not mock_vllm.survivors()
    assert not (served["output_dir"] / ".exchange").exists()


@pytest.mark.parametrize(("fault", "message"), [("ignore_weights", "other weights"), ("garbage", "not one that")])
def test_garbage_with_status_200_gets_no_score_and_the_best_stays(job, mock_vllm, fault, message):
    calls = []

    def score(predictions, references):
        calls.append(predictions)
        if len(calls) == 3:  # The trial, step 0, step 2.
            mock_vllm.inject(fault)
        return {"final": len(calls)}

    result = job(score, engine="process")
    failed = tiny.evaluation(result["output_dir"], 4)
    assert (failed["status"], failed["metrics"], failed["predictions"]) == ("failed", {}, [])
    assert message in failed["error"]
    assert (result["best_step"], result["unscored"], len(calls)) == (2, [4], 3)
    assert tiny.same_weights(*(tiny.saved_weights(result["output_dir"] / name) for name in ("best", "checkpoint-2")))
    assert (result["output_dir"] / "checkpoint-4").is_dir()
    assert not mock_vllm.survivors()


def planned_with(monkeypatch, quantized=False):
    """Plan as for a GPU on which the two copies of the weights do not fit together."""

    def plan(*arguments):
        roomy = plan_swap("park_all", *arguments[1:5])
        engine = replace(roomy.engine, enforce_eager=True, fp8=quantized)
        return replace(roomy, offload_before_sync=True, engine=engine, bucket_bytes=20_000)

    monkeypatch.setattr("sft.training.plan.plan_swap", plan)


@pytest.mark.parametrize("recipe", [{}, {"lora": 4}, {"qlora": 4}])
def test_weights_that_are_synced_from_ram_are_the_same(job, fake_engine, monkeypatch, recipe):
    embedded = job(name="embedded", **recipe)
    planned_with(monkeypatch)
    served = job(name="served", engine="process", **recipe)
    ours, theirs = ([tiny.evaluation(run["output_dir"], step) for step in (0, 2, 4)] for run in (served, embedded))
    assert [(e["predictions"], e["checksum"]) for e in ours] == [(e["predictions"], e["checksum"]) for e in theirs]
    assert "Trying again" not in (served["output_dir"] / "logs/train.log").read_text()


@pytest.mark.parametrize(("swap", "frees"), [("park_nothing", 1), ("park_all", 2)])
def test_with_less_room_than_planned_the_optimizer_leaves_first_and_nothing_changes(
    job, fake_engine, monkeypatch, swap, frees
):
    roomy, free_gpu = job(name="roomy"), Offloader.free_gpu
    monkeypatch.setattr(Offloader, "free_bytes", lambda self: -1)
    monkeypatch.setattr(Offloader, "free_gpu", lambda self: (fake_engine.calls.append("free_gpu"), free_gpu(self)))
    tight = job(name="tight", engine="process", swap=swap)
    assert fake_engine.calls == [
        "start",
        "sleep",
        *["free_gpu", "weights", *["free_gpu"] * frees, "kv_cache", "sleep"] * 3,
        "stop",
    ]
    assert tiny.evaluation(tight["output_dir"], 4)["checksum"] == tiny.evaluation(roomy["output_dir"], 4)["checksum"]


def test_an_engine_that_stays_awake_answers_from_each_step_and_no_stale_prefix(
    job, steady_model, mock_vllm, room_to_stay_awake
):
    recipe = {"model": steady_model, "learning_rate": 2e-2, "system": "ping colour of the sky " * 20}
    served, embedded = job(name="served", engine="process", **recipe), job(name="embedded", **recipe)
    ours, theirs = ([tiny.evaluation(run["output_dir"], step) for step in (0, 2, 4)] for run in (served, embedded))
    assert [(e["predictions"], e["checksum"]) for e in ours] == [(e["predictions"], e["checksum"]) for e in theirs]
    assert ours[0]["predictions"] != ours[1]["predictions"]
    assert len(mock_vllm.journal("/sleep")) == 1


AWAKE, ASLEEP = ["weights", "kv_cache"], ["weights", "kv_cache", "sleep"]


@pytest.mark.parametrize("flags", [{"swap": "park_nothing"}, {"eval_loss": True}, {"fast_step": False}], ids=" ".join)
def test_it_sleeps_if_told_to_or_if_the_plan_may_be_short(job, steady_model, fake_engine, room_to_stay_awake, flags):
    job(model=steady_model, engine="process", **flags)
    assert fake_engine.calls == ["start", "sleep", *ASLEEP * 3, "stop"]


def test_it_sleeps_whenever_it_leaves_the_trainer_less_than_planned(
    job, steady_model, fake_engine, room_to_stay_awake, monkeypatch
):
    usable = iter([110, 109, 110])
    monkeypatch.setattr(Offloader, "usable_bytes", lambda self: next(usable))
    job(model=steady_model, engine="process")
    assert fake_engine.calls == ["start", "sleep", *AWAKE, "sleep", *AWAKE, "stop"]


def test_it_stays_awake_after_a_resumed_run_has_scored_step_0_late(
    job, steady_model, fake_engine, room_to_stay_awake, monkeypatch
):
    recipe, step = {"model": steady_model, "engine": "process"}, Trainer.training_step
    fake_engine.is_ready = lambda: False
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "training_step", lambda *given: os.kill(os.getpid(), signal.SIGINT) or step(*given))
        job(**recipe)
    fake_engine.calls.clear()
    assert job(**recipe)["unscored"] == []
    assert fake_engine.calls == ["start", "sleep", *AWAKE, "stop"]


def test_an_engine_that_fails_while_awake_is_started_again(job, steady_model, fake_engine, room_to_stay_awake):
    scored = []

    def score(predictions, references):
        scored.append(1)
        if len(scored) == 2:  # The trial, and step 0.
            fake_engine.failures.append(EngineError("vLLM exited with status 1"))
        return {"final": 0.5}

    assert job(score, model=steady_model, engine="process")["unscored"] == []
    assert fake_engine.calls == ["start", "sleep", *AWAKE, "stop"] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [{}, {"lora": 4}], ids=["all", "lora"])
def test_with_room_vllm_stays_awake_and_answers_as_one_that_sleeps(job, steady_model, recipe):
    recipe = recipe | {"model": steady_model, "max_steps": 60, "eval_steps": 20, "vllm": "--enforce-eager"}
    runs = [job(name=swap, swap=swap, **recipe)["output_dir"] for swap in ("auto", "park_nothing")]
    awake, asleep = ([tiny.evaluation(run, step) for step in (0, 20, 40, 60)] for run in runs)
    assert [(e["predictions"], e["checksum"]) for e in awake] == [(e["predictions"], e["checksum"]) for e in asleep]
    assert awake[0]["predictions"] != awake[-1]["predictions"]
    assert ["sleep" in e["seconds"] for e in awake + asleep] == [False] * 4 + [True] * 4


@pytest.mark.gpu
def test_qlora_served_in_fp8_answers_from_each_steps_weights(job, monkeypatch):
    planned_with(monkeypatch, quantized=True)
    monkeypatch.setattr("sft.engine.transport.BUCKET_BYTES", 1000)  # So that the embeddings go as a file.
    result = job(qlora=16, max_steps=60, eval_steps=30, learning_rate=5e-3)
    assert result["unscored"] == []
    assert len({tuple(tiny.evaluation(result["output_dir"], step)["predictions"]) for step in (0, 60)}) == 2
    assert "Trying again" not in (result["output_dir"] / "logs/train.log").read_text()
    assert tiny.evaluation(result["output_dir"], 60)["decoding"]["weights"] == "fp8"
    assert "fp8" in (result["output_dir"] / "logs/vllm.log").read_text().replace(str(result["output_dir"]), "")


def test_an_engine_that_cannot_start_ends_the_run_before_training(job, mock_vllm, tmp_path):
    mock_vllm.inject("die_at_start")
    with pytest.raises(EngineError, match="Free memory"):
        job(engine="process", swap="park_all")
    assert json.loads((tmp_path / "run/run.json").read_text())["status"] == "failed"
    assert not list(tmp_path.glob("run/checkpoint-*"))


def test_the_reference_is_in_no_request(job, mock_vllm, tmp_path):
    rows = {"train": [{"prompt": "sky", "res": "blue"}], "test": [{"prompt": "the code", "res": "QX7-41"}]}
    (tmp_path / "codes.json").write_text(json.dumps(rows))
    job(dataset=tmp_path / "codes.json", engine="process", max_steps=1)
    prompts = [prompt for event in mock_vllm.journal("/v1/completions") for prompt in event["body"]["prompt"]]
    assert {tiny.tokenizer().decode(p) for p in prompts} == {"<|start|>user\nthe code<|end|>\n<|start|>assistant\n"}
    assert "QX7" not in json.dumps(mock_vllm.journal())


def test_the_trainer_holds_still_while_the_engine_starts_or_falls_asleep(job, mock_vllm, monkeypatch):
    """Each move of the trainer's memory is written into the engine's own journal, to compare their order."""

    def noted(name):
        original = getattr(Offloader, name)

        def method(self, *arguments):
            with (mock_vllm.folder / "journal").open("a") as journal:
                journal.write(json.dumps({"route": name}) + "\n")
            return original(self, *arguments)

        monkeypatch.setattr(Offloader, name, method)

    noted("free_gpu"), noted("reload")
    job(engine="process", swap="park_all", max_steps=1)
    wanted = {"start", "free_gpu", "reload", "/wake_up", "/sleep"}
    order = [event["route"] for event in mock_vllm.journal() if event["route"] in wanted]
    back = ["/sleep", "reload"]
    assert order == ["start", "/sleep", *["/wake_up", "free_gpu", "free_gpu", "/wake_up", *back] * 2]
    assert "--kv-cache-memory-bytes" in mock_vllm.journal("start")[0]["argv"]
