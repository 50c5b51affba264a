"""From a preparation to a trainer with its weights loaded."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from transformers import set_seed

from sft.commands.preparation import Preparation
from sft.settings import Settings
from sft.training.description import ModelDescription
from sft.training.evaluator import Examiner
from sft.training.model import load_model, lora_config
from sft.training.recipe import forget_earlier_optimizers
from sft.training.swap import Swap
from sft.training.trainer import EvaluatingTrainer

logger = logging.getLogger(__name__)


@contextmanager
def assembled(
    settings: Settings, description: ModelDescription, prepared: Preparation, examiner: Examiner
) -> Iterator[EvaluatingTrainer]:
    """Call with the run folder claimed."""
    plan = prepared.execution
    logger.info("%s", plan.describe_step())
    forget_earlier_optimizers()
    set_seed(settings.seed)
    trainer = EvaluatingTrainer(
        load_model(description, plan.dtype, settings.trust_remote_code, quantized=bool(settings.qlora)),
        plan.arguments,
        train_dataset=prepared.dataset,
        eval_dataset=prepared.dataset.take(1),  # Trainer insists on one. The exam is what gets evaluated.
        processing_class=description.tokenizer,
        peft_config=lora_config(settings),
    )
    trainer.examiner = examiner
    if examiner.place and plan.swap:
        trainer.swap = Swap(
            trainer.model, examiner.renderer, plan.swap, plan.dtype, examiner.place, trainer.run, examiner.engine
        )
    trainer.may_save_in_background = True
    if plan.step.flat_budget:
        trainer.take_flat_steps(plan.step.flat_budget, plan.graphs)
    yield trainer
