"""Whole sweeps of a tiny model."""

import gc
import json
import shutil
import weakref
from types import SimpleNamespace

import pytest
import torch

from sft import cli
from sft.sweep import disk, runner
from sft.training import train
from sft.training.step import factory
from sft.training.trainer import Trainer
from tests.support import rewards, tiny

pytestmark = pytest.mark.slow

RATES = {"learning_rate": [1e-5, 1e-2]}


@pytest.fixture
def steps(monkeypatch):
    """`taken` has the run's name for each training step. `faults` are raised, once each, by name and step."""
    taken, faults, training_step = [], {}, Trainer.training_step

    def watched(trainer, *arguments):
        name = trainer.components.schedule.run.path.name
        if fault := faults.pop((name, trainer.state.global_step + 1), None):
            raise fault()
        taken.append(name)
        return training_step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "training_step", watched)
    return SimpleNamespace(taken=taken, faults=faults)


def same_run(first, second):
    def scored(run, step):
        return [tiny.evaluation(run, step)[key] for key in ("checksum", "predictions", "metrics")]

    same_scores = all(scored(first, step) == scored(second, step) for step in (0, 2, 4))
    return same_scores and tiny.same_weights(tiny.saved_weights(first / "best"), tiny.saved_weights(second / "best"))


def test_trials_share_one_engine_and_end_as_each_does_alone(sweep, job, mock_vllm):
    trials = sweep({"lora": [None, 4], "seed": [1, 2]}, engine="process")
    assert (len(mock_vllm.journal("start")), mock_vllm.survivors()) == (1, [])
    assert sweep.err.count("its answers are used") == 3
    for trial in trials:
        alone = job(name=trial["folder"], **trial["settings"])["output_dir"]
        assert same_run(sweep.folder / trial["folder"], alone), trial


def test_the_best_trial_comes_first_and_alone_answers_the_test_set(sweep, job, fake_engine):
    flags = {"test_dataset": tiny.write_dataset(sweep.folder.with_name("test.json")), "eval_loss": True}
    flags |= {"metric": "loss", "lower_is_better": True}
    first, second = sweep(RATES, engine="process", **flags)
    assert (first["settings"], first["status"]) == ({"learning_rate": 1e-2}, "finished")
    assert first["score"] < second["score"]
    assert fake_engine.calls.count("start") == 1
    assert fake_engine.calls.count("kv_cache") == 1 + 2 * 2 + 1  # The baseline, each trial's steps, and the test set.
    assert sweep.files("*=*/test.json") == [f"{first['folder']}/test.json"]
    alone = job(learning_rate=1e-2, **flags)
    assert json.loads((sweep.folder / first["folder"] / "test.json").read_text())["metrics"] == alone["test_metrics"]
    assert tiny.same_weights(tiny.saved_weights(sweep.folder / "best"), tiny.saved_weights(alone["best_model"]))
    assert sweep.out.splitlines()[1].split()[:2] == ["1", first["folder"]]
    assert sweep.out.endswith(f"Best model: {sweep.folder / 'best'}\n")
    assert f'"untested":["{second["folder"]}"]' in (sweep.folder / "comparison.html").read_text()
    assert cli.run(["eval", str(sweep.folder / second["folder"])]) == 0


def test_seeds_train_differently_and_are_scored_on_the_same_held_out_rows(sweep, tmp_path):
    rows = json.loads(sweep.flags["dataset"].read_text())["train"]
    (tmp_path / "unsplit.json").write_text(json.dumps(rows))
    trials = sweep({"seed": [1, 2]}, dataset=tmp_path / "unsplit.json", temperature=1)
    first, second = (tiny.evaluation(sweep.folder / trial["folder"], 4) for trial in trials)
    assert [row["prompt"] for row in first["rows"]] == [row["prompt"] for row in second["rows"]]
    assert first["decoding"] == second["decoding"]
    assert first["checksum"] != second["checksum"]


def test_other_prompts_and_other_models_get_their_own_baselines(sweep, steady_model, fake_engine):
    sweep({"system": ["yes", "Lima"], "model": [str(sweep.flags["model"]), str(steady_model)]}, engine="process")
    assert fake_engine.calls.count("start") == 2
    assert fake_engine.calls.count("kv_cache") == 4 * 3


