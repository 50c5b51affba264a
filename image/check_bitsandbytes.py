"""Fail a build whose bitsandbytes lacks its library for that CUDA: `check_bitsandbytes.py cu126|cu130 MACHINE [BUILT]`

A library in the folder BUILT replaces the wheel's first. Without one, bitsandbytes still imports, and fails only at
the first optimizer step on a GPU.
"""

import platform
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

ELF_MACHINES = {"x86_64": 62, "aarch64": 183}


def main(cuda: str, machine: str, built: str | None = None) -> str | None:
    if platform.machine() != machine:
        return f"This Dockerfile is for {machine}, and its base image is {platform.machine()}. Pass --platform."
    package = find_spec("bitsandbytes")  # Not imported, which would load the library for the builder's hardware.
    if package is None or package.origin is None:
        return "bitsandbytes is not installed."
    library = Path(package.origin).with_name(f"libbitsandbytes_cuda{cuda.removeprefix('cu')}.so")
    if built and Path(built, library.name).exists():
        shutil.copyfile(Path(built, library.name), library)
    if not library.exists():
        return f"{library} is missing. Lock a bitsandbytes that has it, or build it from source."
    header = library.read_bytes()[:20]
    if header[:4] != b"\x7fELF" or int.from_bytes(header[18:], "little") != ELF_MACHINES[machine]:
        return f"{library} is not a library for {machine}."
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
