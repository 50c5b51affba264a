"""Choosing the engine for a model whose weights come from the trainer."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from sft.distributed.context import Distributed
from sft.engine.distributed import DistributedEngine
from sft.engine.external import ExternalEngine
from sft.engine.flags import serve_flags
from sft.engine.launch.server import Launcher, ServerSpec
from sft.engine.pool import EnginePool
from sft.engine.types import Engine, EngineSpec
from sft.engine.vllm import VllmEngine, VllmServer
from sft.settings import EngineSettings


@contextmanager
def open_engine(
    spec: EngineSpec, settings: EngineSettings, launcher: Launcher, shared_dir: Path, log_dir: Path, dist: Distributed
) -> Iterator[Engine]:
    """Starts nothing. On exit the engine is stopped, which removes the files that it put in `shared_dir`."""
    engine = _make_engine(spec, settings, launcher, shared_dir, log_dir, dist)
    try:
        yield engine
    finally:
        engine.stop()


def _make_engine(
    spec: EngineSpec, settings: EngineSettings, launcher: Launcher, shared_dir: Path, log_dir: Path, dist: Distributed
) -> Engine:
    if settings.engine_is_url:
        return ExternalEngine(spec, settings, shared_dir)
    size = spec.size
    assert size, "a vLLM of our own needs a size"
    start_server = partial(VllmServer, launcher, stall_timeout=settings.stall_timeout)
    flags = serve_flags(
        size, spec.dtype_name, remote_code=spec.trust_remote_code, user=[*spec.model_flags, *settings.vllm]
    )
    gpus = [spec.device.index or 0] if spec.device.type == "cuda" else []
    compiles = bool(gpus) and size.compiles and "--enforce-eager" not in flags
    server_spec = ServerSpec(shared_dir, flags, log_dir / "vllm.log", gpus, shares_compile_cache=compiles)
    if spec.replica_gpus:
        return EnginePool(start_server, server_spec, spec.replica_gpus, size.max_num_seqs)
    if dist.world_size > 1:
        return DistributedEngine(
            start_server, server_spec, dist, size.tensor_parallel_size, size.max_num_seqs, size.fp8, spec.cold
        )
    return VllmEngine(start_server, server_spec, size.fp8, spec.cold)