def test_the_weights_of_a_mix_can_be_varied_and_its_scorers_cannot(sweep, job, tmp_path):
    (tmp_path / "other.json").write_text(sweep.flags["dataset"].read_text().replace("colour", "ping"))
    mix = [{"path": str(sweep.flags["dataset"]), "weight": 1}, {"path": str(tmp_path / "other.json"), "weight": 1}]
    sweep({"dataset.0.score": ["exact", "f1"]}, status=2, dataset=json.dumps(mix))
    assert "would be scored in different ways" in sweep.err
    sweep({"dataset.0.weight": [1, 5]}, dataset=json.dumps(mix))
    alone = job(dataset=[mix[0] | {"weight": 5}, mix[1]])["output_dir"]
    assert [same_run(folder, alone) for folder in sorted(sweep.folder.glob("*=*"))] == [False, True]


def test_of_plain_text_the_lowest_loss_wins(sweep):
    del sweep.flags["res_key"]
    first, second = sweep(RATES, text_key="prompt")
    assert first["score"] < second["score"]
    assert sweep.out.splitlines()[1].split()[:2] == ["1", first["folder"]]


def test_losses_over_other_tokens_are_not_ranked(sweep):
    sweep({"add_tokens": [["ping"], ["lu"]]}, status=2, eval_loss=True, metric="loss", lower_is_better=True)
    assert "their losses per token cannot be compared" in sweep.err


def test_a_trial_of_sft_needs_references_though_an_earlier_one_does_not(sweep, tmp_path):
    del sweep.flags["res_key"]
    (tmp_path / "prompts.json").write_text(json.dumps([{"prompt": f"{n} colour"} for n in range(20)]))
    flags = {"dataset": tmp_path / "prompts.json", "score": f"{rewards.__file__}:letters"}
    sweep({"objective": ["grpo", "sft"]}, status=2, **flags)
    assert "The trial objective=sft:" in sweep.err


def test_a_trial_whose_rewards_have_no_signal_does_not_end_the_sweep(sweep, monkeypatch):
    sweep.flags["dataset"].write_text(json.dumps([{"prompt": f"{n} colour", "res": "out of reach"} for n in range(20)]))
    monkeypatch.setattr("sft.training.rollouts.schedule.MAX_STEPS_WITHOUT_SIGNAL", 2)
    trials = sweep({"objective": ["grpo", "sft"]}, max_new_tokens=1)
    assert [trial["status"] for trial in trials] == ["finished", "no signal"]


def test_a_remote_engine_is_shared_too(sweep, job, fake_engine):
    trials = sweep(RATES, engine="process", engine_gpus=1)
    assert (fake_engine.calls.count("start"), sweep.err.count("its answers are used")) == (1, 1)
    assert same_run(sweep.folder / trials[0]["folder"], job(**trials[0]["settings"])["output_dir"])


def test_an_engine_that_stayed_awake_leaves_its_room_to_the_next_trial_and_to_best(
    sweep, steady_model, fake_engine, room_to_stay_awake, monkeypatch
):
    monkeypatch.setattr("sft.sweep.disk.MAX_MERGED_BYTES", 0)  # So that only the winner gets best/.
    was_awake, load = [], train.load_model
    monkeypatch.setattr(train, "load_model", lambda *a, **k: was_awake.append(fake_engine.is_awake) or load(*a, **k))
    sweep(RATES, model=steady_model, lora=2, engine="process")
    assert was_awake[1:] == [False, False]  # The first load is beside its start.
    assert fake_engine.calls.count("kv_cache") == 2


def test_each_kind_of_step_is_checked_once_and_the_weights_are_the_same(sweep, job, steady_model, monkeypatch):
    checks, check = [], factory.why_trial_fails
    monkeypatch.setattr(factory, "why_trial_fails", lambda *arguments: checks.append(1) or check(*arguments))
    sweep({"lora": [None, 2, 4]}, model=steady_model)
    assert len(checks) == 2
    assert same_run(sweep.folder / "lora=4", job(model=steady_model, lora=4)["output_dir"])


def test_a_wider_grid_trains_only_what_is_new(sweep, steps):
    sweep(RATES, lora=4)
    assert sweep.err.count("Turns end with") == 1
    steps.taken.clear()
    sweep(RATES, lora=4)
    assert not steps.taken
    trials = sweep(RATES | {"lora": [4, 8]})
    assert set(steps.taken) == {"learning_rate=1e-05_lora=8", "learning_rate=0.01_lora=8"}
    assert len(trials) == len(sweep.files("*=*")) == 4


