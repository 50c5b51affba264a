import os
import shutil
from contextlib import closing

import pytest

from tests.support import images, tiny
from tests.support.docker_host import DockerHost
from tests.support.mock_control import eventually


@pytest.fixture(scope="session")
def docker_socket(tmp_path_factory):
    """The socket of a Docker daemon that has this checkout's trainer image and the mock vLLM's."""
    socket = os.environ.get("SFT_TEST_DOCKER")
    if not socket:
        pytest.exit("These tests need a Docker daemon of their own: run `.ci/with-docker make test-docker` as root.", 2)
    with closing(DockerHost(socket)) as host:
        if not host.api.images(images.BASE):
            images.build_base(socket, tmp_path_factory.mktemp("base"))
    build = images.build_trainer(socket)
    assert build.returncode == 0, build.stderr
    images.build_mock_vllm(socket, tmp_path_factory.mktemp("mock"))
    return socket


@pytest.fixture
def host(docker_socket, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{docker_socket}")
    with closing(DockerHost(docker_socket)) as host:
        yield host
    with closing(DockerHost(docker_socket)) as host:
        eventually(lambda: not host.siblings())


@pytest.fixture
def workspace(model_dir, tmp_path):
    folder = tmp_path / "my work, (é)"
    shutil.copytree(model_dir, folder / "tiny")
    tiny.write_dataset(folder / "colours.json")
    return folder
