"""A vLLM of our own: one server process, and the restartable engine that is colocated with the trainer."""

import logging
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

import httpx2
import torch

from sft.engine import transport, worker
from sft.engine.client import VllmClient
from sft.engine.faults import with_remedy
from sft.engine.flags import image_flags
from sft.engine.launch.server import Launcher, ServerSpec, is_healthy, poll_health
from sft.engine.scheduler import Scheduler
from sft.engine.types import Completion, Engine, OnCompletion, OnRefusal, Request, WriteConfig
from sft.engine.worker.checksum import Checksum
from sft.errors import EngineError
from sft.model.weights import Bucket

logger = logging.getLogger(__name__)

T = TypeVar("T")

_EXCEPTION_LINE = re.compile(r"\b(\w*(Error|Exception)|error): .+")
_BEFORE_VALIDATION_CAUSE = re.compile(r"\d+ validation errors? for \w+\n.*?(Value error|Assertion failed), ")
"""vLLM checks its config with pydantic, which puts the cause on the next line."""


def copy_extension(shared_dir: Path) -> None:
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(worker.__file__).parent, shared_dir / "sft_inside", ignore=ignored, dirs_exist_ok=True)


class VllmServer:
    """One run of `vllm serve`. The constructor launches it and does not wait."""

    def __init__(self, launcher: Launcher, spec: ServerSpec, stall_timeout: float) -> None:
        self.spec = spec
        self.uses_ipc = False
        self._has_timed_files = False
        copy_extension(spec.shared_dir)
        spec.log.parent.mkdir(parents=True, exist_ok=True)
        spec.log.touch()
        self._skip_log()
        multi_modal_flags = image_flags(spec.shared_dir / "model")
        self.process = launcher.start(replace(spec, flags=[*multi_modal_flags, *spec.flags]))
        socket = httpx2.HTTPTransport(uds=str(self.process.socket), limits=httpx2.Limits(max_connections=None))
        http = httpx2.Client(transport=socket, base_url="http://vllm", trust_env=False)
        self.client = VllmClient(http, spec.shared_dir, stall_timeout, bool(multi_modal_flags), self._make_error)

    def poll_ready(self) -> bool:
        return self.process.ended(wait=0) is not None or is_healthy(self.client.http, timeout=0.1)

    def wait_until_ready(self) -> None:
        timeout = self.client.stall_timeout
        if poll_health(self.process, self.client.http, self._log_size, timeout):
            self._skip_log()
            return
        if (status := self.process.ended(wait=0)) is not None:
            raise with_remedy(self._make_error(f"vLLM exited with status {status} while starting"))
        raise self._make_error(f"vLLM's start made no progress for {timeout:g} s (--stall_timeout)")

    def raise_if_ended(self, wait: float) -> None:
        if (status := self.process.ended(wait)) is not None:
            raise self._make_error(f"vLLM exited with status {status}")

    def try_ipc(self) -> str | None:
        """Sync weights by CUDA IPC from now on, if a trial tensor arrives that way. Returns why it does not."""
        if not self.spec.gpus:
            return "there is no GPU"
        with ExitStack() as cleanup:
            send = partial(transport.send_ipc, cleanup=cleanup, shared_dir=self.spec.shared_dir)
            reason = self.client.try_transport(send, torch.device("cuda"))
        self.uses_ipc = not reason
        self._skip_log()
        return reason and ". ".join(filter(None, [reason, self.process.ipc_remedy]))

    def update_weights(self, buckets: Iterable[Bucket]) -> str:
        sent = Checksum()
        buckets = transport.with_checksum(buckets, sent)
        if self.uses_ipc:
            with ExitStack() as cleanup:
                return self.client.load_weights(transport.send_ipc(buckets, cleanup, self.spec.shared_dir), sent)
        start = time.perf_counter()
        checksum = self.client.load_weights(transport.send_files(buckets, self.spec.shared_dir), sent)
        if self.spec.gpus and not self._has_timed_files:
            self._has_timed_files = True
            seconds = time.perf_counter() - start
            logger.info("The weights took %.1f s through files. Every evaluation will take that time too.", seconds)
        return checksum

    def stop(self) -> None:
        self.process.stop()
        self.client.http.close()

    def _log_size(self) -> int:
        return self.spec.log.stat().st_size

    def _skip_log(self) -> None:
        """An exception that the server has survived so far is not the cause of a later fault."""
        self._log_start = self._log_size()

    def _make_error(self, message: str) -> EngineError:
        lines = []
        with suppress(FileNotFoundError), self.spec.log.open("rb") as log:  # A request may outlast a scratch folder.
            log.seek(self._log_start)
            lines = _BEFORE_VALIDATION_CAUSE.sub("", log.read().decode(errors="replace")).strip().splitlines()
        # The first exception is the cause, and later ones only report that the engine is gone. A warning may quote
        # an exception that was never raised.
        exceptions = [match[0] for line in lines if " WARNING " not in line and (match := _EXCEPTION_LINE.search(line))]
        if causes := exceptions or lines[-1:]:
            cause = causes[0].partition(" Supported architectures:")[0]  # There are hundreds.
            message += f": {cause.strip():.400}"
        return EngineError(f"{message} (its log is {self.spec.log})")


