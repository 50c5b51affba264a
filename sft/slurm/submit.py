"""On the login node: download what a job needs, submit it, and wait for a server's URLs."""

import logging
import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from sft.data.readers.sources import is_hub_dataset, read_splits
from sft.errors import EngineError, InputError
from sft.export.hub.repository import Repository
from sft.run.adapter import starting_adapter
from sft.run.inherit import resolve_model
from sft.settings import Settings
from sft.settings.export import is_gguf
from sft.settings.slurm import SlurmSettings
from sft.slurm.job import Job
from sft.slurm.script import sbatch_options

logger = logging.getLogger(__name__)

_POLL_SECONDS = 5
_LINES_PER_SERVER = 2
"""`serve` prints its URL and a `curl` line."""


def submit(slurm: SlurmSettings, job: Job, script: str) -> str:
    """Returns the job's id, which is empty under sbatch's --test-only."""
    if not shutil.which("sbatch"):
        raise InputError("There is no `sbatch` on PATH. Run this on a login node, or add --dry_run for the script.")
    if job.settings.engine == "process" and not slurm.image:
        from sft.engine.launch.process import ProcessLauncher

        ProcessLauncher()  # This raises if vLLM is missing. The job inherits our PATH, so it would not find it either.
    if job.push_to_hub:
        Repository(job.push_to_hub).check_can_upload()
    if slurm.download and not is_gguf(job.settings.model):
        _download(job)
    # The script has these options too, but only the command line overrides variables such as SBATCH_EXPORT.
    command = ["sbatch", "--parsable", *sbatch_options(slurm, job)]
    sbatch = subprocess.run(command, input=os.fsencode(script), stdout=subprocess.PIPE)
    last_line = sbatch.stdout.decode().strip().rpartition("\n")[2]
    job_id = last_line.partition(";")[0]
    if sbatch.returncode and not job_id:
        raise InputError("sbatch refused the job. Correct --sbatch; --dry_run shows all that it was given.")
    if sbatch.returncode:  # Under --wait, sbatch exits with the job's status.
        raise EngineError(f"Job {job_id} ended with status {sbatch.returncode}. Its log says why.")
    if job_id:
        logger.info("Submitted job %s. `scancel %s` stops it.", job_id, job_id)
    return job_id


def wait_for_urls(job_id: str) -> str:
    """Return what `serve` printed, once every node has printed it. The batch script sends that to a file."""
    logger.info("Waiting until it serves. Ctrl-C ends the wait, and leaves the job.")
    while True:
        command = ["squeue", "--noheader", f"--jobs={job_id}", "--format=%D"]
        squeue = subprocess.run(command, capture_output=True, text=True)
        if not squeue.stdout.strip() and (squeue.returncode == 0 or "Invalid job id" in squeue.stderr):
            raise EngineError(f"Job {job_id} ended before it served. Its log says why.")
        if squeue.returncode == 0:
            with suppress(FileNotFoundError):
                printed = Path(f"sft-{job_id}.urls").read_text()
                nodes = int(squeue.stdout.partition("-")[0])  # A pending job may have a range, such as 2-4.
                if printed.count("\n") >= _LINES_PER_SERVER * nodes:
                    return printed.removesuffix("\n")
        time.sleep(_POLL_SECONDS)


def _download(job: Job) -> None:
    from sft.engine.hosting import model_files
    from sft.model.info import image_processor_of, load_model_info

    model = load_model_info(job.settings if isinstance(job.settings, Settings) else resolve_model(job.settings))
    model_files(model)
    image_processor_of(model)
    if isinstance(job.settings, Settings) and job.settings.adapter:
        starting_adapter(job.settings)
    for source in filter(is_hub_dataset, job.datasets):
        read_splits(source)
