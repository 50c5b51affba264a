"""Lending the GPU to vLLM, and taking it back."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from sft.data.rendering import Renderer
from sft.engine import handover
from sft.engine.flags import serve_flags
from sft.engine.inside.checksum import Checksum
from sft.engine.interface import Answer, Questions
from sft.engine.server import Launch, Place
from sft.engine.vllm import Vllm
from sft.errors import EngineError
from sft.run.folder import RunFolder
from sft.settings import EngineSettings
from sft.training.export import write_description
from sft.training.memory import GIB, Plan
from sft.training.parking import Lot, model_tensors, optimizer_tensors
from sft.training.spot_check import spot_check
from sft.training.stopwatch import Stopwatch
from sft.training.weights import plain_model, weight_stream

logger = logging.getLogger(__name__)


class Swap:
    """The trainer does nothing else meanwhile: vLLM asserts on the GPU's free memory when it falls asleep."""

    def __init__(
        self,
        model: Any,
        renderer: Renderer,
        plan: Plan,
        dtype: torch.dtype,
        place: Place,
        run: RunFolder,
        settings: EngineSettings,
    ) -> None:
        self.plan = plan
        self.has_started = False
        self._model, self._renderer, self._dtype = model, renderer, dtype
        self._place, self._run, self._settings = place, run, settings
        self._device: torch.device = model.device
        self._weights, self._optimizer = Lot(self._device), Lot(self._device)
        self._engine: Vllm | None = None
        cache = plan.engine.cache_bytes / GIB
        logger.info("Swap: %s, because %s. vLLM's cache gets %.1f GiB.", plan.mode, plan.reason, cache)

    def answer(self, questions: Questions, optimizer: Any, watch: Stopwatch) -> tuple[str, list[Answer]]:
        """The checksum of the current weights, and their answers."""
        swap = self._cold if self.plan.mode == "cold" else self._warm
        checksum, answers = swap(questions, optimizer, watch)
        watch.lap("bring_back")
        with self._stopped_on_failure():
            spot_check(self._model, questions, answers)
        watch.lap("spot_check")
        return checksum, answers

    def _warm(self, questions: Questions, optimizer: Any, watch: Stopwatch) -> tuple[str, list[Answer]]:
        engine = self._engine or self._start_asleep(optimizer, watch)
        with self._stepped_aside(optimizer):
            watch.lap("park_optimizer")
            engine.wake("weights")
            watch.lap("wake_weights")
            checksum = engine.load(weight_stream(self._model))
            watch.lap("hand_over")
            self._weights.vacate()
            watch.lap("park_weights")
            engine.wake("kv_cache")
            watch.lap("wake_cache")
            answers = engine.generate(questions)
            watch.lap("generate")
            engine.sleep()
            watch.lap("sleep")
        return checksum, answers

    def _cold(self, questions: Questions, optimizer: Any, watch: Stopwatch) -> tuple[str, list[Answer]]:
        sent = Checksum()
        with self._stepped_aside(optimizer):
            watch.lap("park_optimizer")
            self._run.exchange.mkdir(parents=True, exist_ok=True)
            parcels = list(
                handover.by_file(handover.summed(weight_stream(self._model), sent), self._run.exchange)
            )
            watch.lap("hand_over")
            self._weights.vacate()
            watch.lap("park_weights")
            engine = self._start()
            watch.lap("start")
            checksum = engine.load_parcels(parcels, sent)
            watch.lap("hand_over")
            answers = engine.generate(questions)
            watch.lap("generate")
            self.stop()
            watch.lap("stop")
        return checksum, answers

    @contextmanager
    def _stepped_aside(self, optimizer: Any) -> Iterator[None]:
        """Inside, the optimizer is parked and the weights are on their way, as far as the plan asks."""
        try:
            with (
                self._stopped_on_failure()
            ):  # A failed engine must be gone before the trainer needs the room.
                self._optimizer.copy_out(
                    [] if self.plan.mode == "park_nothing" else optimizer_tensors(optimizer)
                )
                self._optimizer.vacate()
                self._weights.copy_out(
                    model_tensors(self._model) if self.plan.mode in ("park_all", "cold") else []
                )
                yield
        finally:
            self._weights.bring_back()
            self._optimizer.bring_back()
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)

    @contextmanager
    def _stopped_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.stop()
            raise

    def _start_asleep(self, optimizer: Any, watch: Stopwatch) -> Vllm:
        with self._stepped_aside(optimizer):
            self._weights.vacate()
            engine = self._start()
            engine.sleep()
            obstacle = engine.try_ipc()
        logger.info(
            "Weights go %s.", f"through files, not by CUDA IPC: {obstacle}" if obstacle else "by CUDA IPC"
        )
        watch.lap("start")
        return engine

    def _start(self) -> Vllm:
        write_description(self._model, self._renderer, self._run.exchange / "model")
        flags = serve_flags(
            self.plan.engine,
            dtype=str(self._dtype).removeprefix("torch."),
            sleeps=self.plan.mode != "cold",
            remote_code=plain_model(self._model)._auto_class is not None,
            user=self._settings.vllm,
        )
        gpu = self._device.index if self._device.type == "cuda" else None
        launch = Launch(self._run.exchange, flags, self._run.logs / "vllm.log", gpu)
        logger.info("Starting vLLM. Its log is %s.", launch.log)
        self._engine = Vllm(self._place, launch, self._settings.stall_timeout)
        self.has_started = True
        return self._engine

    def stop(self) -> None:
        if self._engine:
            self._engine.stop()
        self._engine = None
        shutil.rmtree(self._run.exchange, ignore_errors=True)

    def answer_persistently(
        self, questions: Questions, optimizer: Any, watch: Stopwatch
    ) -> tuple[str, list[Answer]]:
        """`answer`, tried again with a new engine after a failure, and cold after a second."""
        for attempt in ("with a new engine", "by the cold swap"):
            try:
                return self.answer(questions, optimizer, watch)
            except EngineError as error:
                if not self.has_started:
                    raise
                logger.warning("%s. Trying again %s.", error, attempt)
        warm, self.plan = self.plan, replace(self.plan, mode="cold")
        try:
            return self.answer(questions, optimizer, watch)
        except EngineError:
            self.plan = warm  # The cold swap is no cure, so later evaluations need not pay for it.
            raise
