"""From `--model` to the vLLMs that serve it, for `generate`, `serve` and `export --evaluate`."""

import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import SafetensorError

from sft.data.chat.renderer import Renderer
from sft.engine.flags import MODEL_NAME
from sft.engine.gpus import choose_tp_size, first_gpus, gpu_bytes, max_num_seqs_flags, replica_gpus
from sft.engine.launch.docker.host import chown_to_user
from sft.engine.launch.server import Launcher, ServerSpec
from sft.engine.pool import EnginePool
from sft.engine.scheduler import raise_open_file_limit
from sft.engine.versions import check_vllm_version
from sft.engine.vllm import VllmServer
from sft.errors import EngineError, InputError, one_line
from sft.model.info import ModelInfo
from sft.model.load import load_model, training_dtype
from sft.model.prompting import set_default_system_prompt
from sft.model.save import save_config_and_tokenizer, save_tokenizer, save_weights
from sft.model.weights import weight_stream
from sft.settings.inference import HostingSettings

logger = logging.getLogger(__name__)

_SMALL_FILES = ("*.json", "*.py", "*.model", "*.tiktoken", "merges.txt", "vocab.txt")
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
"""In order of preference."""
_KEEP_LOGS = ".keep-logs"


@contextmanager
def scratch_dir() -> Iterator[Path]:
    """A new folder for an engine's files and logs, in the working folder, which a sibling container can see.

    It is removed on exit. After an `EngineError` or `keep_logs` it stays, if it holds a `*.log` file.
    """
    folder = _make_scratch_dir()
    with chown_to_user(folder):
        try:
            yield folder
        except EngineError:
            keep_logs(folder)
            raise
        finally:
            if (folder / _KEEP_LOGS).exists() and any(folder.rglob("*.log")):
                (folder / _KEEP_LOGS).unlink()
            else:
                shutil.rmtree(folder, ignore_errors=True)


def keep_logs(scratch: Path) -> None:
    """Call this inside `scratch_dir` when a message has pointed the user to a log in it."""
    with suppress(OSError):  # It must not hide the failure that is being reported.
        (scratch / _KEEP_LOGS).touch()


def _make_scratch_dir() -> Path:
    """It takes the first free name and not a random one, because the model's path keys vLLM's compile cache."""
    numbers = count()
    try:
        while True:
            folder = Path(f".sft-vllm-{next(numbers)}")
            with suppress(FileExistsError):
                folder.mkdir()
                return folder.absolute()
    except OSError as error:
        raise InputError(f"Cannot write to the working folder: {error.strerror}. Start from another.") from None


@contextmanager
def serve_model(
    settings: HostingSettings,
    model: ModelInfo,
    renderer: Renderer,
    launcher: Launcher,
    flags: Sequence[str],
    system: str | None = None,
    alias: str | None = None,
) -> Iterator[EnginePool]:
    """Replicas that load the model's own weights, once they are ready. `flags` come before the user's.

    `system` is put before conversations that reach vLLM without one, and `alias` is a second name for the model.
    """
    check_vllm_version(launcher.vllm_version, model.config.model_type)
    gpus = first_gpus(settings.gpus)
    tp_size_for = partial(choose_tp_size, settings.tensor_parallel, settings.gpus, model.config, memory=gpu_bytes(gpus))
    tp_size_for(weight_bytes=0)  # A size that cannot work is refused before the weights are downloaded.
    raise_open_file_limit()
    with scratch_dir() as scratch:
        shared_dir = scratch / ".exchange"
        folder = shared_dir / "model"
        try:
            folder.mkdir(parents=True)
            weights = _stage(settings, model, renderer, folder)
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot put the model in {folder} ({one_line(error)}). Check the disk.") from error
        if system is not None:
            set_default_system_prompt(system, renderer, folder)
        weight_bytes = sum(file.stat().st_size for file in weights or folder.glob("*.safetensors"))
        tp_size = tp_size_for(weight_bytes=weight_bytes)
        limit = max_num_seqs_flags(model.config, weight_bytes, tp_size, gpu_bytes(gpus))
        all_flags = _all_flags(settings, [*limit, *flags], alias, tp_size)
        spec = ServerSpec(shared_dir, all_flags, scratch / "vllm.log", gpus, weights, controlled=False)
        start_server = partial(VllmServer, launcher, stall_timeout=settings.stall_timeout)
        pool = EnginePool(start_server, spec, replica_gpus(gpus, settings.gpus, tp_size))
        try:
            pool.start(write_config=lambda folder: None)  # It is already written.
            pool.wait_until_ready()
            yield pool
        finally:
            if pool.replicas_lost:
                keep_logs(scratch)
            pool.stop()


def _all_flags(settings: HostingSettings, defaults: Sequence[str], alias: str | None, tp_size: int) -> list[str]:
    """The last mention of a flag wins. -1 is the longest context that the GPU has room for."""
    flags = ["--max-model-len", "-1", *defaults, *settings.vllm, "--served-model-name", MODEL_NAME]
    if alias and alias != MODEL_NAME:
        flags.append(alias)
    if settings.trust_remote_code:
        flags.append("--trust-remote-code")
    if tp_size > 1:
        flags += ["--tensor-parallel-size", str(tp_size)]
    return flags


def _stage(settings: HostingSettings, model: ModelInfo, renderer: Renderer, folder: Path) -> list[Path]:
    """Fill `folder`, so that vLLM prompts and stops as evaluation does. Returns the weight files to link into it."""
    if model.adapter:
        logger.info("Merging the adapter into %s.", model.base)
        merged = load_model(model, training_dtype(), settings.trust_remote_code)
        save_config_and_tokenizer(merged, renderer, folder)
        save_weights(weight_stream(merged), folder)
        return []
    source, weights = model_files(model)
    for path in (path for pattern in _SMALL_FILES for path in source.glob(pattern)):
        if path.name != "chat_template.json":  # A processor would prefer it to ours.
            shutil.copyfile(path, folder / path.name)
    if settings.yarn_factor:
        model.config.save_pretrained(folder)
    generation = folder / "generation_config.json"
    defaults = json.loads(generation.read_bytes()) if generation.exists() else {}
    generation.write_text(json.dumps(defaults | {"eos_token_id": renderer.stop_token_ids, "_from_model_config": False}))
    save_tokenizer(renderer, folder)
    return weights


def model_files(model: ModelInfo) -> tuple[Path, list[Path]]:
    for pattern in _WEIGHTS:
        source = Path(model.base)
        if model.base_commit:
            wanted = [*_SMALL_FILES, pattern]
            try:
                # Some repositories hold their weights a second time, in a folder or in another format.
                unwanted = ["*/*", "consolidated*"]
                source = Path(
                    snapshot_download(
                        model.base, revision=model.base_commit, allow_patterns=wanted, ignore_patterns=unwanted
                    )
                )
            except OSError as error:
                raise InputError(f"Cannot fetch {model.base} ({one_line(error):.300}). Check the network.") from error
        if weights := sorted(source.glob(pattern)):
            return source, weights
    raise InputError(f"{model.base} holds no weights. Name a whole model with --model.")
