"""The command line: arguments in, one command run, an exit status out."""

import gc
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NoReturn

from sft import __version__
from sft.errors import (
    DiskError,
    EngineError,
    InputError,
    Terminated,
    TrainingError,
    UploadError,
    describe_os_error,
    raise_terminated,
)
from sft.settings import ModelSettings, resolve
from sft.settings.arguments import given_flags, split_command
from sft.settings.catalog import COMMANDS
from sft.settings.help import command_help, overview
from sft.settings.slurm import JOBS

_YOUNG_COLLECTIONS_PER_FULL = 1000
"""With Python's 10, full garbage collections take a fifth of the time that importing torch and TRL does."""


def main(work: Callable[[Sequence[str]], int] | None = None) -> NoReturn:
    signal.signal(signal.SIGTERM, raise_terminated)
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_COLLECTIONS_PER_FULL)
    sys.exit(run(sys.argv[1:], work))


def run(arguments: Sequence[str], work: Callable[[Sequence[str]], int] | None = None) -> int:
    """Returns the exit status. `work` runs instead of a command, and its errors are reported in the same way."""
    try:
        return (work or _run_command)(arguments)
    except (InputError, EngineError, TrainingError, DiskError, UploadError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except (OSError, RuntimeError) as error:
        if not (message := describe_os_error(error)):
            raise
        print(f"error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Terminated:
        return 128 + signal.SIGTERM


def _run_command(arguments: Sequence[str]) -> int:
    if list(arguments) == ["--version"]:
        print(f"sft {__version__}")
        return 0
    if list(arguments) in ([], ["-h"], ["--help"]):
        return _show(overview())
    name, flags = split_command(arguments)
    if {"-h", "--help"} & set(flags):
        if name == "slurm":  # `sft slurm train --help` shows the flags of train.
            name = next((word for word in flags if word in JOBS), name)
        return _show(command_help(name))
    given = given_flags(name, flags)
    settings = resolve(COMMANDS[name].settings, given)
    if output := getattr(settings, "output", None):
        from sft.run.output import check_output  # It loads the scorers, which --help need not wait for.

        check_output(output, given, is_report=name == "report")
    if isinstance(settings, ModelSettings) and name != "doctor":  # It lists what is missing among its checks.
        from sft.data.missing import check_inputs_exist

        check_inputs_exist(settings)
    return int(import_module(f"sft.commands.{name}").run(settings))


def _show(text: str) -> int:
    sys.stdout.write(f"{text}\n")  # In one write, so that a reader such as `head` has not left before its end.
    return 0
