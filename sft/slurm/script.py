"""The batch script. Whatever a user typed is in it only as a quoted word."""

import re
from collections.abc import Sequence
from pathlib import Path
from shlex import join, quote

from jinja2 import Environment, StrictUndefined

from sft.settings.slurm import SlurmSettings
from sft.slurm import runtime
from sft.slurm.job import Job
from sft.slurm.shares import shares_of

SECONDS_TO_SAVE = 300
_ASKS_FOR_GPUS = re.compile(r"(^| )(-G|--gpus|--gres[= ](none|\S*gpu))")


def script(slurm: SlurmSettings, job: Job) -> str:
    environment = {name: str(folder) for name, folder in runtime.caches().items()}
    if slurm.download and not getattr(job.settings, "push_to_hub", None):
        environment["HF_HUB_OFFLINE"] = "1"
    jinja = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    jinja.filters |= {"word": lambda value: quote(str(value)), "words": join}
    return jinja.from_string(Path(__file__).with_name("job.sh.jinja").read_text(encoding="utf-8")).render(
        job=job,
        directives=_directives(sbatch_options(slurm, job)),
        folder=Path.cwd(),
        environment=environment,
        folders_to_mount=list(map(str, runtime.written_folders(job))) if slurm.image else [],
        python=runtime.python(slurm, job),
        shares=job.result and shares_of(job.result),
    )


def urls_file(job_id: str) -> Path:
    """Where the script sends what `serve` prints."""
    return Path(f"sft-{job_id}.urls")


def sbatch_options(slurm: SlurmSettings, job: Job) -> list[str]:
    """The user's come last, and so win."""
    options = [f"--job-name=sft-{job.name}", "--ntasks-per-node=1", "--export=ALL", "--requeue", "--open-mode=append"]
    if job.result:
        options.append(f"--signal=B:USR1@{SECONDS_TO_SAVE}")
    if not _ASKS_FOR_GPUS.search(" ".join(slurm.sbatch)):
        options.append(f"--gpus-per-node={job.gpus}")
    return [*options, *slurm.sbatch]


def _directives(words: Sequence[str]) -> list[str]:
    """An option a line. sbatch has quoting of its own, in which a backslash escapes even between single quotes."""
    lines: list[list[str]] = []
    for word in words:
        if word.startswith("-"):
            lines.append([])
        lines[-1].append(
            word if re.fullmatch(r"[\w@%+=:,./-]+", word) else '"' + re.sub(r'["\\]', r"\\\g<0>", word) + '"'
        )
    return [" ".join(line) for line in lines]
