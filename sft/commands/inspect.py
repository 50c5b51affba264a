"""`sft inspect`."""

import statistics
from collections.abc import Sequence

from sft.commands.grading import grading
from sft.commands.preparation import prepare
from sft.data.examples import NO_LOSS
from sft.data.splits import load_rows
from sft.engine.places import choose_place
from sft.run.log import progress_on_stderr
from sft.settings import Settings
from sft.training.description import describe


def run(settings: Settings) -> int:
    with progress_on_stderr():
        splits = load_rows(settings)
        grading(settings, splits.evaluation)
        plan = prepare(settings, describe(settings), splits, choose_place(settings) is not None)
    rows, decode = plan.dataset["input_ids"], plan.renderer.tokenizer.decode
    prompt = plan.dataset["labels"][0].count(NO_LOSS)
    print(f"Training: {_lengths(rows)}.")
    print(f"Evaluation prompts: {_lengths(plan.exam.prompts)}; up to {plan.exam.max_new_tokens} new tokens.")
    print(f"First row, without loss: {decode(rows[0][:prompt])!r}")
    print(f"First row, with loss: {decode(rows[0][prompt:])!r}")
    print(plan.execution)
    return 0


def _lengths(rows: Sequence[list[int]]) -> str:
    lengths = [len(row) for row in rows]
    return f"{len(rows)} rows of {min(lengths)} to {max(lengths)} tokens, median {statistics.median(lengths):g}"
