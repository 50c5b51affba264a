"""Runs in a sibling container, to read a tensor as vLLM's worker does: `python3 -c SOURCE SHARED_DIR DEVICE HANDLE`"""

import json
import sys
from importlib import import_module
from types import SimpleNamespace

import torch


def main(shared_dir: str, device: str, handle: str) -> str | None:
    """Prints the tensor's checksum."""
    sys.path.insert(0, shared_dir)
    worker = SimpleNamespace(device=torch.device(device))
    request = json.dumps({"do": "probe", "parcel": json.loads(handle)})
    reply = import_module("sft_inside.worker").Extension.sft_call(worker, request)
    if "error" in reply:
        return reply["error"]
    print(reply["checksum"])
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
