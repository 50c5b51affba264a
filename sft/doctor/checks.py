"""The checks in order: all of them for `doctor`, and the quick ones before training."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from sft.doctor.engine import check_engine, check_image
from sft.doctor.finding import Finding, warning
from sft.doctor.gpu import check_gpu
from sft.doctor.hub import check_token
from sft.doctor.needs import Sizes
from sft.doctor.optimizer import check_bitsandbytes, uses_bitsandbytes
from sft.doctor.resources import check_cache, check_disk, check_ram
from sft.engine.docker.siblings import Siblings
from sft.engine.server import Place
from sft.errors import InputError, one_line
from sft.settings import Settings
from sft.training.description import ModelDescription, describe

logger = logging.getLogger(__name__)


def examine(settings: Settings) -> Iterator[Finding]:
    yield check_token()
    description = None
    try:
        description = describe(settings) if settings.model else None
    except InputError as error:
        yield Finding("failure", "model", str(error))
    yield from _quick(settings, description)
    yield from check_engine(settings, settings.run_path)


def before_training(settings: Settings, description: ModelDescription, place: Place | None, exchange: Path) -> None:
    """Call with the run folder claimed, before the weights load. The first failure is an `InputError`."""
    _heed(_quick(settings, description))
    if isinstance(place, Siblings):
        place.prepare(exchange)
        _heed(check_image(place))


def _quick(settings: Settings, description: ModelDescription | None) -> Iterator[Finding]:
    on_gpu = torch.cuda.is_available() and not settings.trainer.get("use_cpu")
    optim = str(settings.trainer.get("optim", "adamw_8bit"))
    yield from check_gpu(wanted=settings.engine != "transformers")
    if uses_bitsandbytes(optim):
        yield check_bitsandbytes("cuda" if on_gpu else "cpu", apart=on_gpu)
    sizes = None
    try:
        sizes = Sizes.of(settings, description, optim) if description else None
    except Exception as error:  # A model's own code may not run without weights, and may still train.
        fact = f"The model's size is unknown ({one_line(error):.200})."
        yield warning("model", fact, "Check --model, and check disk and RAM by hand.")
    yield check_disk(settings.run_path, sizes.disk(settings.keep_checkpoints) if sizes else None)
    if sizes and description and not Path(description.base).is_dir():
        yield check_cache(description.base, sizes.published)
    yield check_ram(sizes.ram(on_gpu) if sizes else None)


def _heed(findings: Iterable[Finding]) -> None:
    for finding in findings:
        if finding.level == "failure":
            raise InputError(finding.text)
        if finding.level == "warning":
            logger.warning("%s", finding.text)
