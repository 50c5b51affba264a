"""bitsandbytes can import without complaint and still fail at its first kernel."""

import re
import subprocess
import sys

from sft.doctor import trial_step
from sft.doctor.finding import Finding, failure, ok
from sft.errors import one_line


def uses_bitsandbytes(optim: str) -> bool:
    return bool(re.search("8bit|bnb|paged|lion|ademamix", optim)) and "torch" not in optim


def check_bitsandbytes(device: str, apart: bool) -> Finding:
    """`apart` takes the step in another process: at a CUDA error, bitsandbytes' C code exits instead of raising."""
    fault = _fault_apart(device) if apart else _fault(device)
    if fault is None:
        return ok("bitsandbytes", f"A step of the 8-bit optimizer on {device} gave the right weights.")
    return failure(
        "bitsandbytes",
        f"A step of the 8-bit optimizer on {device} failed ({fault:.300}).",
        "Install a bitsandbytes built for this GPU and torch's CUDA (`python -m bitsandbytes` shows what it found), "
        """or train without it and without --qlora: --trainer '{"optim": "adamw_torch"}'.""",
    )


def _fault(device: str) -> str | None:
    try:
        trial_step.step(device)
    except Exception as error:
        return one_line(error)
    return None


def _fault_apart(device: str) -> str | None:
    command = [sys.executable, "-P", trial_step.__file__, device]
    trial = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if trial.returncode == 0:
        return None
    if "busy or unavailable" in trial.stderr:  # A GPU in exclusive mode admits only this process.
        return _fault(device)
    lines = trial.stderr.strip().splitlines()
    causes = [line for line in lines if re.match(r"[\w.]*Error\b", line)]
    return next(reversed(causes or lines), f"exit status {trial.returncode}")
