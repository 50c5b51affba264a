"""Sibling containers on the fake Docker daemon, with the mock vLLM inside."""

import json
import logging
from functools import partial
from types import SimpleNamespace

import pytest

from sft.engine.launch.docker.daemon import connect
from sft.engine.launch.docker.launcher import DockerLauncher
from sft.engine.launch.docker.spec import LABEL
from sft.engine.launch.server import ServerSpec
from sft.engine.pool import EnginePool
from sft.engine.vllm import VllmServer
from sft.errors import EngineError, InputError
from tests.support import tiny
from tests.support.fake_docker import IMAGE


@pytest.fixture
def inside(fake_docker, monkeypatch):
    """Pretends that this process runs in a container with these mounts."""

    def enter(*mounts, ipc="private"):
        info = {"Id": "me", "Name": "/me", "Mounts": list(mounts), "HostConfig": {"IpcMode": ipc}}
        fake_docker.host_containers["me"] = info
        monkeypatch.setenv("SFT_CONTAINER", "me")

    return enter


def bind(source, destination):
    return {"Type": "bind", "Source": str(source), "Destination": str(destination)}


def test_a_run_whose_folder_has_another_name_on_the_host(fake_docker, inside, mock_vllm, job, tmp_path, caplog):
    (tmp_path / "out").mkdir()
    (tmp_path / "on-the-host").symlink_to(tmp_path / "out")
    inside(bind(tmp_path / "on-the-host", tmp_path / "out"), bind(fake_docker.socket, "/var/run/docker.sock"))
    with caplog.at_level(logging.INFO):
        result = job(name="out/run", vllm_image=IMAGE, max_steps=2)
    assert tiny.evaluation(result["output_dir"], 2)["decoding"]["engine"] == "vllm"
    probe, engine = fake_docker.created
    assert probe["HostConfig"]["Mounts"] == engine["HostConfig"]["Mounts"]
    assert engine["HostConfig"]["Mounts"][0]["Source"] == str(tmp_path / "on-the-host/run/.exchange")
    assert "docker.sock" not in json.dumps(engine)
    assert "through files, not by CUDA IPC: there is no GPU" in caplog.text
    assert not fake_docker.containers and not mock_vllm.survivors()


def test_a_sibling_that_sees_other_files_is_refused(fake_docker, inside, tmp_path):
    (tmp_path / "other/.exchange").mkdir(parents=True)
    inside(bind(tmp_path / "other", tmp_path / "run"))
    with pytest.raises(InputError, match=r"cannot share .*run with the trainer \(FileNotFoundError"):
        DockerLauncher(IMAGE).prepare(tmp_path / "run/.exchange")
    assert not fake_docker.containers


def test_a_volume_whose_locks_do_not_reach_the_sibling_is_refused(fake_docker, tmp_path, monkeypatch):
    monkeypatch.setattr("sft.engine.launch.server.fcntl.lockf", lambda *arguments: None)
    with pytest.raises(InputError, match="file lock does not hold"):
        DockerLauncher(IMAGE).prepare(tmp_path / ".exchange")


def test_a_folder_on_no_volume_is_refused_before_any_pull(fake_docker, inside, tmp_path):
    inside(bind("/data", "/out"))
    with pytest.raises(InputError, match="not on a volume"):
        DockerLauncher("example/huge:1").prepare(tmp_path / ".exchange")
    assert not fake_docker.pulls


def test_a_sibling_gets_the_gpu_by_uuid_and_neither_network_nor_secrets(fake_docker, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda number: SimpleNamespace(uuid=f"of-{number}"))
    for name in ("HF_TOKEN", "VLLM_API_KEY", "WANDB_API_KEY"):
        monkeypatch.setenv(name, "secret-value")
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "0")
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "0")
    DockerLauncher(IMAGE).start(
        ServerSpec(tmp_path, ["--chat-template", "$(a b)"], tmp_path / "log", gpus=[1, 2])
    ).stop()
    request = fake_docker.created[-1]
    host = request["HostConfig"]
    assert [devices["DeviceIDs"] for devices in host["DeviceRequests"]] == [["GPU-of-1", "GPU-of-2"]]
    assert "NVIDIA_VISIBLE_DEVICES=GPU-of-1,GPU-of-2" in request["Env"]
    assert {"VLLM_USE_DEEP_GEMM=0", "VLLM_SERVER_DEV_MODE=1"} < {*request["Env"]}
    assert (host["NetworkMode"], host["IpcMode"], host["AutoRemove"]) == ("none", "host", True)
    assert not {"PortBindings", "PidMode", "VolumesFrom"} & host.keys()
    assert "secret-value" not in json.dumps(request)
    assert "$(a b)" in request["Cmd"]


