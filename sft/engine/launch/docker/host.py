"""The container that sft itself runs in, if any: finding it, sharing its mounts, and who owns what it writes."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from docker import APIClient
from docker.errors import NotFound

from sft.errors import InputError

CONTAINER_VARIABLE = "SFT_CONTAINER"
_PROC_SELF = Path("/proc/self")
_DOCKERENV = Path("/.dockerenv")


@dataclass(frozen=True)
class Mount:
    """Gives a sibling container one of our folders."""

    config: dict[str, Any]
    """An entry of the Docker API's `Mounts`."""
    path: Path
    """Where the sibling finds the folder. This is below the mount's target if a whole volume is mounted."""


@dataclass(frozen=True)
class HostContainer:
    info: dict[str, Any] | None
    """The output of `docker inspect`. None if sft runs directly on the Docker host."""
    rootless: bool = False

    @classmethod
    def find(cls, api: APIClient) -> Self:
        if name := os.environ.get(CONTAINER_VARIABLE):
            try:
                return cls(dict(api.inspect_container(name)))
            except NotFound:
                message = f"{CONTAINER_VARIABLE} names no container: {name!r}. Give the trainer's --name."
                raise InputError(message) from None
        for container_id in _guess_container_ids():
            with suppress(NotFound):
                return cls(dict(api.inspect_container(container_id)))
        return cls(None, rootless="name=rootless" in (api.info().get("SecurityOptions") or []))

    def mount(self, folder: Path, target: str, read_only: bool = False) -> Mount | None:
        """How a sibling can mount `folder` at `target`. None if the folder exists only inside this container."""
        folder = folder.resolve()
        config = {"Type": "bind", "Source": str(folder), "Target": target, "ReadOnly": read_only}
        if self.info is None:
            return Mount(config, Path(target))
        enclosing = [entry for entry in self.info["Mounts"] if folder.is_relative_to(entry["Destination"])]
        innermost = max(enclosing, key=lambda entry: len(Path(entry["Destination"]).parts), default=None)
        if innermost is None or innermost["Type"] not in ("bind", "volume"):
            return None
        relative = folder.relative_to(innermost["Destination"])
        if innermost["Type"] == "bind":
            return Mount(config | {"Source": str(innermost["Source"] / relative)}, Path(target))
        # Before Docker 26, a named volume can only be mounted whole.
        config |= {"Type": "volume", "Source": innermost["Name"], "VolumeOptions": {"NoCopy": True}}
        return Mount(config, Path(target, _volume_subpath(self.info, innermost["Destination"]), relative))

    def shm_config(self) -> dict[str, Any] | None:
        """The host config that gives a sibling our /dev/shm, which CUDA IPC may need. None if it cannot be shared."""
        if self.info is None:
            return {"ipc_mode": "host"}
        if any(entry["Destination"] == "/dev/shm" for entry in self.info["Mounts"]):
            mount = self.mount(Path("/dev/shm"), "/dev/shm")
            return {"mounts": [mount.config]} if mount else None
        mode = self.info["HostConfig"].get("IpcMode") or ""
        if mode == "shareable":
            return {"ipc_mode": f"container:{self.info['Id']}"}
        return {"ipc_mode": mode} if mode == "host" or mode.startswith("container:") else None

    def ipc_remedy(self) -> str:
        """For when CUDA IPC has failed. Some drivers need a shared PID namespace too, which a sibling never gets."""
        beside = "run vLLM beside the trainer with --engine process"
        return f"For CUDA IPC, {beside}" if self.shm_config() else f"Add `--ipc host` to `docker run`, or {beside}"

    def user(self) -> str:
        """A sibling runs as our user, so that it can enter the socket's folder and leaves only files that we own."""
        return "0:0" if self.rootless else f"{os.geteuid()}:{os.getegid()}"

    def userns_mode(self) -> str | None:
        """If the daemon remaps users, a uid must still mean the same user in both containers."""
        if self.info is None:
            return "host"
        return self.info["HostConfig"].get("UsernsMode") or None


def in_container() -> bool:
    return _DOCKERENV.exists()


def _guess_container_ids() -> Iterator[str]:
    """Most reliable first. A container that joins another's network gets that one's /etc/hostname too."""
    with suppress(OSError):
        yield from re.findall(r"[/-]([0-9a-f]{64})\b", (_PROC_SELF / "cgroup").read_text())[-1:]
        # Match the mount point too, because a host's own mount table names all of its containers.
        yield from re.findall(r"/([0-9a-f]{64})/\S*hostname /etc/hostname ", (_PROC_SELF / "mountinfo").read_text())
    if in_container() and re.fullmatch(r"[0-9a-f]{12}", socket.gethostname()):
        yield socket.gethostname()


def _volume_subpath(info: dict[str, Any], destination: str) -> str:
    for entry in info["HostConfig"].get("Mounts") or []:
        if entry["Target"] == destination:
            return (entry.get("VolumeOptions") or {}).get("Subpath", "")
    return ""


@contextmanager
def chown_to_user(folder: Path) -> Iterator[None]:
    """On exit, give the files that a container's root wrote in `folder` to the user who owns it or its parent."""
    folder = folder.resolve()
    new_parents = [parent for parent in folder.parents if not parent.exists()]
    owner = _find_non_root_owner(folder)
    try:
        yield
    finally:
        if owner and os.geteuid() == 0 and in_container():
            contents = [Path(root, name) for root, folders, files in os.walk(folder) for name in [*folders, *files]]
            for path in [*new_parents, folder, *contents]:
                with suppress(OSError):  # Some network file systems have no owners to change.
                    if path.lstat().st_uid == 0:
                        os.lchown(path, *owner)


def _find_non_root_owner(folder: Path) -> tuple[int, int] | None:
    """The uid and gid of `folder`, or else of its nearest existing parent."""
    parent = next((parent for parent in folder.parents if parent.exists()), None)
    if parent is None:
        return None
    for path in (folder, parent):
        if path.exists() and (stat := path.stat()).st_uid != 0:
            return stat.st_uid, stat.st_gid
    return None
