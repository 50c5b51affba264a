"""Runs in a sibling container, to check that it shares files, locks and sockets: `python3 -c SOURCE FOLDER LOCK`

It also notes the versions of vLLM and transformers there, which takes no time, since it imports neither.
"""

import fcntl
import json
import os
import socket
import sys
from importlib.metadata import distributions
from pathlib import Path

NONCE_FILE = "nonce"
ECHO_FILE = "echo"
VERSIONS_FILE = "versions.json"
SOCKET = "probe.sock"


def main(folder: str, lock: str) -> str | None:
    os.chdir(folder)
    nonce = Path(NONCE_FILE).read_text()
    with Path(lock).open("r+") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            pass
        else:
            return "the trainer's file lock does not hold there"
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(SOCKET)
    path = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), *sys.path]  # This Python ignores that variable.
    found = {name: next(iter(distributions(name=name, path=path)), None) for name in ("vllm", "transformers")}
    Path(VERSIONS_FILE).write_text(json.dumps({name: each.version for name, each in found.items() if each}))
    Path(ECHO_FILE).write_text(nonce)
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
