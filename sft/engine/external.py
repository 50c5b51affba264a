"""An external vLLM server, given by URL. We neither start nor stop it."""

import json
import logging
import shutil
import socket
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

import httpx2
import torch

from sft.engine.client import VllmClient
from sft.engine.flags import WORKER_EXTENSION, image_flags
from sft.engine.requirements import ServerRequirements
from sft.engine.scheduler import Scheduler
from sft.engine.transport import BucketHandle, WeightTransport, send_files, send_nccl, with_checksum
from sft.engine.types import Completion, Engine, EngineSpec, OnCompletion, OnRefusal, Request, WriteConfig
from sft.engine.versions import why_too_old
from sft.engine.worker.broadcast import RENDEZVOUS_TIMEOUT, BroadcastGroup, open_store
from sft.engine.worker.checksum import Checksum
from sft.errors import EngineError, InputError
from sft.model.weights import Bucket
from sft.settings import EngineSettings
from sft.settings.api_key import API_KEY, api_key, is_loopback

logger = logging.getLogger(__name__)

_DISCONNECT_TIMEOUT = 10


class ExternalEngine(Engine):
    """`has_started` is set by the first answers, because only they show some faults, such as taking no images."""

    name = "vllm"

    def __init__(self, spec: EngineSpec, settings: EngineSettings, shared_dir: Path) -> None:
        self.is_running = False
        self.has_started = False
        self._spec = spec
        self._settings = settings
        self._shared_dir = shared_dir
        self._key = api_key()
        self._client: VllmClient | None = None
        self._transport: WeightTransport = self._send_files
        self._checksum: str | None = None
        self._group_cleanup = ExitStack()

    @property
    def client(self) -> VllmClient:
        if client := self._client:
            return client
        raise EngineError("vLLM has been stopped")

    def start(self, write_config: WriteConfig) -> None:
        """Check the server and choose a transport. If that fails before it has ever answered, the input is wrong."""
        if self.is_running:
            return
        self.is_running = True
        with ExitStack() as on_failure:
            on_failure.callback(self.stop)
            folder = self._shared_dir / "model"
            write_config(folder)
            config = json.loads((folder / "config.json").read_bytes())
            requirements = ServerRequirements(
                self._spec.model_name, config, self._spec.dtype_name, self._spec.max_model_len, image_flags(folder)
            )
            self.launch_help = requirements.launch_help()
            self._client = self._connect(is_multi_modal=bool(requirements.image_flags))
            self._transport = self._choose_transport(self._check_server(requirements))
            on_failure.pop_all()

    def update_weights(self, buckets: Iterable[Bucket]) -> str:
        """After a failure the server stays paused, so that nobody gets answers from partly loaded weights."""
        sent = Checksum()
        self.client.request("POST", "/pause", params={"mode": "abort"})
        handles = self._transport(with_checksum(buckets, sent))
        self._checksum = self.client.load_weights(handles, sent, record_checksum=True)
        self.client.request("POST", "/resume")
        return self._checksum

    def generate(
        self,
        requests: Iterable[Request],
        on_completion: OnCompletion | None = None,
        on_refusal: OnRefusal | None = None,
    ) -> Iterator[list[Completion]]:
        client = self.client
        checksum = self._checksum
        if checksum is None:
            raise EngineError("vLLM has not been given this step's weights")
        try:
            yield from Scheduler({0: client}, on_completion, on_refusal).generate(requests)
        except EngineError as error:  # It may quote the server, which may quote the key.
            raise type(error)(str(self._make_error(str(error)))) from None
        client.verify_checksum(checksum)
        self.has_started = True

    def stop(self) -> None:
        if not self.is_running:
            return
        self.is_running = False
        self._checksum = None
        if client := self._client:
            self._client = None
            client.stall_timeout = min(client.stall_timeout, _DISCONNECT_TIMEOUT)
            self._group_cleanup.close()
            client.http.close()
        shutil.rmtree(self._shared_dir, ignore_errors=True)

    def _connect(self, is_multi_modal: bool) -> VllmClient:
        url = self._settings.engine
        http = httpx2.Client(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            limits=httpx2.Limits(max_connections=None),
            trust_env=not is_loopback(urlsplit(url).hostname or ""),  # A proxy would reach its own loopback.
        )
        return VllmClient(http, self._shared_dir, self._settings.stall_timeout, is_multi_modal, self._make_error)

    def _check_server(self, requirements: ServerRequirements) -> list[dict[str, Any]]:
        """Returns each worker's description of itself."""
        lacks_extension = f"lacks sft's extension, which proves whose weights answer. {self.launch_help}"
        try:
            cards = self._get("/v1/models").json()["data"]
            self.client.model_name = next(card["id"] for card in cards if not card.get("parent"))
            version = self._server_version()
            if reason := why_too_old(version, requirements.config.get("model_type", "")):
                self._refuse(f"runs vLLM {version}. {reason}. Upgrade it.")
            if (info := self._get("/server_info?config_format=json")).status_code == 404:
                self._refuse(f"has its control routes closed. {self.launch_help}")
            # An RPC that several workers cannot answer leaves their later replies out of step, so the config is
            # read first. That route fails on a server without pip, and then only the RPC can tell.
            parallel_config = info.json()["vllm_config"]["parallel_config"] if info.is_success else {}
            if not parallel_config.get("worker_extension_cls", WORKER_EXTENSION).endswith("inside.worker.Extension"):
                self._refuse(lacks_extension)
        except httpx2.TransportError:
            self._refuse(f"does not answer. {self.launch_help}")
        except (json.JSONDecodeError, UnicodeError, LookupError, TypeError, AttributeError, StopIteration):
            self._refuse(f"is not a vLLM server. {self.launch_help}")
        try:
            workers = self.client.call_workers("describe")
        except EngineError as error:
            self._refuse(f"fails ({error}), as when it {lacks_extension}")
        if fault := requirements.unmet_by(workers[0]):
            self._refuse(fault)
        if self.client.is_sleeping():
            self.client.request("POST", "/wake_up")  # A sleeping worker has no memory to load weights into.
        return workers

    def _server_version(self) -> str | None:
        """A proxy may not pass this route on."""
        with suppress(json.JSONDecodeError, UnicodeError, LookupError, TypeError):
            return str(self.client.http.get("/version", timeout=self.client.stall_timeout).json()["version"])
        return None

    def _get(self, route: str) -> httpx2.Response:
        response = self.client.http.get(route, timeout=self.client.stall_timeout)
        if response.status_code in (401, 403):
            self._refuse(f"refuses the key. Put the right one in {API_KEY}.")
        return response

    def _choose_transport(self, workers: list[dict[str, Any]]) -> WeightTransport:
        on_gpus = self._spec.device.type == workers[0]["device"] == "cuda"
        labels = {"nccl": "by NCCL" if on_gpus else "by gloo", "folder": f"through the folder {self._shared_dir}"}
        kinds = ["nccl", "folder"] if on_gpus else ["folder", "nccl"]
        if self._settings.hand_over != "auto":
            kinds = [self._settings.hand_over]
        failures: list[str] = []
        for kind in kinds:
            result = self._try_files() if kind == "folder" else self._try_broadcast(len(workers), on_gpus)
            if callable(result):
                how = ", ".join([labels[kind], *failures])
                logger.info("vLLM answers at %s. Weights go %s.", self._settings.engine, how)
                return result
            failures.append(f"not {labels[kind]} ({result})")
        self._refuse(
            f"cannot be given weights: {', '.join(failures)}. Let it read the run folder under the same path, or "
            "connect to this machine on any port (NCCL_SOCKET_IFNAME chooses the network)."
        )

    def _try_files(self) -> WeightTransport | str:
        """The transport, or why it does not work."""
        return self.client.try_transport(self._send_files, self._spec.device) or self._send_files

    def _send_files(self, buckets: Iterable[Bucket]) -> Iterator[BucketHandle]:
        for handle in send_files(buckets, self._shared_dir):
            path = self._shared_dir / handle["file"]
            shutil.copymode(self._shared_dir, path)  # The server may be another user's.
            yield {"file": str(path)}
            path.unlink(missing_ok=True)  # Nothing else removes the trial's file.

    def _try_broadcast(self, workers: int, on_gpus: bool) -> WeightTransport | str:
        """The transport, or why it does not work."""
        name = uuid.uuid4().hex
        device = self._spec.device if on_gpus else torch.device("cpu")
        timeout = self.client.stall_timeout / 2  # A worker must give up, and say why, before we give up on it.
        try:
            host, port, store = self._host_store(timeout)
            self._group_cleanup.callback(_leave_group, self.client, name)
            group = BroadcastGroup(store, 0, workers + 1, device, timeout)
            self._group_cleanup.callback(group.close)
            self.client.call_workers("join", name=name, host=host, port=port, device=device.type, timeout=timeout)
            trial = partial(send_nccl, group=group, name=name, timeout=min(timeout, RENDEZVOUS_TIMEOUT))
            reason = self.client.try_transport(trial, device)
        except (RuntimeError, OSError) as error:
            reason = str(error)
        if reason:
            self._group_cleanup.close()
            return reason
        return partial(send_nccl, group=group, name=name, timeout=timeout)

    def _host_store(self, timeout: float) -> tuple[str, int, Any]:
        """It listens only on the address from which we reach the server. By default a TCPStore listens on all."""
        with self.client.http.stream("GET", "/health", timeout=self.client.stall_timeout) as response:
            host = response.extensions["network_stream"].get_extra_info("client_addr")[0]
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        return host, port, open_store(host, port, timeout, listener.detach())

    def _refuse(self, fault: str) -> NoReturn:
        message = self._redact(f"The server at {self._settings.engine} {fault}")
        if self.has_started:  # Training goes on, and the server may come back.
            raise EngineError(message.partition(". ")[0]) from None
        raise InputError(message) from None

    def _make_error(self, message: str) -> EngineError:
        pointer = f" (see the log of the server at {self._settings.engine})"
        return EngineError(self._redact(message.removesuffix(pointer) + pointer))

    def _redact(self, text: str) -> str:
        return text.replace(self._key, "***") if self._key else text


def _leave_group(client: VllmClient, name: str) -> None:
    with suppress(EngineError):  # The workers then leave it when the next trainer joins.
        client.call_workers("leave", name=name)
