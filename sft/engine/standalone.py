"""A vLLM that has its GPUs to itself, and reads its weights from files."""

from pathlib import Path

from sft.engine.vllm import Vllm


class Standalone(Vllm):
    @property
    def socket(self) -> Path:
        return self._server.socket

    def context(self) -> int:
        """The model's, or less if the GPU has no room for that."""
        return self._request("GET", "/v1/models").json()["data"][0]["max_model_len"]

    def raise_if_ended(self, wait: float) -> None:
        if (status := self._server.ended(wait)) is not None:
            raise self._failure(f"vLLM exited with status {status}")
