from pathlib import Path

import pytest

from sft.errors import InputError
from sft.run.folder import RunFolder
from sft.run.inherit import ModelRef, locate_model, resolve_model, settings_from_run
from sft.settings.inference import ServeSettings


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = RunFolder(Path("run"))
    run.update(best_step=2, settings={"model": "m", "system": "Be brief.", "yarn_factor": 2.0})
    for folder in (run.best, run.checkpoint(4), run.path / "copy", Path("plain")):
        folder.mkdir()
    (run.checkpoint(4) / "adapter_config.json").touch()
    Path("link").symlink_to(run.checkpoint(4))
    return run


@pytest.mark.parametrize(
    ("path", "folder", "step", "facts"),
    [
        ("run", "best", 2, {"names_run", "is_best"}),
        ("run/best", "best", 2, {"is_best"}),
        ("run/checkpoint-4", "checkpoint-4", 4, {"is_checkpoint", "is_adapter"}),
        ("link", "checkpoint-4", 4, {"is_checkpoint", "is_adapter"}),
        ("run/copy", "copy", None, set()),
    ],
)
def test_a_path_in_a_run_gives_the_run_and_the_step(run, path, folder, step, facts):
    model = locate_model(path)
    assert (model.name, model.run.path, model.step) == (str(run.path / folder), run.path, step)
    assert model.record == run.read_record()
    assert {name for name in ("names_run", "is_best", "is_checkpoint", "is_adapter") if getattr(model, name)} == facts


def test_a_hub_id_or_a_plain_folder_has_no_run(run):
    assert locate_model("run/on-the-hub") == ModelRef("run/on-the-hub")
    assert locate_model("plain") == ModelRef(str(Path("plain").resolve()), Path("plain").resolve())


def test_a_missing_local_folder_still_has_its_run(run):
    model = locate_model("run/checkpoint-9", local_only=True)
    assert (model.run.path, model.step) == (run.path, None)


@pytest.mark.parametrize(
    ("flags", "system", "yarn_factor"),
    [
        ({"model": "run"}, "Be brief.", None),
        ({"model": "run/checkpoint-4"}, "Be brief.", 2),
        ({"model": "run/checkpoint-4", "system": "Hi", "yarn_factor": 3}, "Hi", 3),
        ({"model": "plain"}, None, None),
    ],
)
def test_a_model_inherits_the_flags_that_its_files_do_not_hold(run, flags, system, yarn_factor):
    settings = resolve_model(ServeSettings(**flags))
    assert (settings.system, settings.yarn_factor) == (system, yarn_factor)


def test_a_run_without_a_best_model_is_refused(run):
    run.best.rmdir()
    with pytest.raises(InputError, match=r"^run has no best/ yet"):
        resolve_model(ServeSettings(model="run"))


def test_a_constraint_that_is_given_replaces_a_blocks_constraint_of_any_kind(run):
    run.update(settings={"eval_dataset": {"a": {"path": "a.csv", "choices": ["yes", "no"]}}})
    assert settings_from_run(run, {"regex": "y+"}, named=True)["eval_dataset"] == {"a": {"path": "a.csv"}}
