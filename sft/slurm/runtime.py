"""How `srun` reaches sft's Python on a node: as it is, by Apptainer, or by pyxis."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import constants

from sft.errors import InputError
from sft.settings.slurm import SlurmSettings
from sft.slurm.job import Job

_IMAGE_PYTHON = Path("/opt/venv/bin/python")
_ROOT = Path(__file__).parents[2]


def caches() -> dict[str, Path]:
    """A container has another home, so the job is told where they are."""
    named = {"HF_HOME": constants.HF_HOME, "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    named |= {name: os.environ[name] for name in ("HF_DATASETS_CACHE", "HF_ASSETS_CACHE") if os.environ.get(name)}
    return {name: Path(folder).expanduser().absolute() for name, folder in named.items()}


def python(slurm: SlurmSettings, job: Job) -> list[str]:
    """The words that follow srun's own options."""
    if not slurm.image:
        if not (_ROOT / "launcher.py").exists():
            return [sys.executable]
        # A checkout need not be installed.
        return [
            "env",
            f"PYTHONPATH={os.pathsep.join(filter(None, [str(_ROOT), os.environ.get('PYTHONPATH')]))}",
            sys.executable,
        ]
    image, mounts = Path(slurm.image), _outermost(_folders(slurm, job))
    is_file = image.suffix in (".sif", ".sqsh") or slurm.image.startswith((".", "/")) or image.is_file()
    if is_file and not image.is_file():
        raise InputError(f"There is no image {image.absolute()}. Make it as docs/slurm.md says.")
    if image.suffix == ".sif":
        binds = [f"--bind={folder}" for folder in mounts]
        return [
            "apptainer",
            "exec",
            "--nv",
            "--no-eval",
            *binds,
            f"--pwd={Path.cwd()}",
            str(image.absolute()),
            str(_IMAGE_PYTHON),
        ]
    return [
        f"--container-image={image.absolute() if is_file else slurm.image}",
        f"--container-mounts={','.join(f'{folder}:{folder}' for folder in mounts)}",
        f"--container-workdir={Path.cwd()}",
        "--container-writable",  # For vLLM's compile cache.
        str(_IMAGE_PYTHON),
    ]


def written_folders(job: Job) -> list[Path]:
    """They must exist before they can be mounted."""
    result = [job.result if job.name == "train" else job.result.parent] if job.result else []
    return [*caches().values(), *result]


def _folders(slurm: SlurmSettings, job: Job) -> list[Path]:
    if missing := [name for name in slurm.mounts if not Path(name).is_dir()]:
        raise InputError(f"--mounts: there is no folder {missing[0]}. Check the path.")
    named = [Path.cwd(), *map(Path, slurm.mounts), *written_folders(job), *job.inputs()]
    # A link is followed inside the container, so both of its ends must be there.
    paths = [end for path in named for end in (Path(os.path.abspath(path)), path.resolve())]  # noqa: PTH100
    # A file's neighbours may be its images or imports, and a checkpoint's parent is its run.
    return [path.parent if path.is_file() or (path.parent / "run.json").exists() else path for path in paths]


def _outermost(folders: Iterable[Path]) -> list[Path]:
    unique = set(folders)
    kept = sorted(folder for folder in unique if unique.isdisjoint(folder.parents))
    for folder in kept:
        if set(str(folder)) & set(',:"\n') or folder in _IMAGE_PYTHON.parents:
            raise InputError(f"{str(folder)!r} cannot be mounted in the image. Move what the job needs from there.")
    return kept
