"""A vLLM that is too old for a model is refused before anything starts."""

import os
from pathlib import Path

import pytest

from sft import cli
from sft.engine import versions
from sft.engine.launch.docker.launcher import DockerLauncher
from sft.engine.launch.process import ProcessLauncher
from sft.errors import InputError
from tests.support import tiny
from tests.support.fake_docker import IMAGE, image
from tests.support.servers import serving

NEEDS = "A llama model needs vLLM 0.30 or later"


@pytest.fixture(autouse=True)
def demanding_llama(monkeypatch, tmp_path):
    monkeypatch.setitem(versions._LEAST_VLLM, "llama", "0.30")
    monkeypatch.chdir(tmp_path)


def write_metadata(folder, name, version):
    (info := folder / f"{name}-{version}.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return folder


@pytest.fixture
def old_vllm(tmp_path, monkeypatch):
    """vLLM 0.26 in an environment of its own, and on PATH by a link. Starting it would leave a file."""
    write_metadata(tmp_path / "env/lib/python3.12/site-packages", "vllm", "0.26.0")
    script = tmp_path / "env/bin/vllm"
    script.parent.mkdir()
    script.write_text(f"#!/bin/sh\n# from vllm.entrypoints.cli.main import main\ntouch {tmp_path}/started\n")
    script.chmod(0o755)
    (tmp_path / "vllm").symlink_to(script)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return script


@pytest.mark.parametrize(
    ("version", "refused"),
    [
        ("0.29.1", True),
        ("0.4.0+cpu", True),
        ("0.30.0rc1", False),
        ("1.0", False),
        ("0.1.dev9+g7", False),
        (None, False),
    ],
)
def test_only_a_version_that_is_known_to_be_older_is_refused(version, refused):
    assert bool(versions.why_too_old(version, "llama")) == refused
    assert not versions.why_too_old(version, "a_type_that_we_do_not_know")


def test_the_version_is_the_one_that_the_command_would_import(old_vllm, tmp_path, monkeypatch):
    assert ProcessLauncher().vllm_version == "0.26.0"
    monkeypatch.setenv("PYTHONPATH", str(write_metadata(tmp_path / "ahead", "vllm", "0.32.0")))
    assert ProcessLauncher().vllm_version == "0.32.0"
    old_vllm.write_text('#!/bin/sh\nexec /elsewhere/vllm "$@"\n')
    assert ProcessLauncher().vllm_version is None


@pytest.mark.parametrize("command", ["train", "eval", "generate", "serve", "doctor"])
def test_each_command_names_the_version_before_anything_starts(old_vllm, model_dir, capsys, command):
    rows = ["--dataset", str(tiny.write_dataset(Path("rows.json")))]
    own = {"generate": [*rows, "--output", "out"], "serve": ["--port", "0"], "doctor": []}
    flags = own.get(command, [*rows, "--res_key", "res"])
    status = cli.run([command, "--model", str(model_dir), "--engine", "process", *flags])
    assert f"{NEEDS}, and this is 0.26.0" in "".join(capsys.readouterr())
    assert status == (1 if command == "doctor" else 2) and not Path("started").exists()


def test_a_stock_image_is_refused_by_its_tag_before_it_is_pulled(fake_docker, job):
    with pytest.raises(InputError, match=f"{NEEDS}, and this is 0.26.0"):
        job(vllm_image="vllm/vllm-openai:v0.26.0-cu129")
    assert not fake_docker.pulls and not fake_docker.created


def test_any_other_image_is_refused_by_what_it_holds(fake_docker, model_dir, tmp_path, capsys):
    packages = write_metadata(write_metadata(tmp_path / "packages", "vllm", "0.28.0"), "transformers", "5.5.3")
    fake_docker.images[IMAGE] = image(environment=[f"PYTHONPATH={packages}"])
    assert DockerLauncher(IMAGE).vllm_version is None
    flags = ["--model", str(model_dir), "--vllm_image", IMAGE]
    assert (cli.run(["serve", *flags, "--port", "0"]), cli.run(["doctor", *flags])) == (2, 1)
    doctor, serve = capsys.readouterr()
    assert f"{NEEDS}, and this is 0.28.0" in serve and NEEDS in doctor and "has transformers 5.5.3" in doctor
    assert not any("serve" in request["Cmd"] for request in fake_docker.created)


@pytest.mark.slow
def test_an_external_server_is_asked_for_its_version(job, mock_vllm, model_dir, tmp_path):
    with serving(model_dir, tmp_path) as url, pytest.raises(InputError, match=f"runs vLLM 0.26.0. {NEEDS}"):
        job(engine=url)
