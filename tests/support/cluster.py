"""A test's handle on the Slurm of .ci/with-slurm."""

import subprocess
import sys
import time
from pathlib import Path

from tests.support.mock_control import eventually

LAUNCHER = Path(__file__).parents[2] / "launcher.py"


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def sft_slurm(sbatch, *words):
    return output_of(sys.executable, LAUNCHER, "slurm", "--sbatch", f"--gres=none {sbatch}", *map(str, words))


class SlurmJob:
    def __init__(self, number):
        self.number = number

    def field(self, name):
        return output_of("squeue", "--noheader", "--states=all", f"--jobs={self.number}", f"--Format={name}:200")

    @property
    def log(self):
        path = Path(f"slurm-{self.number}.out")
        return path.read_text() if path.exists() else ""

    def has_ended(self):
        return self.field("State") in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

    def wait_until(self, condition):
        eventually(lambda: condition() or self.has_ended() or time.sleep(0.3), patience=600)
        assert condition(), self.log

    def outcome(self):
        """Its state, its exit status and how often it was requeued."""
        self.wait_until(self.has_ended)
        return self.field("State"), int(self.field("exit_code")) >> 8, int(self.field("RestartCnt"))

    def preempt(self):
        output_of("sbatch", "--partition=high", "--nodes=2", "--output=/dev/null", "--wrap=true")
