"""Lets `vllm serve` do its imports before its flags are known. It runs outside sft, and imports nothing of it.

vLLM loads its plugins between its imports and the parsing of its command line, and `wait_for_flags` is one.
As a script, `preload_plugin.py VLLM --uds SOCKET`, this runs vLLM with a placeholder for the flags.
"""

import gc
import json
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

PLACEHOLDER = "--sft-flags-follow"
"""A vLLM that has not loaded the plugin refuses it, and so starts nothing."""
REQUEST, TAKEN = "request.json", "taken.json"
_INSPECTION_TIMEOUT = 120


def wait_for_flags() -> None:
    if PLACEHOLDER not in sys.argv:  # vLLM's other processes load the plugins too.
        return
    gc.freeze()  # The engine is a fork of this process, and each of its garbage collections would copy all pages.
    model, *flags = _take_request()
    sys.argv[sys.argv.index(PLACEHOLDER)] = model
    sys.argv += flags
    with suppress(ImportError, AttributeError):
        _inspect_models_in_a_fork(import_module("vllm.model_executor.models.registry"))


def _take_request() -> list[str]:
    """Wait for it, become the process that it describes, and return the words that follow `vllm serve`."""
    path = Path(__file__).with_name(REQUEST)
    while not path.exists():
        time.sleep(0.02)
    request = json.loads(path.rename(path.with_name(TAKEN)).read_bytes())
    with Path(request["log"]).open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.path.insert(0, request["shared_dir"])
    os.environ["PYTHONPATH"] = request["shared_dir"] + os.pathsep + os.environ["PYTHONPATH"]
    return list(request["arguments"])


def _inspect_models_in_a_fork(registry: Any) -> None:
    """vLLM looks at an architecture that it has not cached in a new Python, which would do all the imports again."""
    in_new_python = registry._run_in_subprocess

    def in_fork(function: Callable[[], object]) -> object:
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)

        def answer() -> None:
            with suppress(Exception):  # The new Python reports it.
                sender.send(function())

        child = context.Process(target=answer)
        child.start()
        sender.close()
        try:
            with suppress(EOFError):
                if receiver.poll(_INSPECTION_TIMEOUT):
                    return receiver.recv()
        finally:
            child.kill()
            child.join()
        return in_new_python(function)

    registry._run_in_subprocess = in_fork


def main(executable: str, *socket_flags: str) -> int:
    status = subprocess.call([executable, "serve", PLACEHOLDER, *socket_flags])
    if not Path(__file__).with_name(TAKEN).exists():  # It is started in the usual way, and logs any fault again.
        status = subprocess.call([executable, "serve", *_take_request(), *socket_flags])
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
