"""The least vLLM for each model type, and which vLLM is installed, found without importing it."""

import os
import re
from importlib.metadata import distributions
from pathlib import Path

from sft.errors import InputError

OLDEST_VLLM = "0.26"
"""The oldest that sft is tested with."""
_LEAST_VLLM = {
    # Qwen3.5 without its vision tower.
    "qwen3_5_text": "0.27",
    "qwen3_5_moe_text": "0.27",
    # Before 0.28 it cannot read a head size for each layer. Before 0.30 it wants key norms in layers that have no keys.
    "gemma4": "0.30",
    "gemma4_text": "0.30",
    # Older ones import a class of Pixtral's that transformers 5.17 does not have.
    "mistral3": "0.31",
}
"""By `model_type`, where `OLDEST_VLLM` will not do beside our transformers. `make test-families` tries a version."""


def least_vllm(model_type: str) -> str:
    return _LEAST_VLLM.get(model_type, OLDEST_VLLM)


def why_too_old(version: str | None, model_type: str) -> str | None:
    """None also if the version is unknown."""
    found, least = release_of(version), _LEAST_VLLM.get(model_type)
    if found and least and found < (release_of(least) or ()):
        return f"A {model_type} model needs vLLM {least} or later"
    return None


def check_vllm_version(version: str | None, model_type: str) -> None:
    if reason := why_too_old(version, model_type):
        raise InputError(
            f"{reason}, and this is {version}. Upgrade it, name a newer image with --vllm_image, or use --engine "
            "transformers."
        )


def release_of(version: str | None) -> tuple[int, ...] | None:
    """The major and minor numbers. None for a development build, whose number says little about its code."""
    match = re.match(r"(\d+)\.(\d+)", version or "")
    return tuple(map(int, match.groups())) if match and ".dev" not in match.string else None


def installed_vllm(executable: Path) -> str | None:
    """The version that `executable` would run. None if it is a wrapper, which could run any."""
    executable = executable.resolve()
    try:
        with executable.open("rb") as script:
            if b"vllm.entrypoints" not in script.read(4096):
                return None
    except OSError:
        return None
    search_path = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    if len(site_packages := list({p.resolve() for p in executable.parents[1].glob("lib/python3*/*-packages")})) == 1:
        search_path.append(str(site_packages[0]))
    return next((found.version for found in distributions(name="vllm", path=search_path)), None)
