"""The package away from its checkout. Its dependencies are borrowed from the environment of the tests."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import tiny

ROOT = Path(__file__).parents[1]


@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_command_runs_the_main_job(source, tmp_path, model_dir, mock_vllm):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    subprocess.run([*pip, "--python", venv / "bin/python", "install", "--no-deps", package], check=True)
    (site,) = venv.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def output(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    assert str(site) in output(venv / "bin/python", "-c", "import sft; print(sft.__file__)")
    flags = ["--model", model_dir, "--dataset", tiny.write_dataset(tmp_path / "d.json"), "--max_steps", "2"]
    assert "Best model" in output(venv / "bin/sft", *flags, "--engine", "process")
    assert (tmp_path / "d_tiny/best/model.safetensors").is_file()
