"""The checks in order: all of them for `doctor`, and the quick ones before training."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from sft.doctor.engine import check_engine, check_image
from sft.doctor.finding import Finding
from sft.doctor.gpu import check_gpu
from sft.doctor.hub import check_token, check_upload
from sft.doctor.needs import Sizes
from sft.doctor.optimizer import check_bitsandbytes, uses_bitsandbytes
from sft.doctor.resources import check_cache, check_disk, check_ram
from sft.engine.docker.siblings import Siblings
from sft.engine.server import Place
from sft.errors import InputError
from sft.ranks.team import team
from sft.settings import Settings
from sft.training.description import ModelDescription, describe
from sft.training.execution import Execution
from sft.training.optimizer import optimizer_name
from sft.training.replicated import engine_gpus

logger = logging.getLogger(__name__)


def examine(settings: Settings) -> Iterator[Finding]:
    yield check_token()
    if settings.push_to_hub:
        yield check_upload(settings.push_to_hub)
    sizes = None
    try:
        sizes = Sizes.of(settings, describe(settings), optimizer_name(settings)) if settings.model else None
    except InputError as error:
        yield Finding("failure", "model", str(error))
    try:
        engine_gpus(settings)
    except InputError as error:
        yield Finding("failure", "GPU", str(error))
    yield from _quick(settings, sizes, optimizer_name(settings))
    yield from check_engine(settings, settings.run_path)


def before_training(
    settings: Settings, description: ModelDescription, execution: Execution, place: Place | None, exchange: Path
) -> None:
    """Call with the run folder claimed, before the weights load. The first failure is an `InputError`."""
    sizes = Sizes.given(execution.whole, description, execution.parked * team().on_this_machine)
    _heed(_quick(settings, sizes, execution.optimizer))
    if isinstance(place, Siblings):
        place.prepare(exchange)
        _heed(check_image(place))


def _quick(settings: Settings, sizes: Sizes | None, optimizer: str) -> Iterator[Finding]:
    on_gpu = torch.cuda.is_available()
    yield from check_gpu(wanted=settings.engine != "transformers")
    if settings.qlora or uses_bitsandbytes(optimizer):
        yield check_bitsandbytes("cuda" if on_gpu else "cpu", apart=on_gpu)
    yield check_disk(settings.run_path, sizes.disk(settings.keep_checkpoints) if sizes else None)
    if sizes and sizes.hub_id:
        yield check_cache(sizes.hub_id, sizes.published)
    yield check_ram(sizes.ram(on_gpu) if sizes else None)


def _heed(findings: Iterable[Finding]) -> None:
    for finding in findings:
        if finding.level == "failure":
            raise InputError(finding.text)
        if finding.level == "warning":
            logger.warning("%s", finding.text)
