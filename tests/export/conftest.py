import shutil
from pathlib import Path

import pytest

import sft
from sft import cli
from tests.support import fake_llama_cpp, tiny


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SFT_API_KEY", raising=False)


@pytest.fixture(scope="session")
def trained(model_dir, tmp_path_factory):
    """A finished run that has learned the colours. Its best step is 60, and it has kept step 30."""
    folder = tmp_path_factory.mktemp("trained")
    recipe = {"max_steps": 60, "eval_steps": 30, "learning_rate": 3e-3, "max_new_tokens": 8, "keep_checkpoints": 2}
    dataset = tiny.write_dataset(folder / "colours.json")
    result = sft.train_and_evaluate(
        model_dir, dataset, None, "res", output_dir=folder / "run", system="It's {{ brief }}.", **recipe
    )
    assert (result["best_step"], result["metrics"][60]["final"]) == (60, 1)
    return folder / "run"


@pytest.fixture
def run(trained):
    """A copy of it to change."""
    return Path(shutil.copytree(trained, "run"))


@pytest.fixture
def export(capsys):
    """Returns stdout and stderr, once the command has ended with `status`."""

    def command(source, format, output, *more, status=0):
        capsys.readouterr()
        ended = cli.run(["export", str(source), "--format", format, "--output", str(output), *map(str, more)])
        printed = capsys.readouterr()
        assert ended == status, printed.err
        assert not [*Path(output).parent.glob(".sft-export-*"), *Path(output).parent.glob(".partial-*")]
        return printed

    return command


@pytest.fixture
def llama_cpp(tmp_path):
    return fake_llama_cpp.install(tmp_path / "llama.cpp")
