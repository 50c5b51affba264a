"""A vLLM that has the GPU to itself, and reads its weights from files."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import httpx2

from sft.engine.interface import Answer, Questions
from sft.engine.server import Launch, Place
from sft.engine.vllm import Vllm
from sft.errors import EngineError

_NEVER = 365 * 24 * 3600


class Standalone(Vllm):
    """Many threads may `generate` at once. One may queue for long behind the others, so they share a clock."""

    def __init__(self, place: Place, launch: Launch, stall_timeout: float) -> None:
        super().__init__(place, launch, stall_timeout, wait=False)
        try:
            self.wait_until_ready()
            self.context: int = self._request("GET", "/v1/models").json()["data"][0]["max_model_len"]
            """The model's, or less if the GPU has no room for that."""
        except BaseException:
            self.stop()
            raise
        self._heard_at = time.monotonic()
        self._http.event_hooks = {"request": [lambda _: self._hear()], "response": [self._listen]}

    @property
    def socket(self) -> Path:
        return self._server.socket

    def generate(self, questions: Questions) -> list[Answer]:
        """Its weights never change, so no cache is reset."""
        return self._complete(questions, _NEVER)

    def raise_if_ended(self, wait: float) -> None:
        if (status := self._server.ended(wait)) is not None:
            raise self._failure(f"vLLM exited with status {status}")

    def raise_if_stalled(self) -> None:
        """Call while answers are awaited."""
        if time.monotonic() - self._heard_at > self._stall_timeout:
            raise EngineError(f"vLLM produced nothing for {self._stall_timeout:g} s (--stall_timeout)")

    def _hear(self) -> None:
        self._heard_at = time.monotonic()

    def _listen(self, response: httpx2.Response) -> None:
        response.stream = _Heard(response.stream, self)


class _Heard(httpx2.SyncByteStream):
    def __init__(self, stream: Any, engine: Standalone) -> None:
        self._stream, self._engine = stream, engine

    def __iter__(self) -> Iterator[bytes]:
        pieces: Iterable[bytes] = self._stream
        for piece in pieces:
            self._engine._hear()
            yield piece

    def close(self) -> None:
        self._stream.close()
