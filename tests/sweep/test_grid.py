from pathlib import Path

import pytest

from sft import cli
from sft.settings import resolve
from sft.settings.sweep import SweepSettings
from sft.sweep.grid import expand_grid, name_of

BASE = {"model": "m", "dataset": "d.json"}


def grid(vary, **flags):
    return expand_grid(resolve(SweepSettings, BASE | flags | {"vary": vary}))


def test_every_combination_is_a_trial_in_a_folder_that_names_it():
    trials = grid('{"lora": [8, 32], "learning-rate": [1e-4, "3e-4"]}', batch_size=2)
    assert [trial.name for trial in trials] == [
        "learning_rate=0.0001_lora=8",
        "learning_rate=0.0003_lora=8",
        "learning_rate=0.0001_lora=32",
        "learning_rate=0.0003_lora=32",
    ]
    last = trials[-1]
    assert last.values == {"lora": 32, "learning_rate": 3e-4}
    assert (last.settings.lora, last.settings.learning_rate, last.settings.batch_size) == (32, 3e-4, 2)
    assert last.run.path.parent == Path("d_m_sweep").absolute()


@pytest.mark.parametrize("vary", ['{"trainer.weight_decay": [0, 0.1]}', "trainer: {weight_decay: [0, 0.1]}"])
def test_a_nested_key_leaves_the_rest_of_its_flag(vary):
    trials = grid(vary, trainer='{"warmup_steps": 3}')
    assert [trial.settings.trainer for trial in trials] == [
        {"warmup_steps": 3, "weight_decay": 0},
        {"warmup_steps": 3, "weight_decay": 0.1},
    ]


def test_the_grid_may_be_in_the_config_file(tmp_path):
    (tmp_path / "c.yaml").write_text("vary:\n  learning_rate: [1e-4, 3e-4]\n  lora: [null, 8]\n")
    trials = expand_grid(resolve(SweepSettings, BASE | {"config": tmp_path / "c.yaml"}))
    assert [tuple(trial.values.values()) for trial in trials] == [(1e-4, None), (1e-4, 8), (3e-4, None), (3e-4, 8)]


def test_a_varied_seed_leaves_the_seed_of_the_split():
    trials = grid({"seed": [0, 1]}, seed=7)
    assert [(t.values, t.settings.seed, t.settings.train_seed) for t in trials] == [
        ({"seed": 0}, 7, 0),
        ({"seed": 1}, 7, 1),
    ]


def test_a_varied_flag_need_not_be_given_too():
    given = {"dataset": "d", "lora_alpha": 4, "vary": {"model": ["a", "b"], "lora": [8]}}
    assert [trial.settings.model for trial in expand_grid(resolve(SweepSettings, given))] == ["a", "b"]


def test_names_are_distinct_file_names_without_folders_or_hosts():
    values = ["../../x", "/home/ada/x", "a b", "a,b", "", "é", "x" * 300, "x" * 301, "http://ada/x", ["a"], {"a": 1}]
    names = [name_of({"system": value}) for value in values]
    assert len(set(names)) == len(values)
    assert not [name for name in names if "/" in name or "ada" in name or len(name) > 60]
    assert len(name_of({f"trainer.field_{n}": "y" * 30 for n in range(20)})) < 200


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ("{", "give a mapping"),
        ("{}", "give a mapping"),
        ('{"lora": 8}', "needs a list"),
        ('{"lora": []}', "needs a list"),
        ('{"lora": [8], "lora": [16]}', "twice"),
        ('{"learning_rate": [1e-4, "0.0001"]}', "twice"),
        ('{"learning_rat": [1]}', "Did you mean learning_rate?"),
        ('{"learning_rate": [1e-4, -1]}', "--learning_rate: Input should be greater than 0"),
        ('{"lora": [8, null], "use_dora": [true]}', "Without an adapter"),
        ('{"epochs.many": [1]}', "epochs"),
        ('{"trainer": [{}], "trainer.optim": ["sgd"]}', "is a part of trainer"),
        ('{"trainer.hub_token": ["SECRET"]}', "HF_TOKEN"),
        ('{"trainer.tf32": [true, false]}', "would reach all trials"),
        ('{"seed": [1], "train_seed": [2]}', "Keep one"),
        *((f'{{"{flag}": [1]}}', "same rows") for flag in ("eval_rows", "eval_dataset.a", "test_dataset", "res_key")),
        *((f'{{"{flag}": [1]}}', "same way") for flag in ("score", "metric", "rubric", "lower_is_better")),
        *((f'{{"{flag}": [1]}}', "what is learned") for flag in ("output_dir", "gpus", "vllm", "push_to_hub")),
        ('{"dataset": ["./absent.json"]}', "There is no file"),
    ],
)
def test_a_bad_grid_gets_one_line_and_writes_nothing(vary, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.run(["sweep", "--model", "m", "--dataset", __file__, "--vary", vary]) == 2
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert message in output.err
    assert "SECRET" not in output.err
    assert not list(tmp_path.iterdir())
