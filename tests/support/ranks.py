"""Runs of the tiny model on several ranks, and the same on one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import sft
from tests.support import tiny

LAUNCHER = Path(__file__).parents[2] / "launcher.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


class Runs:
    def __init__(self, model, folder):
        self.folder, self._started = folder, []
        self.defaults = {
            "model": str(model),
            "dataset": str(tiny.write_dataset(folder / "colours.json")),
            "max_steps": 6,
            "eval_steps": 3,
            "batch_size": 5,  # Of 24 rows: shares are uneven, and the last step of an epoch is short.
            "learning_rate": 3e-3,
            "max_new_tokens": 8,
            "score": "f1",
            # Adam's first steps turn the rounding error of a gradient near zero into a whole step.
            "trainer": {"optim": "adamw_torch", "adam_epsilon": 1e-4},
        }

    def alone(self, name, **settings):
        settings = self.defaults | settings
        return sft.train_and_evaluate(
            settings.pop("model"), settings.pop("dataset"), output_dir=self.folder / name, **settings
        )["output_dir"]

    def start(self, name, starter=(sys.executable,), environment=None, **settings):
        flags = self.defaults | settings | {"output_dir": str(self.folder / name)}
        words = [f"--{flag}={value if isinstance(value, str) else json.dumps(value)}" for flag, value in flags.items()]
        errors = self.folder / f"stderr-{len(self._started)}"
        with errors.open("w") as stderr:
            process = subprocess.Popen(
                [*starter, LAUNCHER, *words],
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
                env=os.environ | (environment or {}),
            )
        process.said = errors.read_text
        self._started.append(process)
        return process

    def finish(self, name, **settings):
        process = self.start(name, **settings)
        assert process.wait(600) == 0, process.said()
        return self.folder / name

    def end_all(self):
        for process in self._started:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children():
                    child.kill()
                process.kill()
            process.communicate()


def ranks_of(process):
    """A child that is forked and has not yet started its program still has its parent's environment."""
    children = [child for child in psutil.Process(process.pid).children() if "RANK" in child.environ()]
    return sorted(children, key=lambda child: int(child.environ()["RANK"]))


def losses(run):
    return [json.loads(line)["loss"] for line in (run / "logs/training.jsonl").read_text().splitlines()]


def assert_alike(ours, theirs, steps=(0, 3, 6)):
    """The same losses, weights, answers and scores, but for the order in which floats were added."""
    torch.testing.assert_close(losses(ours), losses(theirs), rtol=1e-4, atol=1e-5)
    for name in (f"checkpoint-{steps[-1]}", "best"):
        mine, other = tiny.saved_weights(ours / name), tiny.saved_weights(theirs / name)
        torch.testing.assert_close(mine, other, rtol=0, atol=2e-5)
    for step in steps:
        mine, other = tiny.evaluation(ours, step), tiny.evaluation(theirs, step)
        assert mine["status"] == "scored"
        assert mine["predictions"] == other["predictions"]
        assert mine["metrics"] == pytest.approx(other["metrics"], rel=1e-4)
    assert (ours / "best/config.json").read_text() == (theirs / "best/config.json").read_text()
