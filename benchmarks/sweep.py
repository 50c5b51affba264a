"""A sweep, timed beside the same runs made one by one. Any other flags are those of `sft sweep`.

The sweep goes first, so the single runs find whatever it has left in the caches.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
from setting import LAUNCHER

from sft.run.folder import RunFolder
from sft.settings import resolve
from sft.settings.arguments import given_flags
from sft.settings.sweep import SweepSettings
from sft.sweep.grid import expand_grid


def timed(*words):
    start = time.perf_counter()
    subprocess.run([sys.executable, LAUNCHER, *map(str, words)], check=True, stdout=sys.stderr)
    return time.perf_counter() - start


def run_alone(trial, folder):
    config = folder.with_name(f"{folder.name}.json")
    config.write_text(trial.settings.model_dump_json(exclude_unset=True))
    return timed("train", "--config", config, "--output_dir", folder)


def seconds_between(runs):
    """From one trial's last score to the next one's first: its last checkpoint, best/, and loading the model."""
    spans = []
    for run in runs:
        times = [path.stat().st_mtime for path in (run.path / "eval_steps").iterdir()]
        spans.append((min(times), max(times)))
    return [start - end for (_, end), (start, _) in pairwise(sorted(spans))]


def disk_bytes(folder):
    return sum({(stat := path.stat()).st_ino: stat.st_size for path in folder.rglob("*") if path.is_file()}.values())


def checksums(run):
    return [score.checksum for score in run.scores()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--scratch", type=Path, default=Path(), help="Where the runs are written, and then deleted.")
    own, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory(dir=own.scratch.absolute()) as scratch:
        swept, alone = Path(scratch, "sweep"), Path(scratch, "alone")
        flags += ["--output_dir", str(swept)]
        trials = expand_grid(resolve(SweepSettings, given_flags("sweep", flags)))
        if len(trials) < 2:
            parser.error("--vary must give two or more trials")
        sweep_seconds = timed("sweep", *flags)
        alone.mkdir()
        alone_seconds = sum(run_alone(trial, alone / trial.name) for trial in trials)
        results = {
            "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
            "trials": len(trials),
            "sweep_s": round(sweep_seconds, 1),
            "one_by_one_s": round(alone_seconds, 1),
            "between_trials_s": round(statistics.median(seconds_between(trial.run for trial in trials)), 1),
            "sweep_disk_gib": round(disk_bytes(swept) / 2**30, 2),
            "one_by_one_disk_gib": round(disk_bytes(alone) / 2**30, 2),
            "trials_with_equal_weights": sum(checksums(t.run) == checksums(RunFolder(alone / t.name)) for t in trials),
        }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
