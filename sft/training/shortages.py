"""A full disk or a full GPU, as one error with its remedy."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from sft.errors import TrainingError, one_line

# Python and Rust give the number: file too large, no space, quota. torch.save only says that its stream failed.
_NO_ROOM = re.compile(r"(Errno|os error) (27|28|122)\b|inline_container\.cc.*(unexpected pos|failed writing)|iostream")
_MIB = 1 << 20


@contextmanager
def shortages_explained(folder: Path, room: int) -> Iterator[None]:
    """`room` is the free disk, in bytes, that the run needs to go on."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise TrainingError(_out_of_memory(error)) from error
    except Exception as error:
        if not (cause := _failed_write(error)):
            raise
        raise TrainingError(
            f"The disk seems to be full: writing to {folder} failed ({one_line(cause):.200}). The run needs about "
            f"{_size(room)} free, and there is {_size(shutil.disk_usage(folder).free)}. The checkpoints so far are "
            "whole. Make room or lift the quota, and the same command resumes."
        ) from error


def _failed_write(error: BaseException | None) -> BaseException | None:
    """The first error of the chain that tells of one: cleaning up after it often fails in its own way."""
    if error is None:
        return None
    return _failed_write(error.__cause__ or error.__context__) or (error if _NO_ROOM.search(str(error)) else None)


def _out_of_memory(error: BaseException) -> str:
    asked = re.search(r"Tried to allocate ([\d.]+ \w+)", str(error))
    return (
        f"The GPU ran out of memory{f' when asked for {asked[1]} more' if asked else ''}. These free some, and the run "
        """resumes with them: --trainer '{"gradient_checkpointing": true}' for long rows, --swap cold for the memory """
        "that vLLM holds. These free more, in a new --output_dir: a smaller --batch_size, --lora, --qlora."
    )


def _size(count: int) -> str:
    return f"{count / _MIB / 1024:.1f} GiB" if count >= 1024 * _MIB else f"{count / _MIB:.1f} MiB"
