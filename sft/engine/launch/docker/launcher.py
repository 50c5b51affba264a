"""Choose a vLLM image, and start `vllm serve` in a container of it."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from docker import APIClient
from docker.errors import NotFound

from sft.engine.launch.docker.daemon import DOCKER_ERRORS, Container, connect, describe_error, pull
from sft.engine.launch.docker.host import CONTAINER_VARIABLE, HostContainer
from sft.engine.launch.docker.spec import LABEL, ContainerSpec, mount_shared_dir, probe_container
from sft.engine.launch.driver import CudaVersion, driver_cuda
from sft.engine.launch.server import SOCKET, ServerSpec, SocketDir
from sft.engine.versions import check_vllm_version
from sft.engine.worker import watchdog
from sft.errors import InputError

STOCK_IMAGES = {
    (13, 0): "vllm/vllm-openai:v0.32.0",
    (12, 9): "vllm/vllm-openai:v0.32.0-cu129",
}
"""By the CUDA version that each is built with, newest first. `make lock` appends their digests."""
ARCHITECTURES = ("amd64", "arm64")
"""Each stock tag is a multi-platform image with both of these."""


def choose_stock_image(driver: CudaVersion | None, architecture: str) -> str:
    remedy = "Name an image that suits this machine with --vllm_image, or use --engine transformers."
    if architecture not in ARCHITECTURES:
        raise InputError(f"vLLM has no stock image for {architecture}. {remedy}")
    if driver is None:
        raise InputError(f"The stock vLLM image needs an NVIDIA GPU, and no driver is here. {remedy}")
    for cuda, image in STOCK_IMAGES.items():
        if cuda[0] <= driver[0]:  # Within a major version, an older driver runs newer programs.
            return image
    raise InputError(f"The stock vLLM images need a driver for CUDA 12, not {driver[0]}. Upgrade it. {remedy}")


class DockerLauncher:
    def __init__(self, image: str | None) -> None:
        with _docker_api() as api:
            self.host = HostContainer.find(api)
            self._architecture = api.version()["Arch"]
        self.image = image or choose_stock_image(driver_cuda(), self._architecture)
        # Until `prepare` has looked inside, only the name of a stock image tells.
        stock = re.match(r"vllm/vllm-openai:v(\d+\.\d+\.\d+)", self.image)
        self.vllm_version = stock[1] if stock else None
        self.transformers_version: str | None = None
        self._prepared: dict[Path, ContainerSpec] = {}

    def inspect_image(self) -> dict[str, Any] | None:
        """The output of `docker inspect`, or None if the image has not been pulled for this architecture."""
        with _docker_api() as api, suppress(NotFound):
            info = api.inspect_image(self.image)
            return info if info["Architecture"] == self._architecture else None
        return None

    def prepare(self, shared_dir: Path) -> ContainerSpec:
        """Pull the image if it is missing, and check that a container of it sees the same files in `shared_dir`."""
        if shared_dir in self._prepared:
            return self._prepared[shared_dir]
        mount_shared_dir(self.host, shared_dir)  # If this raises, it should do so before a pull of many minutes.
        spec = ContainerSpec(self.host, self.inspect_image() or self._pull_image(), shared_dir)
        shared_dir.mkdir(parents=True, exist_ok=True)
        _remove_unstarted_containers(spec.label)
        if isinstance(found := probe_container(spec), str):
            remedy = "Put --output_dir on a local disk or a Docker volume, and use an image that has python3."
            if self.host.info is None:
                remedy += f" If sft runs in a container, set {CONTAINER_VARIABLE} to its name."
            raise InputError(
                f"A container of {self.image} cannot share {shared_dir.parent} with the trainer ({found}). {remedy}"
            )
        self.vllm_version, self.transformers_version = found.get("vllm"), found.get("transformers")
        self._prepared[shared_dir] = spec
        return spec

    def start(self, spec: ServerSpec) -> "DockerServer":
        container_spec = self.prepare(spec.shared_dir)
        if self.vllm_version:  # It may not have been known until now.
            config = json.loads((spec.shared_dir / "model/config.json").read_bytes())
            check_vllm_version(self.vllm_version, config.get("model_type", ""))
        return DockerServer(container_spec, spec)

    def _pull_image(self) -> dict[str, Any]:
        with _docker_api() as api:
            pull(api, self.image, self._architecture)
        if info := self.inspect_image():
            return info
        raise InputError(f"{self.image} is not built for {self._architecture}. Name one that is with --vllm_image.")


class DockerServer:
    def __init__(self, container_spec: ContainerSpec, spec: ServerSpec) -> None:
        self.ipc_remedy: str | None = container_spec.host.ipc_remedy()
        with ExitStack() as cleanup:
            self._socket_dir = cleanup.enter_context(closing(SocketDir(spec.shared_dir)))
            self.socket = self._socket_dir.shortcut / SOCKET
            shared_dir = container_spec.container_path(spec.shared_dir)
            working_dir = str(container_spec.container_path(self._socket_dir.path))
            # The socket's path is relative, because the absolute one may exceed the limit of 107 bytes.
            serve = ["vllm", "serve", str(shared_dir / "model"), *spec.flags, "--uds", SOCKET]
            watchdog_script = shared_dir / "sft_inside" / Path(watchdog.__file__).name
            python_args = [str(watchdog_script), working_dir, *serve]
            gpu_uuids = [gpu_uuid(index) for index in spec.gpus]
            options, host_config = container_spec.build_options("vllm", python_args, gpu_uuids)
            options["working_dir"] = working_dir
            options["environment"] |= spec.environment
            host_config["mounts"] += container_spec.mount_weights(spec.weights)
            self._container = Container(options, host_config, spec.log)
            cleanup.pop_all()

    def ended(self, wait: float) -> int | None:
        return self._container.wait(wait)

    def stop(self) -> None:
        self._socket_dir.release()  # This comes first, because it stops vLLM even if Docker no longer answers.
        self._container.close()
        self._socket_dir.close()


def gpu_uuid(index: int) -> str:
    """A GPU's index here may differ from its index on the Docker host."""
    return f"GPU-{torch.cuda.get_device_properties(index).uuid}"


def _remove_unstarted_containers(label: str) -> None:
    """A process killed between creating a container and starting it leaves one that Docker never removes."""
    with _docker_api() as api:
        for container in api.containers(all=True, filters={"label": f"{LABEL}={label}", "status": "created"}):
            with suppress(NotFound):
                api.remove_container(container["Id"], v=True)


@contextmanager
def _docker_api() -> Iterator[APIClient]:
    try:
        with connect() as api:
            yield api
    except DOCKER_ERRORS as error:
        message = f"Docker refused a request ({describe_error(error)}). Check --vllm_image, and Docker."
        raise InputError(message) from error