def test_a_container_that_cannot_start_is_removed_and_explained(fake_docker, tmp_path):
    launcher = DockerLauncher(IMAGE)
    launcher.prepare(tmp_path)
    fake_docker.start_error = 'could not select device driver "" with capabilities: [[gpu]]'
    with pytest.raises(EngineError, match="Install the NVIDIA Container Toolkit"):
        launcher.start(ServerSpec(tmp_path, [], tmp_path / "log", []))
    assert not fake_docker.containers and not list(tmp_path.iterdir())


def test_docker_going_away_during_a_run_is_an_engine_error_and_not_an_input_error(fake_docker, tmp_path):
    launcher = DockerLauncher(IMAGE)
    launcher.prepare(tmp_path)
    fake_docker.socket.unlink()
    with pytest.raises(EngineError, match="no Docker socket"):
        launcher.start(ServerSpec(tmp_path, [], tmp_path / "log", []))


def test_a_sibling_that_dies_at_start_has_its_cause_shown(fake_docker, mock_vllm, job, tmp_path):
    mock_vllm.inject("die_at_start")
    with pytest.raises(EngineError, match="status 1 while starting: ValueError: Free memory"):
        job(vllm_image=IMAGE)
    assert "Engine core failed" in (tmp_path / "run/logs/vllm.log").read_text()
    assert not fake_docker.containers and not mock_vllm.survivors()


def test_only_this_runs_unstarted_container_is_removed(fake_docker, tmp_path):
    labels = [DockerLauncher(IMAGE).prepare(tmp_path / name).label for name in ("ours", "theirs")]
    with connect() as api:
        _, theirs = (api.create_container(IMAGE, labels={LABEL: label})["Id"] for label in labels)
    DockerLauncher(IMAGE).prepare(tmp_path / "ours")
    assert list(fake_docker.containers) == [theirs]


def test_weights_are_mounted_read_only_where_a_volume_holds_them_and_else_copied(fake_docker, inside, tmp_path):
    for name in ("volume/exchange/model", "volume/blobs", "unshared"):
        (tmp_path / name).mkdir(parents=True)
    linked = tmp_path / "a.safetensors"
    copied = tmp_path / "unshared/b.safetensors"
    shared_dir = tmp_path / "volume/exchange"
    (tmp_path / "volume/blobs/123").write_text("a")
    linked.symlink_to("volume/blobs/123")
    copied.write_text("b")
    inside(bind(tmp_path / "volume", tmp_path / "volume"))
    DockerLauncher(IMAGE).start(
        ServerSpec(shared_dir, [], tmp_path / "log", [], [linked, copied], controlled=False)
    ).stop()
    request = fake_docker.created[-1]
    mount = request["HostConfig"]["Mounts"][-1]
    assert (mount["Source"], mount["ReadOnly"]) == (str(tmp_path / "volume/blobs"), True)
    assert str((shared_dir / "model/a.safetensors").readlink()) == f"{mount['Target']}/123"
    assert (shared_dir / "model/b.safetensors").read_text() == "b"
    assert not (shared_dir / "model/b.safetensors").is_symlink()
    assert "VLLM_SERVER_DEV_MODE=0" in request["Env"]


def test_replicas_get_their_own_containers_folders_and_gpus(fake_docker, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda number: SimpleNamespace(uuid=f"of-{number}"))
    (tmp_path / "model").mkdir()
    start = partial(VllmServer, DockerLauncher(IMAGE), stall_timeout=1)
    pool = EnginePool(start, ServerSpec(tmp_path, [], tmp_path / "vllm.log", []), [[0, 1], [2, 3]])
    pool.start(write_config=lambda folder: None)
    pool.stop()
    hosts = [request["HostConfig"] for request in fake_docker.created if "serve" in request["Cmd"]]
    assert [(host["Mounts"][0]["Source"], host["DeviceRequests"][0]["DeviceIDs"]) for host in hosts] == [
        (str(tmp_path / "replica-0"), ["GPU-of-0", "GPU-of-1"]),
        (str(tmp_path / "replica-1"), ["GPU-of-2", "GPU-of-3"]),
    ]


@pytest.mark.parametrize(("ipc", "remedy"), [("private", "Add `--ipc host`"), ("host", "For CUDA IPC, run vLLM")])
def test_cuda_ipc_is_tried_whatever_the_containers_share(fake_docker, inside, tmp_path, monkeypatch, ipc, remedy):
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda number: SimpleNamespace(uuid="0"))
    inside(bind(tmp_path, tmp_path), ipc=ipc)
    server = VllmServer(DockerLauncher(IMAGE), ServerSpec(tmp_path, [], tmp_path / "log", [0]), stall_timeout=1)
    server.stop()
    server.client.try_transport = lambda transport, device: None
    assert (server.try_ipc(), server.uses_ipc) == (None, True)
    server.client.try_transport = lambda transport, device: "the handle is invalid"
    assert server.try_ipc().startswith(f"the handle is invalid. {remedy}") and not server.uses_ipc
