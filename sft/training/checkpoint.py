"""Checkpoints that appear whole or not at all, and that reach the disk while training goes on."""

import dataclasses
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import TrainerState, TrainingArguments
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from sft import files
from sft.data.chat.renderer import Renderer
from sft.distributed.context import Distributed
from sft.distributed.sharding import gather_states, is_sharded
from sft.engine.transport import with_checksum
from sft.engine.worker.checksum import Checksum
from sft.model.lora import Model, has_adapter
from sft.model.save import save_config_and_tokenizer, save_generation_config, save_tokenizer, save_weights
from sft.model.weights import Bucket, drain, weight_stream
from sft.run.checkpoints import optimizer_files
from sft.run.folder import RunFolder
from sft.run.selection import BestCheckpointPolicy
from sft.sampling.host_memory import PinnedPool

_SECONDS_BETWEEN_FLUSHES = 1
"""Linux would leave the disk idle until gigabytes of the files are waiting in RAM.

Only a local disk is flushed so. A mounted bucket would upload the whole file each time.
"""


class Checkpointer:
    """Use it inside `running`. Trainer writes the small files, and this the weights and the optimizer's state."""

    def __init__(
        self,
        run: RunFolder,
        model: Model,
        renderer: Renderer,
        policy: BestCheckpointPolicy,
        dist: Distributed,
        background: bool = False,
        pinned: PinnedPool | None = None,
    ) -> None:
        self._run, self._model, self._renderer, self._policy, self._dist = run, model, renderer, policy, dist
        self._writer = CheckpointWriter(background, pinned)
        self._keep: int | None = None
        self._saved: set[int] = set()
        self.earlier_steps: set[int] = set()
        """Those whose checkpoints were there when `running` began."""
        self._written: dict[int, tuple[str, object]] = {}
        self.staging: Path | None = None
        """While a checkpoint is being made, what Trainer must take for its output folder."""

    @property
    def has_sharded_optimizer(self) -> bool:
        return is_sharded(self._model) and not has_adapter(self._model)

    @contextmanager
    def running(self, keep: int | None) -> Iterator[None]:
        """`keep` is how many of the newest stay beside the best. On leaving, every checkpoint is on disk."""
        self._keep = keep
        self.earlier_steps = set(self._dist.broadcast(self._run.checkpoints))
        self._saved = set(self.earlier_steps)
        with self._dist.on_abort(lambda failed: self._writer.join()), closing(self._writer):
            self._prune()  # The last process may have died between a score and this.
            yield

    def save(self, step: int, optimizer: Optimizer, args: TrainingArguments, write: Callable[[], None]) -> bool:
        """`write` is Trainer's own way to save, which calls back below. Returns whether this rank began a new one."""
        if step in self._saved:
            return False
        self._saved.add(step)
        if self._dist.is_main:
            self._stage(step, args, write)
            self.prune()
        elif self.has_sharded_optimizer:
            drain(weight_stream(self._model))
            drain(gather_states(optimizer.state_dict(), args.device, self._dist))
        self._dist.barrier()
        return self._dist.is_main

    def save_model(self, step: int, folder: Path, args: TrainingArguments) -> None:
        save_config_and_tokenizer(self._model, self._renderer, folder)
        torch.save(args, folder / TRAINING_ARGS_NAME)
        buckets: Iterable[Bucket] = weight_stream(self._model)
        if self._writer.background:
            buckets = [self._writer.snapshot(bucket) for bucket in buckets]

        def write(staged: Path) -> None:
            checksum = Checksum()
            save_weights(with_checksum(buckets, checksum), staged)
            self._written[step] = (checksum.hexdigest(), _weight_file_versions(staged))

        self._writer.later(write)

    def checksum(self, step: int) -> str | None:
        """That of the weights as this process wrote them. None if it did not, or if a file has changed since."""
        checksum, versions = self._written.get(step, (None, None))
        return checksum if versions == _weight_file_versions(self._run.checkpoint(step)) else None

    def save_prompting(self, folder: Path) -> None:
        """For an adapter, which Trainer saves with the tokenizer as it was given and not as it was scored."""
        save_tokenizer(self._renderer, folder)
        save_generation_config(self._model, self._renderer, folder)

    def save_optimizer(self, folder: Path, optimizer: Optimizer, scheduler: LRScheduler, device: torch.device) -> None:
        torch.save(scheduler.state_dict(), folder / SCHEDULER_NAME)
        state = self._writer.snapshot(optimizer.state_dict())

        def write(staged: Path) -> None:
            if not self.has_sharded_optimizer:
                return torch.save(state, optimizer_files(staged, 1)[0])
            paths = optimizer_files(staged, self._dist.world_size)
            for path, ranks_state in zip(paths, gather_states(state, device, self._dist), strict=True):
                torch.save(ranks_state, path)

        self._writer.later(write)

    def load_sharded_optimizer(self, checkpoint: Path, optimizer: Optimizer, scheduler: LRScheduler) -> None:
        own = optimizer_files(checkpoint, self._dist.world_size)[self._dist.rank]
        optimizer.load_state_dict(torch.load(own, "cpu", weights_only=True))
        scheduler.load_state_dict(torch.load(checkpoint / SCHEDULER_NAME, weights_only=True))

    def update_state(self, state: TrainerState) -> None:
        """A checkpoint is made before its step is scored. This adds the score to its `trainer_state.json`."""
        if self._dist.is_main:
            path = self._run.checkpoint(state.global_step) / TRAINER_STATE_NAME
            text = json.dumps(dataclasses.asdict(state), indent=2, sort_keys=True) + "\n"
            self._writer.then(lambda: files.write_text(path, text))

    def prune(self) -> None:
        """Record the best step and delete old checkpoints, once those that are being written are on disk."""
        self._writer.then(self._prune)

    def wait(self) -> None:
        self._writer.wait()

    def raise_if_failed(self) -> None:
        """Steps that cannot be saved are not worth taking, so a failed write need not wait for the next checkpoint."""
        if self._writer.has_failed:
            self._writer.wait()

    def _stage(self, step: int, args: TrainingArguments, write: Callable[[], None]) -> None:
        checkpoint = self._run.checkpoint(step)
        token, args.hub_token = args.hub_token, None  # Trainer pickles its arguments.
        try:
            with self._writer.writing(checkpoint) as staged:
                self.staging = staged.with_name(f"{staged.name}-parent")
                write()
                (self.staging / checkpoint.name).rename(staged)
        finally:
            if self.staging:
                shutil.rmtree(self.staging, ignore_errors=True)
            args.hub_token, self.staging = token, None

    def _prune(self) -> None:
        if self._dist.is_main:
            self._run.prune_checkpoints(self._policy, self._keep)