StartServer = Callable[[ServerSpec], VllmServer]


def log_ready(ipc_failures: Iterable[str | None]) -> None:
    """`ipc_failures` are what each server's `try_ipc` returned."""
    if reason := next(filter(None, ipc_failures), None):
        logger.info("vLLM is ready. Weights go through files, not by CUDA IPC: %s.", reason)
    else:
        logger.info("vLLM is ready. Weights go by CUDA IPC.")


class VllmEngine(Engine):
    """The trainer must leave GPU memory alone during `sleep`, because vLLM asserts on how much it has freed."""

    name = "vllm"

    def __init__(self, start_server: StartServer, spec: ServerSpec, fp8: bool = False, cold: bool = False) -> None:
        self.fp8 = fp8
        self.cold = cold
        self.is_running = False
        self.has_started = False
        self.server: VllmServer | None = None
        self._start_server = start_server
        self._spec = spec
        self._state: Literal["down", "starting", "awake", "asleep"] = "down"
        self._has_tried_ipc = False
        self._weight_files: list[transport.BucketHandle] = []
        self._files_checksum = Checksum()

    def start(self, write_config: WriteConfig) -> None:
        if self.is_running:
            return
        self.is_running = True
        with ExitStack() as on_failure:
            on_failure.callback(self.stop)
            self._run(lambda: write_config(self._spec.shared_dir / "model"))
            if not self.cold:
                self._launch()
            on_failure.pop_all()

    @property
    def is_starting(self) -> bool:  # type: ignore[override]
        return self._state == "starting"

    @property
    def is_awake(self) -> bool:  # type: ignore[override]
        return self._state == "awake"

    def poll_ready(self) -> bool:
        return not self.is_starting or all(self._run(lambda: self._live_server().poll_ready()))

    def wait_until_ready(self) -> None:
        if self._state != "starting":
            return
        with ExitStack() as on_failure:
            on_failure.callback(self.stop)
            self._run(lambda: self._live_server().wait_until_ready())
            on_failure.pop_all()
        self._state = "awake"
        self.has_started = True

    def sleep(self) -> None:
        if self._state in ("down", "asleep"):
            return
        if self.cold:
            self._run(self._stop_server)
            self._state = "down"
            return
        self.wait_until_ready()
        self._run(lambda: self._live_server().client.sleep())
        self._state = "asleep"
        # The trial allocates GPU memory, so it must come after the sleep.
        if not self._has_tried_ipc:
            log_ready(self._run(lambda: self._live_server().try_ipc()))
            self._has_tried_ipc = True

    def wake(self, part: Literal["weights", "kv_cache"]) -> None:
        if not self.cold:
            self.wait_until_ready()
            self._barrier()
            self._run(lambda: self._live_server().client.wake(part))
            self._state = "awake"
        elif part == "kv_cache":
            self._launch()
            self.wait_until_ready()
            self._run(lambda: self._live_server().client.load_weights(self._weight_files, self._files_checksum))

    def update_weights(self, buckets: Iterable[Bucket]) -> str:
        self.wait_until_ready()
        return self._send_weights(buckets)

    def generate(
        self,
        requests: Iterable[Request],
        on_completion: OnCompletion | None = None,
        on_refusal: OnRefusal | None = None,
    ) -> Iterator[list[Completion]]:
        self.wait_until_ready()
        return Scheduler({0: self._live_server().client}, on_completion, on_refusal).generate(requests)

    def stop(self) -> None:
        if self.is_running:
            self.is_running = False
            self._state = "down"
            self._stop_server()
            shutil.rmtree(self._spec.shared_dir, ignore_errors=True)

    def _run(self, action: Callable[[], T]) -> list[T]:
        """What `action` returns for each server. `DistributedEngine` makes this a collective."""
        return [action()]

    def _barrier(self) -> None:
        """Wait until the trainer has made room on all of the server's GPUs. With one rank, it already has."""

    def _launch(self) -> None:
        spec = self._spec
        if spec.gpus and not self.cold:
            spec = replace(spec, flags=[*spec.flags, "--enable-sleep-mode"])

        def launch() -> None:
            logger.info("Starting vLLM. Its log is %s.", spec.log)
            self.server = self._start_server(spec)

        self._barrier()
        self._run(launch)
        self._state = "starting"
        self._has_tried_ipc = False

    def _send_weights(self, buckets: Iterable[Bucket]) -> str:
        if not self.cold:
            return self._live_server().update_weights(buckets)
        self._files_checksum = Checksum()
        buckets = transport.with_checksum(buckets, self._files_checksum)
        self._weight_files = list(transport.send_files(buckets, self._spec.shared_dir))
        return self._files_checksum.hexdigest()

    def _live_server(self) -> VllmServer:
        if server := self.server:
            return server
        raise EngineError("vLLM has been stopped")

    def _stop_server(self) -> None:
        if server := self.server:
            self.server = None
            server.stop()
