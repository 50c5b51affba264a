"""How we talk to vLLM, wherever it runs."""

import json
import logging
import re
import shutil
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import httpx2
import openai
import torch

from sft.engine import handover, inside
from sft.engine.completions import complete
from sft.engine.flags import image_flags
from sft.engine.handover import Parcel
from sft.engine.inside.checksum import Checksum
from sft.engine.interface import Answer, Bucket, Questions
from sft.engine.server import Launch, Place
from sft.errors import EngineError, one_line

logger = logging.getLogger(__name__)


class Vllm:
    """One life of a server: started when made, gone after `stop`."""

    def __init__(self, place: Place, launch: Launch, stall_timeout: float, wait: bool = True) -> None:
        """Without `wait`, call `wait_until_ready` before anything but `stop`."""
        self._launch = launch
        self._stall_timeout = stall_timeout
        self.uses_ipc = False
        source, ignored = Path(inside.__file__).parent, shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, launch.exchange / "sft_inside", ignore=ignored, dirs_exist_ok=True)
        launch.log.parent.mkdir(parents=True, exist_ok=True)
        launch.log.touch()
        self._log_start = launch.log.stat().st_size
        for_images = image_flags(launch.exchange / "model")
        self._has_images = bool(for_images)
        self._server = place.start(replace(launch, flags=[*for_images, *launch.flags]))
        transport = httpx2.HTTPTransport(uds=str(self._server.socket), limits=httpx2.Limits(max_connections=None))
        self._http = httpx2.Client(transport=transport, base_url="http://vllm", trust_env=False)
        if wait:
            self.wait_until_ready()

    def wait_until_ready(self) -> None:
        try:
            self._poll_health()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self._server.stop()
        self._http.close()

    def sleep(self) -> None:
        """Give the GPU back. The weights are dropped, and the next `load` replaces them."""
        self._post("/sleep", params={"level": 2})

    def wake(self, part: Literal["weights", "kv_cache"]) -> None:
        self._post("/wake_up", params={"tags": part})
        # vLLM 0.26 answers 200 to a wake-up that did nothing, and then leaves requests hanging.
        if part == "kv_cache" and self._request("GET", "/is_sleeping").json()["is_sleeping"]:
            raise EngineError("vLLM is still asleep after being woken")

    def try_ipc(self) -> str | None:
        """Send a real tensor to every worker by CUDA IPC, and use that route from now on. Returns why not."""
        if self._server.ipc_obstacle:
            return self._server.ipc_obstacle
        if not self._launch.gpus:
            return "there is no GPU"
        probe = [{"probe": torch.arange(1 << 16, device="cuda") * (time.time_ns() % 1_000_003)}]
        try:
            with ExitStack() as cleanup:
                replies = self._call("probe", parcel=next(handover.by_ipc(probe, cleanup)))
        except RuntimeError as error:
            return str(error)
        self.uses_ipc = {reply["checksum"] for reply in replies} == {handover.checksum_of(probe)}
        return None if self.uses_ipc else "a trial tensor arrived changed"

    def load(self, weights: Iterable[Bucket]) -> str:
        checksum = Checksum()
        buckets = handover.summed(weights, checksum)
        with ExitStack() as cleanup:
            if self.uses_ipc:
                return self.load_parcels(handover.by_ipc(buckets, cleanup), checksum)
            return self.load_parcels(handover.by_file(buckets, self._launch.exchange), checksum)

    def load_parcels(self, parcels: Iterable[Parcel], sent: Checksum) -> str:
        self._call("begin")
        for parcel in parcels:
            self._call("take", parcel=parcel)
            if "file" in parcel:
                (self._launch.exchange / parcel["file"]).unlink()
        proofs, expected = self._call("finish"), sent.hexdigest()
        if others := [proof.get("checksum") for proof in proofs if proof.get("checksum") != expected]:
            raise EngineError(f"vLLM holds other weights than this step's ({others[0]} for {expected})")
        if len(proofs) != (workers := proofs[0]["workers"]):
            raise EngineError(f"only {len(proofs)} of vLLM's {workers} workers say which weights they hold")
        if unloaded := sorted({name for proof in proofs for name in proof["unloaded"]}):
            raise EngineError(f"{len(unloaded)} of vLLM's parameters are unloaded or NaN, such as {unloaded[0]}")
        # What the last weights made of a shared prefix, or of an image, must not serve these.
        self._post("/reset_prefix_cache")
        if self._has_images:
            self._post("/reset_encoder_cache")
        return expected

    def generate(self, questions: Questions) -> list[Answer]:
        return self._complete(questions, self._stall_timeout)

    def _complete(self, questions: Questions, stall_timeout: float) -> list[Answer]:
        client = openai.OpenAI(
            base_url="http://vllm/v1", api_key="unused", http_client=self._http, timeout=None, max_retries=0
        )
        return complete(client, questions, stall_timeout)

    def _poll_health(self) -> None:
        size, last_progress = self._log_start, time.monotonic()
        while (status := self._server.ended(wait=0.1)) is None:
            with suppress(httpx2.TransportError):
                if self._http.get("/health", timeout=self._stall_timeout).is_success:
                    return
            if (now := self._launch.log.stat().st_size) != size:
                size, last_progress = now, time.monotonic()
            if time.monotonic() - last_progress > self._stall_timeout:
                raise self._failure(f"vLLM's start made no progress for {self._stall_timeout:g} s (--stall_timeout)")
        raise self._failure(f"vLLM exited with status {status} while starting")

    def _call(self, action: str, **arguments: Any) -> list[dict[str, Any]]:
        """Every worker's reply. A tensor-parallel engine has one worker a GPU."""
        body = {"method": "sft_call", "args": [json.dumps({"do": action, **arguments})]}
        response = self._post("/collective_rpc", json=body)
        try:
            first, *others = response.json()["results"]
            replies = [first, *others]
            error = next(filter(None, (reply.get("error") for reply in replies)), None)
        except (ValueError, KeyError, AttributeError, TypeError):
            error = f"its reply was {response.text!r:.200}"
        if error:
            raise EngineError(f"vLLM could not take the weights: {error}")
        return replies

    def _post(self, route: str, **options: Any) -> httpx2.Response:
        return self._request("POST", route, **options)

    def _request(self, method: str, route: str, **options: Any) -> httpx2.Response:
        try:
            response = self._http.request(method, route, timeout=self._stall_timeout, **options)
        except httpx2.TransportError as error:
            raise self._failure(f"vLLM did not answer {route} ({one_line(error)})") from error
        if not response.is_success:
            raise self._failure(f"vLLM answered {route} with status {response.status_code}")
        return response

    def _failure(self, what: str) -> EngineError:
        with self._launch.log.open("rb") as log:
            log.seek(self._log_start)
            lines = log.read().decode(errors="replace").strip().splitlines()
        # The first exception is the cause; those after it report that the engine is gone.
        causes = [match[0] for line in lines if (match := re.search(r"\b(\w*(Error|Exception)|error): .+", line))]
        cause = next(iter(causes or lines[-1:]), "")
        return EngineError(f"{what}{cause and ': '}{cause.strip():.400} (its log is {self._launch.log})")
