"""Reaching the Docker engine."""

import os
from pathlib import Path

from docker import APIClient
from docker.errors import APIError, DockerException
from requests import RequestException
from urllib3.exceptions import HTTPError

from sft.errors import InputError, one_line

DEFAULT_SOCKET = Path("/var/run/docker.sock")
FAILURES = (DockerException, RequestException, HTTPError, OSError)
"""What a call to the engine can raise. The SDK lets its transport's errors through."""
PATIENCE = 180
"""Seconds for one call. Starting a container is slow while the host unpacks an image."""


def socket_path() -> Path | None:
    """None for an engine on another machine, with which no GPU, socket or lock can be shared."""
    host = os.environ.get("DOCKER_HOST")
    if not host:
        return DEFAULT_SOCKET
    return Path(host.removeprefix("unix://")) if host.startswith("unix://") else None


def is_there() -> bool:
    path = socket_path()
    try:
        return path is not None and path.is_socket()
    except PermissionError:
        return False


def connect() -> APIClient:
    path = socket_path()
    if path is None:
        raise InputError("A sibling must run on this machine. Set DOCKER_HOST to a unix:// socket, or unset it.")
    if not is_there():
        raise InputError(
            f"There is no Docker socket at {path}. Start Docker, add `-v {DEFAULT_SOCKET}:{DEFAULT_SOCKET}` to "
            "`docker run`, or choose another --engine."
        )
    if not os.access(path, os.W_OK):
        raise InputError(
            f"This user may not use {path}. Join its group: add `--group-add {path.stat().st_gid}` to `docker run`, "
            "or on the host add the user to the group `docker`."
        )
    try:
        return APIClient(f"unix://{path}", version="auto", timeout=PATIENCE)
    except FAILURES as error:
        raise InputError(f"Docker does not answer at {path} ({explain(error)}). Start or restart it.") from error


def explain(error: BaseException) -> str:
    """The engine's own words, without the request around them."""
    said = " ".join(str(error.explanation).split()) if isinstance(error, APIError) else one_line(error)
    return f"{said:.400}"