def test_a_stopped_sweep_resumes_in_the_middle_of_a_trial(sweep, job, steps):
    steps.faults["learning_rate=0.01", 3] = KeyboardInterrupt
    assert [trial["status"] for trial in sweep(RATES, status=130)] == ["finished", "interrupted"]
    steps.taken.clear()
    sweep(RATES)
    assert steps.taken == ["learning_rate=0.01"] * 2
    assert same_run(sweep.folder / "learning_rate=0.01", job(learning_rate=1e-2)["output_dir"])


def test_a_sweep_that_is_stopped_in_the_test_set_trains_nothing_again(sweep, steps, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    test_dataset = tiny.write_dataset(sweep.folder.with_name("test.json"))
    with monkeypatch.context() as patch:
        patch.setattr("sft.run.folder.RunFolder.save_test", interrupt)
        sweep(RATES, status=130, test_dataset=test_dataset)
    steps.taken.clear()
    first, _ = sweep(RATES, test_dataset=test_dataset)
    assert (steps.taken, sweep.files("*=*/test.json")) == ([], [f"{first['folder']}/test.json"])


def test_each_trial_ends_its_wandb_run(sweep, steps, monkeypatch):
    wandb = SimpleNamespace(run=object(), finish=lambda: steps.taken.append("finish"))
    monkeypatch.setattr(runner, "sys", SimpleNamespace(modules={"wandb": wandb}))
    sweep(RATES)
    assert steps.taken[3:6] == ["learning_rate=1e-05", "finish", "learning_rate=0.01"]


def test_trials_that_fail_are_recorded_and_not_tried_again(sweep, job, steps, fake_engine):
    steps.faults["learning_rate=0.001", 3] = torch.OutOfMemoryError
    vary = {"learning_rate": [1e30, 1e-3, 1e-2]}
    trials = sweep(vary, engine="process", eval_steps=4)
    assert [(trial["status"], trial["score"] is None) for trial in trials] == [
        ("finished", False),
        ("out of memory", True),
        ("diverged", True),
    ]
    assert "ran out of memory" in trials[1]["error"]
    alone = job(learning_rate=1e-2, eval_steps=4)["best_model"]
    assert tiny.same_weights(tiny.saved_weights(sweep.folder / "best"), tiny.saved_weights(alone))
    steps.taken.clear()
    assert sweep(vary, engine="process", eval_steps=4) == trials
    assert not steps.taken
    assert [trial["status"] for trial in sweep(vary, engine="process", eval_steps=4, swap="cold")][1] == "finished"


def test_a_sweep_with_no_finished_trial_fails(sweep):
    sweep({"learning_rate": [1e30]}, status=1)
    assert "No best model" in sweep.out
    assert not sweep.files("best")


@pytest.mark.parametrize("fault", [None, torch.OutOfMemoryError])
@pytest.mark.parametrize("lora", [False, 4])
def test_a_trials_model_is_gone_before_the_next_one_loads(
    sweep, steps, fake_engine, steady_model, monkeypatch, lora, fault
):
    monkeypatch.setattr(disk, "MAX_MERGED_BYTES", 0)  # So the model is loaded once more, for the winner's adapter.
    steps.faults["learning_rate=1e-05", 3] = fault
    weights, alive, load_model = [], [], train.load_model

    def load(*arguments, **options):
        alive.append([weight() is not None for weight in weights])
        model = load_model(*arguments, **options)
        weights.append(weakref.ref(model.get_input_embeddings().weight))
        return model

    monkeypatch.setattr(train, "load_model", load)
    gc.disable()
    try:
        sweep(RATES, engine="process", lora=lora, **{"model": steady_model} if lora else {})
    finally:
        gc.enable()
    assert alive == [[], [False], [False, False]][: 3 if lora else 2]


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"trainer.lr_scheduler_type": ["cosine", "cosin"]}, "The trial trainer.lr_scheduler_type=cosin:"),
        ({"max_length": [64, 2]}, "The trial max_length=2:"),
        ({"model": ["TINY", "./absent"]}, "is not a folder"),
        ({"dataset": ["COLOURS", "OTHER"]}, "would be scored on different rows"),
    ],
)
def test_a_fault_in_the_last_trial_is_found_before_the_first_starts(sweep, tmp_path, vary, message):
    (tmp_path / "other.json").write_text(sweep.flags["dataset"].read_text().replace("7 colour", "8 colour"))
    paths = {"TINY": sweep.flags["model"], "COLOURS": sweep.flags["dataset"], "OTHER": tmp_path / "other.json"}
    sweep({key: [str(paths.get(value, value)) for value in values] for key, values in vary.items()}, status=2)
    assert message in sweep.err
    assert not sweep.folder.exists()


