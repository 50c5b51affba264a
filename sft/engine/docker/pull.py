"""Pulling an image. The SDK's own `pull` shows no progress, and takes a failed download for a success."""

import logging
from collections.abc import Iterable
from typing import Any

from docker import APIClient
from tqdm import tqdm

from sft.engine.docker.daemon import FAILURES, explain
from sft.errors import InputError

logger = logging.getLogger(__name__)


def pull(api: APIClient, image: str, architecture: str) -> None:
    logger.info("Pulling %s for %s.", image, architecture)
    try:
        failure = _follow(api.pull(image, stream=True, decode=True, platform=f"linux/{architecture}"))
    except FAILURES as error:
        failure = explain(error)
    if failure:
        raise InputError(
            f"Cannot pull {image} ({failure}). Check the name, the network and the disk, "
            "or fetch it on the host with `docker pull` or `docker load`."
        )


def _follow(events: Iterable[dict[str, Any]]) -> str | None:
    """Returns the error that ended the pull, if one did."""
    sizes: dict[str, int] = {}
    received: dict[str, int] = {}
    with tqdm(desc="Pulling", unit="B", unit_scale=True) as bar:
        for event in events:
            if "error" in event:
                return " ".join(str(event["error"]).split())
            layer, status, detail = event.get("id", ""), event.get("status"), event.get("progressDetail") or {}
            if status == "Downloading" and "total" in detail:
                sizes[layer], received[layer] = detail["total"], detail.get("current", 0)
            elif status in ("Download complete", "Pull complete") and layer in sizes:
                received[layer] = sizes[layer]
            elif status == "Extracting":  # Takes about as long as the download.
                bar.set_postfix_str(f"unpacking {layer}", refresh=False)
            bar.total = sum(sizes.values()) or None
            bar.update(sum(received.values()) - bar.n)
    return None
