import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sft import cli
from sft.engine.transport import checksum_of
from sft.errors import InputError, Terminated, TrainingError
from sft.model.weights import weight_stream
from tests.support import tiny
from tests.support.mock_control import eventually

LAUNCHER = Path(__file__).parents[2] / "launcher.py"


@pytest.mark.parametrize("lora", [None, 16])
def test_the_score_rises_and_best_answers_the_same_under_plain_transformers(job, lora):
    result = job(lora=lora, max_steps=120, eval_steps=40, batch_size=8)
    assert (result["metrics"][0], result["metrics"][result["best_step"]]) == ({"final": 0}, {"final": 1})
    model, tokenizer = (kind.from_pretrained(result["best_model"]) for kind in (AutoModelForCausalLM, AutoTokenizer))
    chat = [{"role": "user", "content": "7 colour of snow"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**inputs, max_new_tokens=9)[0]).endswith("assistant\nwhite<|end|>")
    assert model.config.use_cache
    record = json.loads((result["output_dir"] / "run.json").read_text())
    assert (record["format"], record["status"], record["best_step"]) == (1, "finished", result["best_step"])
    saved = tiny.evaluation(result["output_dir"], result["best_step"])
    assert saved["predictions"] == saved["reference"] == list(tiny.COLOURS.values())
    first = {"id": "1", "set": "eval", "samples": ["blue"], "finish_reasons": ["stop"], "scores": {"final": 1.0}}
    assert first.items() <= saved["rows"][0].items()


def test_qlora_scores_and_exports_one_unquantized_merge(job, mock_vllm):
    result = job(qlora=16, max_steps=120, eval_steps=60, batch_size=8, engine="process", swap="park_all")
    assert result["metrics"][result["best_step"]] == {"final": 1}
    model = AutoModelForCausalLM.from_pretrained(result["best_model"])
    assert not hasattr(model.config, "quantization_config")
    assert checksum_of(weight_stream(model)) == tiny.evaluation(result["output_dir"], result["best_step"])["checksum"]


def test_a_scorer_without_the_selected_key_is_refused_before_the_model_is_read(job, tmp_path):
    with pytest.raises(InputError, match=r"no 'final'.*Its keys are: 'f1'.*--metric"):
        job(lambda predictions, references: {"f1": 0.5}, model="no/such-model")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "./absent"}, "not a folder"),
        ({"max_length": 5}, "row 1 has"),
        ({"max_length": 9999}, "--yarn_factor"),
        ({"trainer": {"weight_decai": 0.1}}, "Did you mean weight_decay"),
        ({"trainer": {"yyy": 1, "zzz": 1}}, "no field 'yyy'.* no field 'zzz'"),
        ({"trainer": {"weight_decay": "much"}}, "valid number"),
        ({"trainer": {"report_to": "wandbb"}}, "wandbb"),
        ({"trainer": {"lr_scheduler_type": "cosine_with_min_lr"}}, "min_lr"),
        ({"trainer": {"lr_scheduler_type": "reduce_lr_on_plateau"}}, "follows the score"),
        ({"engine": "process"}, "vLLM is not installed"),
    ],
)
def test_bad_input_is_refused_before_a_folder_is_made(job, tmp_path, monkeypatch, settings, message):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(InputError, match=message):
        job(**settings)
    assert not (tmp_path / "run").exists()


