"""A model that is not being trained, loaded to sit an exam."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from peft import get_peft_model

from sft.commands.grading import examiner_for
from sft.commands.preparation import exam_for, renderer_for
from sft.data.splits import Splits
from sft.engine.places import choose_place
from sft.errors import InputError
from sft.run.folder import RunFolder
from sft.run.selection import Selection
from sft.scoring.scorer import Scorer
from sft.settings import Settings
from sft.training.description import ModelDescription, describe
from sft.training.evaluator import Evaluator, Examiner
from sft.training.lending import swap_for
from sft.training.model import load_checkpoint, load_model, lora_config, training_device, training_dtype
from sft.training.weights import refuse_unmergeable


@dataclass(frozen=True)
class Sitting:
    model: Any
    examiner: Examiner

    @classmethod
    def of(cls, settings: Settings, splits: Splits, scorer: Scorer) -> "Sitting":
        return cls._loaded(settings, describe(settings), splits, scorer)

    @classmethod
    def as_trained(cls, settings: Settings, splits: Splits, scorer: Scorer, run: RunFolder) -> "Sitting":
        """The run's model at step 0. Its adapter fits only the base that it met: that revision, 4 bits and all."""
        record = run.record()
        names = ("model", "lora", "qlora", "yarn_factor", "yarn_original_length")
        settings = settings.model_copy(update={name: record["settings"].get(name) for name in names})
        description = describe(settings, record["revisions"]["model"])
        if description.revision != record["revisions"]["model"]:
            raise InputError(f"{settings.model} has changed since {run.path} was trained on it. Restore it.")
        sitting = cls._loaded(settings, description, splits, scorer, quantized=bool(settings.qlora))
        if not (adapter := lora_config(settings)):
            return sitting
        model = get_peft_model(sitting.model, adapter)
        for parameter in model.parameters() if settings.qlora else ():
            if parameter.requires_grad:  # As TRL holds an adapter on a quantized model.
                parameter.data = parameter.data.to(training_dtype())
        return replace(sitting, model=model)

    @classmethod
    def _loaded(
        cls, settings: Settings, description: ModelDescription, splits: Splits, scorer: Scorer, quantized: bool = False
    ) -> "Sitting":
        renderer = renderer_for(settings, description, splits)
        exam = exam_for(settings, description, renderer, splits)
        examiner = examiner_for(settings, exam, renderer, scorer, Selection(), choose_place(settings))
        model = load_model(description, training_dtype(), settings.trust_remote_code, quantized)
        if not quantized:
            refuse_unmergeable(model)
            model.to(training_device())
        return cls(model, replace(examiner, reports_to=None))

    def load(self, checkpoint: Path) -> None:
        load_checkpoint(self.model, checkpoint)

    @contextmanager
    def evaluator(self, folder: RunFolder) -> Iterator[Evaluator]:
        """`folder` takes the engine's log and the files that it is handed."""
        own = self.examiner
        swap = swap_for(self.model, own.renderer, own.exam, own.place, folder, own.engine) if own.place else None
        with closing(Evaluator(self.model, own, swap)) as evaluator:
            yield evaluator
