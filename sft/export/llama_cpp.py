"""Finding and running llama.cpp's own tools."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from sft.data.terminal import inert
from sft.errors import EngineError, InputError

CONVERT, QUANTIZE, SPLIT, SERVER = "convert_hf_to_gguf.py", "llama-quantize", "llama-gguf-split", "llama-server"


class LlamaCpp:
    def __init__(self, home: str | None, needed: Sequence[str]) -> None:
        """Every tool that is `needed` is found now, before any work."""
        if home and not Path(home).is_dir():
            raise InputError(f"--llama_cpp {home} is not a folder. Name llama.cpp's checkout, or the one of its tools.")
        folders = [str(Path(home, inside).absolute()) for inside in (".", "bin", "build/bin")] if home else []
        path = os.pathsep.join([*folders, *os.get_exec_path()])
        self.commands = {name: _command(name, path) for name in needed}

    def run(self, name: str, *arguments: str | Path) -> None:
        done = self._finished(name, *arguments)
        if done.returncode:
            lacks = name == CONVERT and "ModuleNotFoundError" in last_lines(done.stdout)
            remedy = "\nInstall this package's `gguf` extra, and take the converter from a whole checkout." * lacks
            raise EngineError(f"{name} exited with status {done.returncode}:\n{last_lines(done.stdout)}{remedy}")

    def help(self, name: str) -> str:
        return self._finished(name, "--help").stdout

    def _finished(self, name: str, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*self.commands[name], *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )


def last_lines(output: str) -> str:
    return "\n".join(f"  {inert(line):.300}" for line in output.strip().splitlines()[-6:])


def _command(name: str, path: str) -> list[str]:
    if name == CONVERT:
        # By our Python, whose transformers wrote the files that it reads.
        if found := shutil.which(name, os.R_OK, path):
            return [sys.executable, found]
        raise InputError(f"{name} was not found. It is in llama.cpp's source: name a checkout with --llama_cpp.")
    if found := shutil.which(name, path=path):
        return [found]
    raise InputError(
        f"{name} was not found. Install llama.cpp, and put it on PATH or name its folder with --llama_cpp."
    )
