"""`sft serve`."""

import json
import logging
import shlex
import sys
from typing import NoReturn

from sft.commands.origin import as_trained
from sft.data.template import QUESTION, SYSTEM
from sft.engine.flags import MODEL_NAME
from sft.engine.gateway import listening
from sft.errors import InputError
from sft.run.log import progress_on_stderr
from sft.settings.api_key import API_KEY, api_key, is_loopback
from sft.settings.serve import ServeSettings

logger = logging.getLogger(__name__)

_FLAGS = ("--disable-uvicorn-access-log", "--no-trust-request-chat-template")  # A template is code.


def run(settings: ServeSettings) -> NoReturn:
    key, results = api_key(), sys.stdout
    if not key and not is_loopback(settings.host):
        raise InputError(f"Other machines could reach --host {settings.host}. Put a key in {API_KEY}, or leave it out.")
    # The port is taken first, so that a clash does not wait for vLLM's start.
    with progress_on_stderr(), listening(settings.host, settings.port, key) as gateway:
        from sft.commands.hosting import hosted
        from sft.commands.prompting import Prompter
        from sft.engine.places import choose_place
        from sft.training.description import describe

        alias, settings = settings.model, as_trained(settings)
        place, model = choose_place(settings.placement, on_gpu=True), describe(settings)
        assert place
        renderer = Prompter(model).renderer()
        if settings.system is not None and SYSTEM["content"] not in renderer.template.trial([SYSTEM, QUESTION]):
            raise InputError("The chat template takes no system prompt. Remove --system, or give a --chat_template.")
        with hosted(settings, model, renderer, place, _FLAGS, settings.system, alias) as vllm:
            context = min(vllm.each(lambda engine: engine.context()))
            gateway.engines = [engine.socket for engine in vllm.engines]
            logger.info("Serving %s on %s, with a context of %d. Ctrl-C stops it.", alias, settings.host, context)
            print(gateway.url, _curl(gateway.url, bool(key)), sep="\n", file=results, flush=True)
            while True:
                vllm.each(lambda engine: engine.raise_if_ended(wait=1))
                gateway.engines = [engine.socket for engine in vllm.engines]


def _curl(url: str, has_key: bool) -> str:
    body = {"model": MODEL_NAME, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}
    words = ["curl", "-s", f"{url}/chat/completions", "-H", "Content-Type: application/json", "-d", json.dumps(body)]
    # Through a pipe, since any user can read a command line.
    return f'echo "Authorization: Bearer ${API_KEY}" | {shlex.join(words)} -H @-' if has_key else shlex.join(words)
