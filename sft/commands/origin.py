"""What a model owes to the run that made it."""

import logging
from pathlib import Path
from typing import TypeVar

from sft.errors import InputError
from sft.run.folder import RunFolder
from sft.settings.hosting import HostingSettings

logger = logging.getLogger(__name__)

H = TypeVar("H", bound=HostingSettings)
_LACKED_BY_ADAPTERS = ("yarn_factor", "yarn_original_length")


def as_trained(settings: H) -> H:
    """A run stands for its best/, and a model inside a run is prompted as that run prompted it."""
    model = Path(settings.model)
    if not model.is_dir():
        return settings
    if (named := RunFolder(model)).record():
        if not named.best.is_dir():
            raise InputError(f"{model} has no best/ yet. Finish the run, or name one of its checkpoints.")
        model = named.best
    model = model.resolve()
    run = RunFolder(model.parent)
    recorded = run.record().get("settings", {})
    is_adapter = (model / "adapter_config.json").exists()
    names = ["system", *(_LACKED_BY_ADAPTERS if is_adapter else ())]
    taken = {name: recorded[name] for name in names if recorded.get(name) and name not in settings.model_fields_set}
    if taken:
        logger.info("From the run in %s: %s.", run.path, ", ".join(f"--{name}" for name in taken))
    if recorded.get("qlora") and is_adapter:
        logger.warning("This adapter was trained on 4-bit weights and now meets the unrounded ones. best/ is exact.")
    return settings.model_copy(update=taken | {"model": str(model)})
