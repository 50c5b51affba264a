"""The swap: vLLM borrows the trainer's GPU, generates, and gives it back."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import torch

from sft.distributed.context import Distributed
from sft.engine.faults import is_out_of_memory
from sft.engine.types import Engine, Request, WriteConfig
from sft.errors import EngineError, RequestRefused
from sft.model.lora import Model, has_adapter
from sft.model.weights import Bucket, weight_stream
from sft.sampling.check import check_logits, raise_first, with_checkable
from sft.sampling.offload import Offloader
from sft.sampling.plan import SwapPlan
from sft.sampling.sampler import Sampler, Samples, Timer, completed, generate_all, with_new_engines
from sft.settings.engine import SwapMode

logger = logging.getLogger(__name__)


class ColocatedSampler(Sampler):
    """The trainer does nothing else during a swap: vLLM asserts on the GPU's free memory as it falls asleep."""

    model: Model
    overhead = "swap"

    def __init__(
        self,
        engine: Engine,
        model: Model,
        write_config: WriteConfig,
        plan: SwapPlan,
        offloader: Offloader,
        get_optimizer: Callable[[], torch.optim.Optimizer | None],
        dist: Distributed,
    ) -> None:
        """`engine` is starting, asleep or stopped. Trainer makes its optimizer late, so each swap asks for it."""
        self.model, self.plan, self.has_answered = model, plan, False
        self._engine, self._write_config = engine, write_config
        self._offloader, self._get_optimizer, self._dist = offloader, get_optimizer, dist

    @property
    def has_started(self) -> bool:  # type: ignore[override]
        return self._engine.has_started

    def poll_ready(self) -> bool:
        if not self._engine.poll_ready():
            return False
        if self._engine.is_starting:
            self._finish_start()
        return True

    def submit(self, requests: Sequence[Request], timer: Timer, background: bool = False) -> "Future[Samples]":
        retries = [
            ("Trying again with a new engine", partial(self._sample, requests, timer)),
            ("Trying again by the cold swap", partial(self._sample_cold, requests, timer)),
        ]
        samples = with_new_engines(self, partial(self._sample, requests, timer), retries)
        self.has_answered = True
        return completed(samples)

    def _swap(self, requests: Sequence[Request], timer: Timer) -> Samples:
        engine, offloader = self._engine, self._offloader
        checksum = self._sync(timer) if engine.is_awake else self._wake_and_sync(timer)
        completions = generate_all(engine, requests)
        timer.lap("generate")
        awake = self.plan.stay_awake
        if awake is None or engine.cold or offloader.usable_bytes() < awake.training_bytes + awake.sync_bytes:
            engine.sleep()
            timer.lap("stop" if engine.cold else "sleep")
        offloader.reload()
        return Samples(completions, checksum, engine.name, "fp8" if engine.fp8 else "as trained")

    def _wake_and_sync(self, timer: Timer) -> str:
        engine, offloader = self._engine, self._offloader
        self._start_engine(timer)
        offloader.release_cache()  # The engine's weights take the room of the gradients.
        timer.lap("release_cache")
        self._make_room_to_wake(timer)
        if self._mode == "park_all":  # Offloading takes longer than waking and the weight sync together.
            offloader.offload("park_optimizer", self.model, self._get_optimizer())
        engine.wake("weights")
        timer.lap("wake_weights")
        checksum = engine.update_weights(self._stream_while_offloading())
        timer.lap("hand_over")
        offloader.free_gpu()  # The KV cache takes the room of what was offloaded.
        timer.lap("park")
        engine.wake("kv_cache")
        timer.lap("start" if engine.cold else "wake_cache")
        return checksum

    def _sync(self, timer: Timer) -> str:
        """With an engine that has stayed awake."""
        if self.plan.stay_awake and self._offloader.free_bytes() < self.plan.stay_awake.sync_bytes:
            self._offloader.release_cache()
            timer.lap("release_cache")
        checksum = self._engine.update_weights(weight_stream(self.model, self.plan.bucket_bytes))
        timer.lap("hand_over")
        return checksum

    def _sample(self, requests: Sequence[Request], timer: Timer) -> Samples:
        """One swap and its check. However it ends, the trainer has everything back."""
        sent, checked = with_checkable(requests, self._engine.replicas)
        try:
            samples = self._swap(sent, timer)
            # The optimizer's state is still on its way back, which the check hides.
            errors = check_logits(self.model, sent[checked], samples.completions[checked], self._engine.fp8)
            self._dist.all_or_raise(partial(raise_first, errors))
        except BaseException as error:
            self._take_gpu_from_engine(error)
            self._offloader.reload()
            raise
        finally:
            self._offloader.wait()
            timer.lap("bring_back")
        del samples.completions[len(requests) :]
        return samples

    def _take_gpu_from_engine(self, error: BaseException) -> None:
        """An engine that only refused a request is healthy, and can sleep. Otherwise its state is unknown."""
        if isinstance(error, RequestRefused):
            with suppress(EngineError):
                return self._engine.sleep()
        self._engine.stop()

    def _sample_cold(self, requests: Sequence[Request], timer: Timer) -> Samples:
        """If this works, the engine stays cold. If not, later swaps need not pay for it."""
        was_cold, self._engine.cold = self._engine.cold, True
        try:
            return self._sample(requests, timer)
        except EngineError:
            self._engine.stop()  # After a refusal it still counts as running, though it has no process to wake.
            self._engine.cold = was_cold
            raise

    @property
    def _mode(self) -> SwapMode:
        return "cold" if self._engine.cold else self.plan.mode

    def _start_engine(self, timer: Timer) -> None:
        """Unless it is running. As it starts, vLLM takes the room for its weights and its KV cache at once."""
        if self._engine.is_starting:
            self._finish_start()
            timer.lap("start")
        if self._engine.cold:  # Its process starts only when its KV cache is woken.
            self._engine.start(self._write_config)
        elif not self._engine.is_running:
            self._offloader.offload(self._mode, self.model, self._get_optimizer())
            self._offloader.free_gpu()
            self._engine.start(self._write_config)
            self._engine.sleep()
            self._offloader.reload()
            self._offloader.wait()
            timer.lap("start")

    def _finish_start(self) -> None:
        """Put an engine to sleep that has started beside the trainer, whose steps may take more than was planned."""
        try:
            self._engine.sleep()
        except EngineError as error:
            if not is_out_of_memory(error):
                raise
            self._engine.stop()
            logger.warning("%s. It is started again for the next evaluation, while training waits.", error)

    def _make_room_to_wake(self, timer: Timer) -> None:
        mode: SwapMode
        if self._engine.cold:
            return
        if self.plan.offload_before_sync:
            mode = "park_all"
        elif self._offloader.free_bytes() < self.plan.wake_bytes:
            mode = "park_optimizer"  # Its state may be scattered over blocks that torch cannot give back.
        else:
            return
        self._offloader.offload(mode, self.model, self._get_optimizer(), keep_adapters=has_adapter(self.model))
        self._offloader.free_gpu()
        timer.lap("park")

    def _stream_while_offloading(self) -> Iterator[Bucket]:
        buckets = weight_stream(self.model, self.plan.bucket_bytes, self._offloader.read)
        # The first bucket maps the shared memory, which the driver would hold up until the offloading had ended.
        # With everything to offload, waiting for the optimizer's part costs less than leaving the bus idle.
        yield next(buckets)
        if self._mode == "park_all":  # The driver clears freed memory, which would otherwise hold up the KV cache.
            self._offloader.free_gpu()
        self._offloader.offload(self._mode, self.model, self._get_optimizer())
        for bucket in buckets:
            if self.plan.offload_before_sync and sum(t.nbytes for t in bucket.values()) > self.plan.bucket_bytes:
                self._offloader.release_cache()  # The engine may need the room in which adapters were merged.
            yield bucket
