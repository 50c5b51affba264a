from contextlib import closing

import pytest

from sft import cli
from tests.support.fake_docker import IMAGE, FakeDocker, image


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    """Returns the exit status, and the text of each result by `level subject`."""
    monkeypatch.chdir(tmp_path)

    def run(*flags):
        status = cli.run(["doctor", *map(str, flags)])
        lines = capsys.readouterr().out.splitlines()
        assert not list(tmp_path.iterdir())
        return status, {" ".join(line[:23].split()): line[24:] for line in lines}

    return run


def test_with_no_flags_it_checks_the_machine(doctor):
    status, results = doctor()
    assert status == 0
    assert {"ok Hub token", "ok GPU", "ok bitsandbytes", "ok disk", "ok RAM", "ok engine"} <= results.keys()


def test_with_a_training_command_it_checks_that_runs_needs(doctor, model_dir):
    status, results = doctor("--model", model_dir, "--dataset", "unread.json", "--lora", "--learning_rate", "1e-4")
    assert status == 0
    assert "the run needs" in results["ok disk"]


def test_one_failure_does_not_hide_the_next(doctor):
    status, results = doctor("--model", "./absent", "--engine", "docker")
    assert status == 1
    assert "not a folder" in results["failure model"]
    assert "no Docker socket" in results["failure engine"]


def test_more_gpus_than_there_are_is_a_failure(doctor, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda *_: "A GPU")
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda *_: (9, 0))
    no_bitsandbytes = ["--trainer", '{"optim": "adamw_torch"}']
    assert "more than the 2 visible" in doctor("--gpus", 3, *no_bitsandbytes)[1]["failure GPU"]
    assert "more than the 2 visible" in doctor("--engine_gpus", 2, *no_bitsandbytes)[1]["failure GPU"]


def test_it_tries_the_volume_with_an_image_that_is_here_and_pulls_none(doctor, monkeypatch):
    monkeypatch.setattr("sft.doctor.services.driver_cuda", lambda: (12, 6))
    with closing(FakeDocker()) as fake:
        monkeypatch.setenv("DOCKER_HOST", f"unix://{fake.socket}")
        fake.images[IMAGE] = image(environment=["CUDA_VERSION=13.0.1"])
        status, results = doctor("--vllm_image", IMAGE)
        assert status == 1
        assert {"ok socket", "failure driver", "ok volume"} <= results.keys()
        assert "docker pull example/other" in doctor("--vllm_image", "example/other")[1]["warning volume"]
        assert not fake.pulls and not fake.containers


def test_a_server_given_by_url_is_not_called_a_child_process(doctor):
    assert "is to answer at http://127.0.0.1:1" in doctor("--engine", "http://127.0.0.1:1")[1]["ok engine"]
