"""`sft train`."""

import logging
from typing import Any

from sft.data.examples import fingerprint
from sft.data.rows import Row
from sft.data.splits import load_rows
from sft.run.folder import RunFolder
from sft.run.log import logged_to, progress_on_stderr
from sft.run.outcome import Outcome
from sft.run.resuming import refuse_changes
from sft.run.selection import Selection
from sft.scoring.loading import load_score_function
from sft.scoring.scorer import ScoreFunction, Scorer
from sft.settings import Settings

logger = logging.getLogger(__name__)

UNSCORED = 3


def run(settings: Settings) -> int:
    outcome = train(settings)
    print(outcome.summary())
    return UNSCORED if outcome.unscored else 0


def train(settings: Settings, score_function: ScoreFunction | None = None) -> Outcome:
    """The cheap checks come first, so that bad input is refused before torch is even imported."""
    folder = RunFolder(settings.run_path)
    selection = Selection(settings.metric, settings.lower_is_better)
    with progress_on_stderr():
        folder.refuse_if_foreign()
        scorer = Scorer(score_function or load_score_function(settings.score), settings.metric)
        training, evaluation = load_rows(settings)
        scorer.rehearse([row.answer for row in evaluation])
        revisions = {"data": fingerprint([*training, *evaluation])}
        refuse_changes(folder, settings.model_dump(mode="json"), revisions)
        if folder.record().get("status") == "finished" and folder.checkpoints():
            logger.info("%s is a finished run, so there is nothing to do.", folder.path)
        else:
            _train(settings, folder, training, evaluation, scorer, selection, revisions)
    return Outcome(folder, selection)


def _train(
    settings: Settings,
    folder: RunFolder,
    training: list[Row],
    evaluation: list[Row],
    scorer: Scorer,
    selection: Selection,
    revisions: dict[str, Any],
) -> None:
    from datasets import Dataset
    from transformers import set_seed

    from sft.data.examples import make_exam, training_columns
    from sft.data.rendering import Renderer
    from sft.engine.places import choose_place
    from sft.errors import InputError
    from sft.training.description import context_of, describe
    from sft.training.model import load_model, lora_config, training_dtype
    from sft.training.recipe import needs_checkpointing, training_arguments
    from sft.training.trainer import EvaluatingTrainer, Examiner

    place = choose_place(settings)
    recorded = folder.record().get("revisions", {}).get("model") if folder.checkpoints() else None
    description = describe(settings, recorded)
    revisions = revisions | {"model": description.revision}
    context = context_of(description.config)
    if (settings.max_length or 0) > context:
        raise InputError(f"--max_length is past the model's context of {context}. Lower it, or add --yarn_factor.")
    renderer = Renderer(description.tokenizer, description.stop_ids)
    columns = training_columns(training, renderer, settings.max_length or context)
    exam = make_exam(evaluation, renderer, context, settings.max_new_tokens)
    longest = max(map(len, columns["input_ids"]))
    dtype = training_dtype()
    arguments = training_arguments(settings, dtype, settings.max_length or longest)

    with folder.claimed():
        refuse_changes(folder, settings.model_dump(mode="json"), revisions)
        with folder.running(), logged_to(folder.logs / "train.log"):
            folder.update(settings=settings.model_dump(mode="json"), revisions=revisions)
            newest = max(folder.checkpoints(), default=None)
            folder.set_aside(0 if newest is None else newest + 1)
            if newest:
                logger.info("Resuming from step %d.", newest)
            set_seed(settings.seed)
            dataset = Dataset.from_dict(columns)
            trainer = EvaluatingTrainer(
                load_model(description, dtype, settings.trust_remote_code),
                arguments,
                train_dataset=dataset,
                eval_dataset=dataset.take(1),  # Trainer insists on one. The exam is what gets evaluated.
                processing_class=description.tokenizer,
                peft_config=lora_config(settings.lora) if settings.lora else None,
            )
            if "gradient_checkpointing" not in settings.trainer:
                trainer.args.gradient_checkpointing = needs_checkpointing(trainer.model, arguments, longest)
            trainer.examiner = Examiner(exam, renderer, scorer, selection, place, settings)
            trainer.train(folder.checkpoint(newest) if newest else None)
