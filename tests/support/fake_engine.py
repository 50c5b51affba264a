"""An `Engine` in the test's own process. Like vLLM, it answers from its own copy of the weights."""

import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from sft.engine.transformers import TransformersEngine
from sft.engine.transport import checksum_of
from sft.engine.types import Engine
from sft.errors import EngineError


class FakeEngine(Engine):
    """`calls` lists what it was asked. `failures` are raised by the next calls of `generate`."""

    name = "vllm"

    def __init__(self):
        self.is_running = self.has_started = False
        self.calls, self.failures = [], []
        self.released = threading.Event()
        """While it is clear, only a single request, such as a probe, is answered."""
        self.released.set()
        self._asleep = set()
        self.is_ready = None
        """If set, a start lasts until this returns true or until the engine is waited for."""
        self.start_failures = []

    def start(self, write_config):
        if not self.is_running:
            self.calls.append("start cold" if self.cold else "start")
            with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng():
                write_config(Path(folder))
                self._model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()
                self._tokenizer = AutoTokenizer.from_pretrained(folder)
            self.is_running = self.has_started = True
            self._asleep = set()
            self.is_starting = self.is_ready is not None

    @property
    def is_awake(self):
        return self.is_running and not self.is_starting and not self._asleep

    def poll_ready(self):
        return not self.is_starting or self.is_ready()

    def stop(self):
        if self.is_running:
            self.calls.append("stop")
        self.is_running = self.is_starting = False

    def sleep(self):
        was_starting, self.is_starting = self.is_starting, False
        if was_starting and self.start_failures:
            raise self.start_failures.pop(0)
        if self.is_running and not self._asleep:
            self.calls.append("sleep")
            self._asleep = {"weights", "kv_cache"}
            for weight in self._model.parameters():
                weight.data.zero_()

    def wake(self, part):
        self.calls.append(part)
        self._asleep.discard(part)

    def update_weights(self, buckets):
        assert self.is_running and "weights" not in self._asleep
        weights = {name: tensor.clone() for bucket in buckets for name, tensor in bucket.items()}
        assert not self._model.load_state_dict(weights, strict=False).unexpected_keys
        return checksum_of([weights])

    def generate(self, requests, on_completion=None, on_refusal=None):
        assert not self._asleep
        if len(requests) > 1:
            assert self.released.wait(120)
            if not self.is_running:
                raise EngineError("vLLM has been stopped")
            if self.failures:
                raise self.failures.pop(0)
        return TransformersEngine(self._model, self._tokenizer).generate(requests, on_completion)


def use_in_runs(engine, monkeypatch):
    """Makes `engine` the vLLM of every run and trainer."""

    @contextmanager
    def open_engine(spec, *_):
        engine.cold, engine.fp8 = spec.cold, spec.size.fp8
        try:
            yield engine
        finally:
            engine.stop()

    for module in ("sft.training.train", "sft.sampling.factory"):
        monkeypatch.setattr(f"{module}.open_engine", open_engine)
    return engine