def _weight_file_versions(folder: Path) -> dict[str, tuple[int, int]]:
    stats = {path.name: path.stat() for path in folder.glob("model*.safetensors*")}
    return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


class CheckpointWriter:
    """Jobs run one at a time and in order, so a checkpoint is on disk before the job that deletes an older one."""

    def __init__(self, background: bool, pinned: PinnedPool | None = None) -> None:
        self.background, self._pinned = background, pinned or PinnedPool()
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._jobs: list[Future[None]] = []
        self._large_writes: list[Callable[[Path], object]] = []
        self._buffers: dict[tuple[object, ...], torch.Tensor] = {}

    @contextmanager
    def writing(self, checkpoint: Path) -> Iterator[Path]:
        """Yield where the small files go. What is given to `later` joins them, and then the folder appears."""
        self.wait()  # The last checkpoint may still be reading the snapshot.
        with ExitStack() as stack:
            folder = stack.enter_context(files.staged(checkpoint))
            self._large_writes = []
            yield folder
            writes, unfinished = self._large_writes, stack.pop_all()

        def finish() -> None:
            with unfinished:
                if not self.background:  # They may call collectives.
                    for write in writes:
                        write(folder)
                    return
                with ThreadPoolExecutor(thread_name_prefix="checkpoint-files") as threads:
                    running = [threads.submit(write, folder) for write in writes]
                    while files.is_on_local_disk(folder) and futures.wait(running, _SECONDS_BETWEEN_FLUSHES).not_done:
                        files.flush_so_far(folder)
                for ended in running:
                    ended.result()

        self.then(finish)

    def later(self, write: Callable[[Path], object]) -> None:
        self._large_writes.append(write)

    def snapshot(self, content: Any, *path: object) -> Any:
        """A copy that neither training nor offloading can change. Its memory is used again under the same `path`."""
        if not self.background:
            return content
        if isinstance(content, torch.Tensor):
            key = (*path, content.shape, content.dtype)
            if key not in self._buffers:
                buffer = self._pinned.take(content.nbytes)
                if buffer is None:
                    buffer = torch.empty(content.nbytes, dtype=torch.uint8)
                self._buffers[key] = buffer.view(content.dtype).view(content.shape)
            return self._buffers[key].copy_(content.detach())
        if isinstance(content, dict):
            return {name: self.snapshot(item, *path, name) for name, item in content.items()}
        if type(content) in (list, tuple):
            return type(content)(self.snapshot(item, *path, index) for index, item in enumerate(content))
        return content

    def then(self, job: Callable[[], None]) -> None:
        """Run `job` after those before it, unless one of them failed."""
        earlier = self._jobs[-1:]

        def run() -> None:
            for future in earlier:
                future.result()
            job()

        if self.background:
            self._jobs.append(self._thread.submit(run))
        else:
            job()

    @property
    def has_failed(self) -> bool:
        return any(job.done() and job.exception() for job in self._jobs)

    def wait(self) -> None:
        """Return when all is on disk, or raise what went wrong."""
        while self._jobs:
            self._jobs[0].exception()  # This waits. The job stays listed if a signal ends the wait.
            self._jobs.pop(0).result()

    def join(self) -> None:
        """Like `wait`, for another thread. No job can follow."""
        self._thread.shutdown()

    def close(self) -> None:
        """Wait, and free the snapshot. The writer can be used again."""
        try:
            self.wait()
        finally:
            self._thread.shutdown()
            self._thread, self._jobs, self._buffers = ThreadPoolExecutor(1, "checkpoints"), [], {}
