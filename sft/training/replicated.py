"""Answers for a model that is not being trained, from replicas of vLLM that have the GPUs almost to themselves."""

import logging
import shutil
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from sft.data.examples import Exam
from sft.data.rendering import Renderer
from sft.engine.flags import EngineSize, serve_flags
from sft.engine.interface import Answer, Questions
from sft.engine.replicas import Replicas
from sft.engine.server import Launch, Place
from sft.engine.spread import attention_heads, first_gpus, replica_gpus, tensor_parallel
from sft.engine.vllm import Vllm
from sft.errors import EngineError, InputError
from sft.run.folder import RunFolder
from sft.settings import Settings
from sft.training.export import write_description
from sft.training.layer_by_layer import largest_layer
from sft.training.memory import GIB, Footprint, Gpu
from sft.training.spot_check import spot_check
from sft.training.stopwatch import Stopwatch
from sft.training.swap_plan import plan_swap
from sft.training.weights import BUCKET_BYTES, plain_model, weight_stream

logger = logging.getLogger(__name__)

_BUCKETS_AT_ONCE = 4
"""One is being filled, one waits, one is being handed over, and that one has a copy that the engine reads."""


def size_alone(
    model: Footprint, exam: Exam, gpu: Gpu | None, spread: int, config: Any, samples: int, test: Exam | None = None
) -> EngineSize:
    """An engine that is `spread` over GPUs like this one, and has all that is free there."""
    part = replace(
        model,
        weights=0,
        optimizer=0,
        adapters=0,
        engine_weights=model.engine_weights // spread,
        cache_per_token=model.cache_per_token // min(spread, attention_heads(config)[1]),
    )
    try:
        plan = plan_swap("park_nothing", part, exam, gpu, 0, test=test, samples=samples)
    except InputError:
        assert gpu
        raise InputError(
            f"vLLM's {model.engine_weights / GIB:.1f} GiB of weights and its cache do not fit in {spread} x "
            f"{gpu.ours / GIB:.1f} GiB. Spread it over more GPUs, free them, or lower --max_new_tokens."
        ) from None
    return replace(plan.engine, tensor_parallel=spread)


class Replicated:
    quantized = False

    def __init__(
        self, model: Any, renderer: Renderer, exam: Exam, place: Place, run: RunFolder, settings: Settings
    ) -> None:
        self.has_started = False
        self._model, self._renderer, self._place, self._run, self._settings = model, renderer, place, run, settings
        self._vllm: Replicas[Vllm] | None = None
        gpus, footprint = first_gpus(settings.gpus), Footprint.of(model, None, model.dtype.itemsize)
        gpu = None
        if gpus:
            free, total = min(torch.cuda.mem_get_info(number) for number in gpus)
            passing = largest_layer(plain_model(model)) + footprint.largest + _BUCKETS_AT_ONCE * BUCKET_BYTES
            gpu = Gpu(total, free - passing)
        spread = tensor_parallel(
            settings.tensor_parallel, settings.gpus, model.config, footprint.engine_weights, gpu.ours if gpu else None
        )
        self._size = size_alone(footprint, exam, gpu, spread, model.config, settings.samples)
        self._gpus = replica_gpus(gpus, settings.gpus, spread)

    def answer_persistently(self, questions: Questions, optimizer: Any, watch: Stopwatch) -> tuple[str, list[Answer]]:
        """The checksum of the current weights, and their answers. If every replica fails, new ones try once more."""
        try:
            return self._answer(questions, watch)
        except EngineError as error:
            if not self.has_started:
                raise
            logger.warning("%s. Trying again with new engines.", error)
        return self._answer(questions, watch)

    def stop(self) -> None:
        if self._vllm:
            self._vllm.stop()
        self._vllm = None
        shutil.rmtree(self._run.exchange, ignore_errors=True)

    def _answer(self, questions: Questions, watch: Stopwatch) -> tuple[str, list[Answer]]:
        model, probe = self._model, questions.only_probe()
        try:
            vllm = self._vllm or self._start()
            watch.lap("start")
            # The checksum is quick only on the GPU.
            buckets = ({name: t.to(model.device) for name, t in bucket.items()} for bucket in weight_stream(model))
            checksum = vllm.load(buckets)
            vllm.check(probe, partial(spot_check, model, probe))  # The check below sees only one replica's work.
            watch.lap("hand_over")
            answers = vllm.generate(questions)
            spot_check(model, questions, answers)
            watch.lap("generate")
        except BaseException:
            self.stop()
            raise
        return checksum, answers

    def _start(self) -> Replicas[Vllm]:
        write_description(self._model, self._renderer, self._run.exchange / "model")
        flags = serve_flags(
            self._size,
            dtype=str(self._model.dtype).removeprefix("torch."),
            sleeps=False,
            remote_code=plain_model(self._model)._auto_class is not None,
            user=self._settings.vllm,
        )
        launch = Launch(self._run.exchange, flags, self._run.logs / "vllm.log", [])
        start = partial(Vllm, self._place, stall_timeout=self._settings.stall_timeout, wait=False)
        self._vllm = Replicas(start, launch, self._gpus, self._size.sequences)
        self._vllm.wait_until_ready()
        self.has_started = True
        obstacle = next(filter(None, self._vllm.each(Vllm.try_ipc)), None)
        route = f"through files, not by CUDA IPC: {obstacle}" if obstacle else "by CUDA IPC"
        logger.info("vLLM is ready. Weights go %s.", route)
        return self._vllm
