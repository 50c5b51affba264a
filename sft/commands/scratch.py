"""A folder for the files and log of a vLLM that belongs to no run."""

from contextlib import suppress
from itertools import count
from pathlib import Path

from sft.errors import InputError
from sft.run.folder import RunFolder


def new_scratch() -> RunFolder:
    """In the working folder, which a sibling container can see. It is the caller's alone, until they remove it.

    The name recurs because the model's path is part of the key of vLLM's compile cache.
    """
    numbers = count()
    try:
        while True:
            with suppress(FileExistsError):
                (path := Path(f".sft-vllm-{next(numbers)}")).mkdir()
                return RunFolder(path)
    except OSError as error:
        raise InputError(f"Cannot write to the working folder: {error.strerror}. Start from another.") from None
