"""Where the results of `train`, `eval`, `score` and `report` go."""

import json
import os
import sys
from pathlib import Path

from sft.errors import InputError
from sft.run.evaluation import Evaluation
from sft.run.outcome import Outcome

UNSCORED = 3


def announce(evaluation: Evaluation) -> int:
    """Print the metrics, or why there are none. Returns the exit status."""
    if evaluation.status != "scored":
        print(f"error: There is no score: {evaluation.error}.", file=sys.stderr)
        return UNSCORED
    print(json.dumps(evaluation.metrics))
    return 0


def summarize(outcome: Outcome) -> int:
    """Print what a run came to. Returns the exit status."""
    print(outcome.summary())
    return UNSCORED if outcome.unscored or outcome.untested else 0


def writable(output: str | Path) -> Path:
    """Checked before the work whose result it is to hold. An atomic write would replace even a folder."""
    path = Path(output).absolute()
    if path.exists() and not path.is_file():
        raise InputError(f"--output {output} is not a file. Name one.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write to {path.parent}. Make that folder, or change --output.")
    return path
