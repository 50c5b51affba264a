"""All that is decided before any weights load: `train` goes on from here, and `inspect` shows it."""

from collections.abc import Callable
from dataclasses import dataclass

from datasets import Dataset

from sft.data.examples import Exam, make_exam, training_columns
from sft.data.rendering import Renderer
from sft.data.splits import Splits
from sft.errors import InputError
from sft.settings import Settings
from sft.training.description import ModelDescription, context_of
from sft.training.execution import Execution, plan_execution


@dataclass(frozen=True)
class Preparation:
    renderer: Renderer
    dataset: Dataset
    """The training sequences, as `input_ids` and `labels`."""
    origin: Callable[[int], str]
    """The file and row that the dataset's sequence at an index came from."""
    exam: Exam
    execution: Execution


def prepare(settings: Settings, model: ModelDescription, splits: Splits, uses_vllm: bool) -> Preparation:
    renderer = renderer_for(settings, model)
    exam = exam_for(settings, model, renderer, splits)
    columns = training_columns(splits.training, renderer, settings.max_length or context_of(model.config))
    execution = plan_execution(settings, model, [len(tokens) for tokens in columns["input_ids"]], exam, uses_vllm)
    return Preparation(renderer, Dataset.from_dict(columns), lambda at: splits.training[at].where, exam, execution)


def renderer_for(settings: Settings, model: ModelDescription) -> Renderer:
    return Renderer(model.tokenizer, model.stop_ids)


def exam_for(settings: Settings, model: ModelDescription, renderer: Renderer, splits: Splits) -> Exam:
    context = context_of(model.config)
    if (settings.max_length or 0) > context:
        raise InputError(f"--max_length is past the model's context of {context}. Lower it, or add --yarn_factor.")
    return make_exam(splits.evaluation, renderer, context, settings.max_new_tokens)
