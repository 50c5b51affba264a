"""What must hold of a run folder, however its run went."""

import json
from contextlib import suppress

import psutil
import torch

from sft.run.training_log import read_steps
from tests.support import tiny
from tests.support.mock_control import eventually

STEPS, EVERY = 14, 3
"""Six steps make an epoch, so checkpoints fall inside one and at its end, and the last step is off the beat."""


def recipe(model, dataset):
    return {
        "model": model,
        "dataset": dataset,
        "max_steps": STEPS,
        "eval_steps": EVERY,
        "learning_rate": 2e-4,
        "max_new_tokens": 6,
        "score": "tests.faults.sabotage:score",
    }


def checkpoints(run):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in run.glob("checkpoint-*"))


def record(run):
    return json.loads((run / "run.json").read_text())


def assert_readable(run):
    """Whatever has its real name is whole."""
    for path in [*run.glob("run.json"), *run.glob("eval_steps/[!.]*"), *run.glob("[!.]*/[!.]*.json")]:
        json.loads(path.read_text())
    for folder in [*run.glob("checkpoint-*"), *run.glob("best")]:
        tiny.saved_weights(folder)
        assert (folder / "tokenizer.json").exists()
    for folder in run.glob("checkpoint-*"):
        assert torch.load(folder / "optimizer.pt")["state"]
        assert all((folder / name).exists() for name in ("scheduler.pt", "rng_state.pth", "trainer_state.json"))


def assert_no_process_left(run, mock_vllm):
    def named():
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                yield from [word for word in process.cmdline() if word.startswith(f"{run}/")]

    eventually(lambda: not mock_vllm.survivors() and not any(named()))


def assert_same_run(run, unbroken):
    def listing(folder):
        names = (str(path.relative_to(folder)) for path in folder.rglob("*"))
        return sorted(name for name in names if not name.startswith(("set-aside-", "logs/vllm")))

    def scores(folder):
        files = [json.loads(path.read_text()) for path in sorted(folder.glob("eval_steps/*"))]
        return [{key: e[key] for key in ("step", "status", "metrics", "checksum", "predictions")} for e in files]

    def curve(folder):
        return [(e["step"], e["loss"], e["learning_rate"]) for e in read_steps(folder / "logs/training.jsonl")]

    assert scores(run) == scores(unbroken)
    assert listing(run) == listing(unbroken)
    assert curve(run) == curve(unbroken)
    assert (record(run)["status"], record(run)["best_step"]) == ("finished", record(unbroken)["best_step"])
    for name in ["best", *(f"checkpoint-{step}" for step in checkpoints(unbroken))]:
        assert tiny.same_weights(tiny.saved_weights(run / name), tiny.saved_weights(unbroken / name))
