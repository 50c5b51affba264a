"""Check what a run talks to: the engine, with Docker if vLLM runs in a container, and the Hub."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from huggingface_hub import constants, get_token

from sft.doctor.hardware import nearest_existing
from sft.doctor.result import CheckResult, failure, ok, warning
from sft.doctor.weight_sync import check_ipc
from sft.engine.launch.choice import choose_launcher
from sft.engine.launch.docker.daemon import socket_path
from sft.engine.launch.docker.host import in_container
from sft.engine.launch.docker.launcher import STOCK_IMAGES, DockerLauncher
from sft.engine.launch.docker.spec import image_environment, mount_shared_dir
from sft.engine.launch.driver import CudaVersion, driver_cuda, parse_cuda, show
from sft.engine.launch.process import ProcessLauncher
from sft.engine.launch.server import Launcher
from sft.engine.versions import check_vllm_version, release_of
from sft.errors import InputError, one_line
from sft.export.hub.repository import HubUnreachableError, Repository, identify
from sft.settings import EngineSettings

_VLLM_OLDEST_GPU = (7, 5)


def check_engine(
    settings: EngineSettings, folder: Path, model_type: str | None, weight_bytes: int | None
) -> Iterator[CheckResult]:
    """Pulls no image, and leaves no file in or near the run's `folder`."""
    try:
        launcher = choose_launcher(settings)
        yield from check_vllm_kernels(launcher)
        if isinstance(launcher, DockerLauncher):
            yield from _check_docker(launcher, folder, weight_bytes)
        elif settings.engine_is_url:
            yield ok("engine", f"vLLM is to answer at {settings.engine}. `train` checks that server; this does not.")
        elif launcher:
            yield ok("engine", "vLLM runs as a child process.")
        else:
            yield ok("engine", "transformers answers, without vLLM.")
        if launcher and launcher.vllm_version:
            yield _check_version(launcher.vllm_version, model_type)
        if isinstance(launcher, DockerLauncher):
            yield from check_image_transformers(launcher)
        elif in_container() and nearest_existing(folder).stat().st_dev == Path("/").stat().st_dev:
            message = f"{folder} is not on a volume, so it ends with this container."
            yield warning("volume", message, 'Add `-v "$PWD":/workspace` to `docker run`.')
    except InputError as error:
        yield CheckResult("failure", "engine", str(error))


def _check_docker(launcher: DockerLauncher, folder: Path, weight_bytes: int | None) -> Iterator[CheckResult]:
    container = launcher.host.info
    where = f"in the container {container['Name'].lstrip('/')}" if container else "on its host"
    yield ok("socket", f"Docker answers at {socket_path()}, and sft runs {where}.")
    yield from check_image(launcher)
    yield from _try_sibling(launcher, folder, weight_bytes)


def _check_version(version: str, model_type: str | None) -> CheckResult:
    try:
        check_vllm_version(version, model_type or "")
    except InputError as error:
        return CheckResult("failure", "vLLM", str(error))
    return ok("vLLM", f"Its version is {version}.")


def check_image_transformers(launcher: DockerLauncher) -> Iterator[CheckResult]:
    """Yields nothing before `prepare` has looked inside the image."""
    theirs, ours = launcher.transformers_version, transformers.__version__
    if (their_release := release_of(theirs)) and their_release < (release_of(ours) or ()):
        yield warning(
            "vLLM",
            f"{launcher.image} has transformers {theirs}, and may misread the config.json that {ours} writes here.",
            "If vLLM fails or its answers are refused, name a newer image with --vllm_image.",
        )


def check_vllm_kernels(launcher: Launcher | None) -> Iterator[CheckResult]:
    """It is a failure only for a stock image. Any other vLLM may have been built for this GPU."""
    if not (isinstance(launcher, DockerLauncher | ProcessLauncher) and torch.cuda.is_available()):
        return
    if (capability := torch.cuda.get_device_capability()) < _VLLM_OLDEST_GPU:
        is_stock = isinstance(launcher, DockerLauncher) and launcher.image in STOCK_IMAGES.values()
        yield (failure if is_stock else warning)(
            "vLLM",
            f"{torch.cuda.get_device_name()} has compute capability {show(capability)}, and vLLM's published builds "
            f"have no kernels below {show(_VLLM_OLDEST_GPU)}.",
            "Use --engine transformers, or give --engine the URL of a vLLM on another machine.",
        )


def check_image(launcher: DockerLauncher) -> Iterator[CheckResult]:
    """Yields nothing if there is no driver, or the image's CUDA version is unknown."""
    if image := launcher.inspect_image():
        image_cuda = parse_cuda(image_environment(image).get("CUDA_VERSION"))
    else:
        image_cuda = next((cuda for cuda, name in STOCK_IMAGES.items() if name == launcher.image), None)
    driver = driver_cuda()
    if driver and image_cuda:
        yield check_image_driver(driver, launcher.image, image_cuda)


def check_image_driver(driver: CudaVersion, image: str, image_cuda: CudaVersion) -> CheckResult:
    message = f"The driver is for CUDA {show(driver)}, and {image} is built with {show(image_cuda)}."
    if image_cuda[0] > driver[0]:
        return failure("driver", message, f"Upgrade the driver, or name a CUDA {driver[0]} image with --vllm_image.")
    if image_cuda > driver:
        return warning("driver", message, "If vLLM reports an unsupported PTX version, upgrade the driver.")
    return ok("driver", message)


def _try_sibling(launcher: DockerLauncher, folder: Path, weight_bytes: int | None) -> Iterator[CheckResult]:
    mount_shared_dir(launcher.host, folder / "exchange")  # This raises if the folder is on no volume.
    if launcher.inspect_image() is None:
        message = f"{launcher.image} is not here yet, so neither the volume nor CUDA IPC was tried with it."
        yield warning("volume", message, f"Training pulls it and tries; to try now, `docker pull {launcher.image}`.")
        return
    existing = nearest_existing(folder)
    try:
        with tempfile.TemporaryDirectory(prefix=".sft-doctor-", dir=existing) as shared_dir:
            spec = launcher.prepare(Path(shared_dir))
            yield ok("volume", f"A container of {launcher.image} shares files, locks and sockets in {existing}.")
            if torch.cuda.is_available():
                yield check_ipc(spec, torch.device("cuda"), weight_bytes)
    except OSError as error:
        raise InputError(f"Cannot try the volume in {existing} ({one_line(error)}). Change --output_dir.") from error


def check_token() -> CheckResult:
    subject = "Hub token"
    token = get_token()
    if not token:
        return ok(subject, "There is none. Gated and private models need HF_TOKEN (`docker run -e HF_TOKEN`).")
    if constants.HF_HUB_OFFLINE:
        return ok(subject, "There is one, and HF_HUB_OFFLINE keeps it from being used or checked.")
    try:
        return ok(subject, f"The Hub knows it as {identify(token).name}.")
    except HubUnreachableError as error:
        remedy = "Check the network, or set HF_HUB_OFFLINE=1 to use what is already downloaded."
        return warning(subject, str(error), remedy)
    except InputError as error:
        return CheckResult("failure", subject, str(error))


def check_upload(repo_id: str) -> CheckResult:
    subject = "Hub upload"
    try:
        if Repository(repo_id).check_can_upload():
            return ok(subject, f"The token may push to {repo_id}, in private.")
    except InputError as error:
        return CheckResult("failure", subject, str(error))
    message = f"{repo_id} is not there yet, and this kind of token does not say whether it may create it."
    return warning(subject, message, "`train` finds out before it loads the model.")
