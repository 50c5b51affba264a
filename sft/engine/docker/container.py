"""One container, from its creation to its removal."""

import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sft.engine.docker.daemon import FAILURES, PATIENCE, connect, explain
from sft.errors import EngineError, InputError

_UNKNOWN_STATUS = -1


class Container:
    """Docker removes it when it ends, even if we are dead by then. So its output is copied to `log` as it comes."""

    def __init__(self, options: dict[str, Any], host_options: dict[str, Any], log: Path) -> None:
        try:
            self._api = connect()
        except InputError as error:  # Docker answered when the run began, so the input is not at fault.
            raise EngineError(str(error)) from error
        self._id: str | None = None
        self._status = _UNKNOWN_STATUS
        self._refusal: Exception | None = None
        self._settled, self._gone = threading.Event(), threading.Event()
        # In a thread, where no Ctrl-C can fall between creating the container and learning its id.
        threading.Thread(target=self._start, args=(options, host_options, log), daemon=True).start()
        try:
            self._settled.wait()
            if self._refusal:
                raise EngineError(f"Docker could not start vLLM's container: {_with_remedy(self._refusal)}")
        except BaseException:
            self.close()
            raise

    def ended(self, wait: float) -> int | None:
        """The exit status, once the container is gone and its log is complete."""
        return self._status if self._gone.wait(wait) else None

    def close(self) -> None:
        self._settled.wait()
        if self._id and (self._refusal or not self._gone.is_set()):
            with suppress(*FAILURES):  # Docker refuses if it is already removing it.
                self._api.remove_container(self._id, force=True, v=True)
        if not self._refusal:
            self._gone.wait(PATIENCE)
        self._api.close()

    def _start(self, options: dict[str, Any], host_options: dict[str, Any], log: Path) -> None:
        try:
            host = self._api.create_host_config(auto_remove=True, **host_options)
            # The proxy settings in Docker's config file may hold a password.
            self._id = self._api.create_container(host_config=host, use_config_proxy=False, **options)["Id"]
            # Both before the start, or a container that dies at once would take its output and status with it.
            output = self._api.attach(self._id, stream=True)
            threading.Thread(target=self._watch, args=(self._id, output, log), daemon=True).start()
            self._api.start(self._id)
        except Exception as error:
            self._refusal = error
        finally:
            self._settled.set()

    def _watch(self, container: str, output: Iterable[bytes], log: Path) -> None:
        copying = threading.Thread(target=_copy, args=(output, log), daemon=True)
        copying.start()
        with suppress(*FAILURES):
            self._status = self._api.wait(container, condition="removed")["StatusCode"]
        copying.join(PATIENCE)
        self._gone.set()


def _copy(output: Iterable[bytes], log: Path) -> None:
    with suppress(*FAILURES):
        for chunk in output:
            # Reading goes on when the disk is full: a container whose output is not read cannot even be removed.
            with suppress(OSError), log.open("ab") as file:
                file.write(chunk)


def _with_remedy(error: Exception) -> str:
    said = explain(error)
    if "could not select device driver" in said or "failed to discover GPU vendor" in said:
        return f"{said}. Install the NVIDIA Container Toolkit and restart Docker, or use --engine process"
    return said
