"""However a run ends, its sibling container is removed. Success is in test_real_runs.py."""

import json
from dataclasses import replace

import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sft.engine.launch.docker.launcher import DockerLauncher
from sft.errors import EngineError
from tests.support.docker_host import read_record, train_flags
from tests.support.images import MOCK_VLLM
from tests.support.mock_control import eventually

pytestmark = pytest.mark.docker


def is_scored(run):
    first = run / "eval_steps/eval_0.json"
    return first.exists() and json.loads(first.read_text())["status"] == "scored"


def start_endless_run(host, workspace, *options, output="run"):
    """Returns the trainer's container, once it is past its first evaluation, and the sibling in which vLLM sleeps."""
    before = set(host.engines())
    trainer = host.start("-v", f"{workspace}:/workspace", *options, arguments=train_flags(steps=10**6, output=output))
    host.wait_for(trainer, lambda: is_scored(workspace / output))
    (sibling,) = set(host.engines()) - before
    return trainer, sibling


def test_ctrl_c_and_docker_stop_each_end_their_own_sibling_only(host, workspace):
    first, _ = start_endless_run(host, workspace, output="first")
    second, seconds_sibling = start_endless_run(host, workspace, output="second")
    host.api.kill(first, "SIGINT")
    assert host.finish(first)[0] == 130
    assert host.siblings() == host.engines() == [seconds_sibling]
    host.api.stop(second, timeout=300)
    assert host.finish(second)[0] == 143
    assert not host.siblings()
    assert read_record(workspace / "first")["status"] == read_record(workspace / "second")["status"] == "interrupted"


def test_sigkill_ends_the_sibling(host, workspace):
    trainer, _ = start_endless_run(host, workspace, "--ipc", "shareable")
    host.api.kill(trainer, "SIGKILL")
    assert host.finish(trainer)[0] == 137
    eventually(lambda: not host.siblings())


def test_ctrl_c_while_the_sibling_starts_ends_it(host, workspace):
    options = ["-v", f"{workspace}:/workspace", "-e", "VLLM_MOCK_FAULT=hang_at_start"]
    trainer = host.start(*options, arguments=train_flags())
    host.wait_for(trainer, lambda: host.siblings(name="sft-vllm"))
    host.api.kill(trainer, "SIGINT")
    assert host.finish(trainer)[0] == 130
    assert not host.siblings()


def test_a_failure_in_training_ends_the_sibling(host, job):
    def fail(*arguments, **options):
        raise MemoryError(f"with {len(host.engines())} engine")

    # With the 8-bit optimizer, the first step would be that of the check before training.
    with register_optimizer_step_pre_hook(fail), pytest.raises(MemoryError, match="with 1 engine"):
        job(vllm_image=MOCK_VLLM, trainer={"optim": "adamw_torch"})
    assert not host.siblings()


def test_a_sibling_that_dies_at_start_has_its_cause_shown_and_its_log_saved(host, job, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MOCK_FAULT", "die_at_start")
    with pytest.raises(EngineError, match="status 1 while starting: ValueError: Free memory"):
        job(vllm_image=MOCK_VLLM)
    assert "Engine core failed" in (tmp_path / "run/logs/vllm.log").read_text()
    assert not host.siblings()


def test_a_start_that_times_out_ends_the_sibling(host, job, monkeypatch):
    monkeypatch.setenv("VLLM_MOCK_FAULT", "hang_at_start")
    with pytest.raises(EngineError, match="no progress"):
        job(vllm_image=MOCK_VLLM, stall_timeout=2)
    assert not host.siblings()


def test_a_sibling_that_docker_cannot_give_a_gpu_is_not_left_behind(host, job, monkeypatch):
    start = DockerLauncher.start
    monkeypatch.setattr(DockerLauncher, "start", lambda self, spec: start(self, replace(spec, gpus=[0])))
    monkeypatch.setattr("sft.engine.launch.docker.launcher.gpu_uuid", lambda gpu: "GPU-absent")
    with pytest.raises(EngineError, match="Docker could not start"):
        job(vllm_image=MOCK_VLLM)
    eventually(lambda: not host.siblings())


def test_a_sibling_that_someone_kills_is_replaced(host, job):
    def score(predictions, references):
        for engine in host.engines():
            host.api.kill(engine)
        return {"final": 1.0}

    assert sorted(job(score, vllm_image=MOCK_VLLM, max_steps=2)["metrics"]) == [0, 2]
    assert not host.siblings()
