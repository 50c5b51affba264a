"""Slurm's own commands."""

import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress

from sft.errors import EngineError, InputError
from sft.slurm.script import urls_file

_SECONDS_BETWEEN_LOOKS = 5


def submit(script: str, options: Sequence[str]) -> str:
    """The job's id, or nothing under --test-only. `options` are given again, to win over such as SBATCH_EXPORT."""
    done = subprocess.run(["sbatch", "--parsable", *options], input=os.fsencode(script), stdout=subprocess.PIPE)
    job_id = done.stdout.decode().strip().rpartition("\n")[2].partition(";")[0]
    if done.returncode and not job_id:
        raise InputError("sbatch refused the job. Correct --sbatch; --dry_run shows all that it was given.")
    if done.returncode:  # Under --wait.
        raise EngineError(f"Job {job_id} ended with status {done.returncode}. Its log says why.")
    return job_id


def wait_for_urls(job_id: str) -> str:
    """What `serve` prints, once every node has printed it."""
    while True:
        look = ["squeue", "--noheader", f"--jobs={job_id}", "--format=%D"]
        found = subprocess.run(look, capture_output=True, text=True)
        if not found.stdout.strip() and (not found.returncode or "Invalid job id" in found.stderr):
            raise EngineError(f"Job {job_id} ended before it served. Its log says why.")
        with suppress(FileNotFoundError):
            printed = urls_file(job_id).read_text()
            if not found.returncode and printed.count("\n") >= 2 * int(found.stdout.partition("-")[0]):
                return printed
        time.sleep(_SECONDS_BETWEEN_LOOKS)
