"""Sampling on dedicated GPUs or an external server. The model is free again as soon as its weights are synced."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TypeVar

from sft.distributed.context import Distributed
from sft.distributed.sharding import is_sharded
from sft.engine.faults import is_lasting, unscorable, with_remedy
from sft.engine.types import Engine, Request, WriteConfig
from sft.engine.worker.broadcast import in_thread
from sft.errors import EngineError, InputError, RequestRefused
from sft.model.lora import Model
from sft.model.weights import Bucket, drain, weight_stream
from sft.sampling.check import check_logits, probe_request, raise_first, with_checkable
from sft.sampling.sampler import Sampler, Samples, Timer, completed, generate_all, with_new_engines, with_retries

T = TypeVar("T")


class RemoteSampler(Sampler):
    """Only the main rank starts and uses its engine. The others make the same calls, and contribute their shards."""

    model: Model
    is_remote = True
    overhead = "weight sync"

    def __init__(self, engine: Engine, model: Model, write_config: WriteConfig, dist: Distributed) -> None:
        self.model, self.has_started, self.has_answered = model, False, False
        self._has_submitted = False
        self._engine, self._write_config, self._dist = engine, write_config, dist

    def submit(self, requests: Sequence[Request], timer: Timer, background: bool = False) -> "Future[Samples]":
        self.has_answered = self._dist.broadcast(lambda: self.has_answered)  # Only the main rank sees late answers.
        # If the first evaluation failed in the background, training waits for this one, whose failure ends the run.
        background = background and (self.has_answered or not self._has_submitted)
        self._has_submitted = True
        if not background:
            samples = self._with_new_engines(partial(self._sample, requests, timer))
            self.has_answered = True
            return completed(samples)
        checksum = self._with_new_engines(partial(self._sync_weights, requests, timer))
        if not self._dist.is_main:
            return completed(Samples())
        return in_thread(partial(self._generate_in_background, requests, checksum, timer))

    def _sync_weights(self, requests: Sequence[Request], timer: Timer) -> str:
        """Returns their checksum, once every replica that is left holds them and has passed the check."""
        engine, dist = self._engine, self._dist
        is_external = dist.broadcast_or_raise(self._start_engine)
        self.has_started |= not is_external
        timer.lap("start")
        try:
            buckets = weight_stream(self.model)
            if not dist.is_main and is_sharded(self.model):
                drain(buckets)
            checksum = dist.broadcast_or_raise(partial(self._send, buckets))
            probe = probe_request(requests)
            (completions,) = dist.broadcast_or_raise(lambda: list(engine.generate([probe])))
            errors = check_logits(self.model, probe, completions)
            dist.broadcast_or_raise(partial(self._drop_replicas, errors))
        except EngineError as error:
            if self.has_started:
                raise
            # What a server does not say of itself, such as whether it takes images, shows only now.
            raise EngineError(f"{with_remedy(error)}. {dist.broadcast(lambda: engine.launch_help)}") from None
        self.has_started = True
        timer.lap("hand_over")
        return checksum

    def _sample(self, requests: Sequence[Request], timer: Timer) -> Samples:
        """While the weights are still those that were synced, one of the real completions is checked too."""
        checksum = self._sync_weights(requests, timer)
        sent, checked = with_checkable(requests)
        samples = self._dist.broadcast_or_raise(partial(self._generate, sent, checksum, progress_bar=True))
        errors = check_logits(self.model, sent[checked], samples.completions[checked])
        self._dist.broadcast_or_raise(partial(raise_first, errors))
        timer.lap("generate")
        return replace(samples, completions=samples.completions[: len(requests)])

    def _generate_in_background(self, requests: Sequence[Request], checksum: str, timer: Timer) -> Samples:
        """The model has moved on, so a new engine could not be given these weights. This one is asked once more."""
        generate = partial(self._generate, requests, checksum, progress_bar=False)  # The bar is training's.
        try:
            samples = with_retries(generate, [("Asking again", generate)], self._can_ask_again)
        except EngineError as error:
            self._stop_unless_healthy(error)
            if not self.has_answered and is_lasting(error):
                raise unscorable(error) from error
            raise
        finally:
            timer.lap("generate")
        self.has_answered = True
        return samples

    def _can_ask_again(self, error: EngineError) -> bool:
        return self._engine.is_running and (self.has_answered or not is_lasting(error))

    def _generate(self, requests: Sequence[Request], checksum: str, progress_bar: bool) -> Samples:
        return Samples(generate_all(self._engine, requests, progress_bar), checksum, self._engine.name)

    def _with_new_engines(self, attempt: Callable[[], T]) -> T:
        def stop_on_failure() -> T:
            try:
                return attempt()
            except BaseException as error:
                self._stop_unless_healthy(error)
                raise

        return with_new_engines(self, stop_on_failure, [("Trying again", stop_on_failure)] * 2)

    def _stop_unless_healthy(self, error: BaseException) -> None:
        """After anything but a refused request, the engine's state is unknown."""
        if not isinstance(error, RequestRefused):
            self._engine.stop()

    def _start_engine(self) -> bool:
        """Unless it is running. Returns whether it is an external server."""
        try:
            self._engine.start(self._write_config)
        except InputError as error:
            if self.has_started:  # Training goes on, and the server may come back.
                raise EngineError(str(error).partition(". ")[0]) from None
            raise
        self._engine.wait_until_ready()
        return self._engine.launch_help is not None

    def _send(self, buckets: Iterator[Bucket]) -> str:
        try:
            # Offloaded layers are copied to the GPU, since the checksum is fast only there.
            return self._engine.update_weights({n: t.to(self.model.device) for n, t in b.items()} for b in buckets)
        except EngineError:
            drain(buckets)  # The other ranks are gathering the rest.
            raise

    def _drop_replicas(self, errors: dict[int, EngineError]) -> None:
        for replica, error in errors.items():
            self._engine.drop_replica(replica, error)
