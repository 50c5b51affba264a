"""`sft inspect`."""

import statistics
from collections.abc import Sequence

from sft.commands.preparation import prepare
from sft.data.examples import NO_LOSS
from sft.data.splits import load_rows
from sft.engine.places import choose_place
from sft.run.log import progress_on_stderr
from sft.scoring.loading import load_score_function
from sft.scoring.scorer import Scorer
from sft.settings import Settings
from sft.training.description import describe
from sft.training.memory import GIB


def run(settings: Settings) -> int:
    with progress_on_stderr():
        scorer = Scorer(load_score_function(settings.score), settings.metric)
        training, evaluation = load_rows(settings)
        scorer.rehearse([row.answer for row in evaluation])
        plan = prepare(settings, describe(settings), training, evaluation, choose_place(settings) is not None)
    rows, sizes, decode = plan.columns["input_ids"], plan.footprint, plan.renderer.tokenizer.decode
    prompt = plan.columns["labels"][0].count(NO_LOSS)
    print(f"Training: {_lengths(rows)}.")
    print(f"Evaluation prompts: {_lengths(plan.exam.prompts)}; up to {plan.exam.max_new_tokens} new tokens.")
    print(f"First row, without loss: {decode(rows[0][:prompt])!r}")
    print(f"First row, with loss: {decode(rows[0][prompt:])!r}")
    print(
        f"Memory, estimated: weights {sizes.weights / GIB:.1f} GiB, gradients {sizes.gradients / GIB:.1f}, "
        f"optimizer {sizes.optimizer / GIB:.1f}; a step's peak {plan.step.peak / GIB:.1f}."
    )
    print(plan.describe_step())
    print(plan.swap or "Swap: none, because transformers answers in the trainer's process.")
    return 0


def _lengths(rows: Sequence[list[int]]) -> str:
    lengths = [len(row) for row in rows]
    return f"{len(rows)} rows of {min(lengths)} to {max(lengths)} tokens, median {statistics.median(lengths):g}"