def test_on_a_gpu_a_missing_vllm_is_an_error_and_not_a_slow_run(job, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(InputError, match="vLLM is not installed"):
        job()


def test_a_folder_that_is_not_ours_is_left_alone(job, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/notes.txt").touch()
    with pytest.raises(InputError, match="not a run of sft"):
        job()
    assert os.listdir(tmp_path / "run") == ["notes.txt"]  # noqa: PTH208


def test_yarn_is_the_same_in_the_trainer_the_engine_and_best(job, mock_vllm):
    result = job(yarn_factor=4, yarn_original_length=256, max_steps=1, engine="process", learning_rate=1e-9)
    folder = result["output_dir"]
    configs = [json.loads((folder / name / "config.json").read_text()) for name in ("checkpoint-1", "best")]
    rope = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 256, "rope_theta": 10000}
    for config in [*configs, mock_vllm.journal("start")[0]["config"]]:
        assert (config["rope_parameters"], config["max_position_embeddings"]) == (rope, 1024)


@pytest.mark.parametrize("lora", [None, 4])
@pytest.mark.parametrize("stopped_at", [1, 2, 4])
@pytest.mark.slow
def test_a_resumed_run_ends_as_an_unbroken_one(job, lora, stopped_at):
    """Six steps make an epoch, so the stops are in an epoch, at its end, and at the run's end."""
    recipe, scores = {"lora": lora, "max_steps": 11, "eval_steps": 3}, [0.0, 0.2, 0.9, 0.4, 0.3]
    unbroken = job(tiny.scripted(*scores), "unbroken", **recipe)
    with pytest.raises(KeyboardInterrupt):
        job(tiny.scripted(*scores[:stopped_at], KeyboardInterrupt()), **recipe)
    resumed = job(tiny.scripted(*scores[stopped_at:]), **recipe)
    assert (resumed["metrics"], resumed["best_step"]) == (unbroken["metrics"], 6)
    assert sorted(path.name for path in resumed["output_dir"].glob("ch*")) == ["checkpoint-11", "checkpoint-6"]
    for name in ("best", "checkpoint-11"):
        assert tiny.same_weights(*(tiny.saved_weights(run["output_dir"] / name) for run in (resumed, unbroken)))


def test_a_finished_run_is_not_repeated_and_a_changed_one_is_refused(job, tmp_path):
    first = job(tiny.scripted(0, 1, 2))
    assert job(tiny.scripted(), swap="cold") == first
    with pytest.raises(InputError, match=r"--learning_rate was 0.003 and is now 0.1"):
        job(tiny.scripted(), learning_rate=0.1)
    with pytest.raises(InputError, match=r"run: --trainer's weight_decay was None and is now 0.1. Undo"):
        job(tiny.scripted(), trainer={"weight_decay": 0.1, "logging_steps": 1})
    (tmp_path / "other.json").write_text((tmp_path / "colours.json").read_text().replace("blue", "grey"))
    with pytest.raises(
        InputError, match=r"the data changed \(the first training row that differs is .*other.json.*row 1"
    ):
        job(tiny.scripted(), dataset=tmp_path / "other.json")


def test_moving_rows_between_the_splits_or_editing_the_template_is_a_change(job, model_dir, tmp_path):
    rows = [{"id": n, "prompt": f"q{n}", "res": "a"} for n in range(8)]
    data, model = tmp_path / "d.json", shutil.copytree(model_dir, tmp_path / "model")
    data.write_text(json.dumps({"train": rows[:6], "test": rows[6:]}))
    job(dataset=data, model=model)
    (model / "chat_template.jinja").write_text(f"Hello. {tiny.TEMPLATE}")
    with pytest.raises(InputError, match="the model changed"):
        job(dataset=data, model=model)
    data.write_text(json.dumps({"train": rows[:4], "test": rows[4:]}))
    with pytest.raises(InputError, match="it had 6 training rows and now has 4"):
        job(dataset=data, model=model)


def test_the_same_command_scores_an_unscored_last_step_and_writes_a_lost_best(job):
    assert job(tiny.scripted(0, 1, OSError("judge is down")))["unscored"] == [4]
    result = job(tiny.scripted(2))
    assert (result["unscored"], result["best_step"]) == ([], 4)
    shutil.rmtree(result["best_model"])
    assert job(tiny.scripted()) == result
    assert tiny.same_weights(*(tiny.saved_weights(result["output_dir"] / name) for name in ("best", "checkpoint-4")))


def test_sigterm_while_scoring_is_not_taken_for_a_fault_of_the_scorer(job):
    with pytest.raises(Terminated):
        job(tiny.scripted(0, Terminated()))


def test_a_diverged_model_is_neither_scored_nor_kept(job, tmp_path):
    with pytest.raises(TrainingError, match="diverged"):
        job(learning_rate=1e38, trainer={"optim": "sgd", "max_grad_norm": 0, "warmup_steps": 0})
    assert not [*tmp_path.glob("run/checkpoint-*"), *tmp_path.glob("run/best")]


def test_a_run_does_not_inherit_the_last_ones_32_bit_optimizer_state(job):
    job(name="all_weights")
    state = torch.load(job(lora=64)["output_dir"] / "checkpoint-4/optimizer.pt")["state"]
    assert {part["state1"].dtype for part in state[0].values() if isinstance(part, dict)} == {torch.uint8}


def test_packing_fills_its_packs(job, tmp_path):
    job(trainer={"packing": True}, max_steps=None)
    assert [path.name for path in tmp_path.glob("run/checkpoint-*")] == ["checkpoint-1"]


def test_an_adapter_checkpoint_is_not_put_on_another_base_than_it_was_trained_on(job, tmp_path):
    first = job(name="first", lora=2, yarn_factor=2)["output_dir"] / "checkpoint-4"
    with pytest.raises(InputError, match="trained with --yarn_factor 2"):
        job(model=first)
    second = job(name="second", model=first, lora=2, yarn_factor=2)["output_dir"] / "checkpoint-4"
    # The first release saved no base/, and named the first adapter as the base.
    shutil.rmtree(second.parent / "base")
    with pytest.raises(InputError, match="on top of another adapter"):
        job(model=second, yarn_factor=2)


def test_a_failing_scorer_keeps_the_answers_and_stdout_holds_only_the_result(model_dir, tmp_path, capsys):
    (tmp_path / "s.py").write_text(
        "n = []\ndef f(p, r):\n n.append(print('noise'))\n return {'final': 1 / (len(n) - 3)}"
    )
    flags = ["--model", model_dir, "--dataset", tiny.write_dataset(tmp_path / "d.json"), "--max_steps", 2]
    flags += ["--output_dir", tmp_path / "run", "--score", f"{tmp_path}/s.py:f", "--max_new_tokens", 2]
    assert cli.run(list(map(str, flags))) == 3
    table = capsys.readouterr().out.splitlines()
    assert [line.split()[:2] for line in table[:4]] == [
        ["step", "final"],
        ["0", "-1.0000"],
        ["1", "-"],
        ["2", "1.0000"],
    ]
    assert "ZeroDivisionError" in table[4]
    assert len(tiny.evaluation(tmp_path / "run", 1)["predictions"]) == 4


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
@pytest.mark.slow
def test_a_signal_during_a_swap_ends_the_run_and_its_engine(model_dir, tmp_path, mock_vllm, number, status):
    mock_vllm.inject("hang")
    flags = ["--model", model_dir, "--dataset", tiny.write_dataset(tmp_path / "d.json"), "--engine", "process"]
    listening = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen([sys.executable, LAUNCHER, *flags], cwd=tmp_path, preexec_fn=listening) as process:
        eventually(lambda: mock_vllm.journal("/v1/completions") or process.poll() is not None)
        process.send_signal(number)
    assert process.returncode == status
    assert json.loads((tmp_path / "d_tiny/run.json").read_text())["status"] == "interrupted"
    assert not mock_vllm.survivors()