def test_a_folder_takes_neither_other_flags_nor_other_rows_nor_a_run(sweep):
    sweep(RATES)
    sweep(RATES, status=2, max_steps=6)
    assert "--max_steps was 4 and is now 6" in sweep.err
    sweep(RATES, status=2, output_dir=sweep.folder / "learning_rate=0.01")
    assert "is not a sweep" in sweep.err
    sweep.flags["dataset"].write_text(sweep.flags["dataset"].read_text().replace("blue", "grey"))
    sweep(RATES, status=2)
    assert "the data changed" in sweep.err


def test_earlier_trials_are_scored_again_by_a_changed_scorer(sweep, tmp_path):
    scorer = tmp_path / "constant.py"
    scorer.write_text("def score(predictions, references):\n    return {'final': 0.25}\n")
    sweep({"lora": [2]}, score=f"{scorer}:score")
    scorer.write_text("def score(predictions, references):\n    return {'final': 0.5 + 0}\n")
    assert [trial["score"] for trial in sweep({"lora": [2, 4]}, score=f"{scorer}:score")] == [0.5, 0.5]


def test_a_trial_of_all_weights_keeps_one_copy_of_them(sweep):
    sweep(RATES)
    assert not sweep.files("*=*/*/optimizer*")
    assert len({path.stat().st_ino for path in sweep.folder.glob("*/*/*.safetensors")}) == 2


def test_keep_checkpoints_leaves_trials_as_train_does(sweep):
    sweep(RATES, keep_checkpoints=2)
    assert len(sweep.files("*=*/*/optimizer.pt")) == 4


def test_of_a_large_model_only_the_winners_adapter_is_merged(sweep, job, monkeypatch):
    monkeypatch.setattr(disk, "MAX_MERGED_BYTES", 0)
    first, second = sweep(RATES, lora=4)
    assert sweep.files("*=*/best") == [f"{first['folder']}/best"]
    assert cli.run(["eval", str(sweep.folder / second["folder"])]) == 0
    for trial in (first, second):
        alone = job(name=trial["folder"], lora=4, **trial["settings"])["output_dir"]
        assert same_run(sweep.folder / trial["folder"], alone)


def test_a_disk_that_holds_one_run_and_not_all_is_refused(sweep, monkeypatch):
    weights = (sweep.flags["model"] / "model.safetensors").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=6 * weights))
    sweep({"seed": list(range(8))}, status=2)
    assert "These 8 trials do not fit" in sweep.err
    assert len(sweep({"seed": [0]})) == 1


@pytest.mark.ranks
def test_with_several_gpus_each_trial_has_its_own_ranks(sweep, steady_model):
    flags = {"model": steady_model, "test_dataset": tiny.write_dataset(sweep.folder.with_name("test.json"))}
    trials = sweep({"learning_rate": [1e30, 1e-2]}, gpus=2, eval_steps=4, **flags)
    assert [trial["status"] for trial in trials] == ["finished", "diverged"]
    assert sweep.files("*=*/test.json") == ["learning_rate=0.01/test.json"]


@pytest.mark.ranks
def test_with_several_gpus_a_winner_that_lacks_a_score_answers_the_test_set(sweep, steady_model, tmp_path):
    (tmp_path / "flaky.py").write_text(
        "def score(predictions, references, calls=[]):\n"
        "    calls.append(1)\n"
        "    return {'final': 1 / (len(calls) != 4)}\n"
    )
    flags = {"model": steady_model, "test_dataset": tiny.write_dataset(tmp_path / "test.json")}
    sweep({"seed": [1]}, status=3, gpus=2, score=f"{tmp_path}/flaky.py:score", **flags)
    assert json.loads((sweep.folder / "seed=1/test.json").read_text())["status"] == "scored"
