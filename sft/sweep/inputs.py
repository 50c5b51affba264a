"""Reading every trial's rows, once for all that differ only in their recipe. Imports no torch."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from sft.data.missing import check_inputs_exist
from sft.distributed.context import Distributed
from sft.errors import InputError
from sft.run.adapter import resolve_adapter
from sft.run.folder import trial_runs
from sft.run.inherit import inherit_system_prompt
from sft.run.record import Revisions
from sft.settings import Settings
from sft.settings.paths import same_value
from sft.settings.training import RecipeSettings, StoppingSettings
from sft.sweep.grid import Trial
from sft.training.inputs import RunInputs, load_inputs

_RECIPE_FLAGS = {*RecipeSettings.model_fields, *StoppingSettings.model_fields} - {"add_tokens"}


def tokens_key(settings: Settings) -> str:
    """Trials with the same key have the same model, rows and tokens."""
    return json.dumps(settings.model_dump(mode="json", exclude=_RECIPE_FLAGS), sort_keys=True)


def load_trial_inputs(trials: Sequence[Trial], dist: Distributed) -> list[RunInputs]:
    for trial in trials:
        with naming(trial.name):
            check_inputs_exist(trial.settings)
    loaded: dict[str, RunInputs] = {}
    pinned: Revisions | None = dist.broadcast(lambda: next((run for _, run in _begun(trials[0].settings)), None))
    all_inputs: list[RunInputs] = []
    for trial in trials:
        with naming(trial.name):
            dist.broadcast(trial.run.check_usable)
            settings = resolve_adapter(inherit_system_prompt(trial.settings))
            if (key := tokens_key(settings)) not in loaded:
                without_ranks = trial.settings.model_copy(update={"gpus": 1})  # They are started for each trial.
                if pinned:  # That follows from the trial's own objective.
                    pinned = pinned.model_copy(update={"answers_optional": False})
                loaded[key] = load_inputs(without_ranks, dist, pinned=pinned)
                pinned = loaded[key].revisions
            inputs = replace(loaded[key], settings=settings, run=trial.run)
            dist.broadcast(inputs.check_same_run)
        all_inputs.append(inputs)
    return all_inputs


def pinned_model(settings: Settings) -> str | None:
    """The revision of `--model` that this sweep's earlier trials began with."""
    return next((run.model for model, run in _begun(settings) if same_value("model", model, settings.model)), None)


@contextmanager
def naming(trial: str) -> Iterator[None]:
    """Says which trial an error is about."""
    try:
        yield
    except InputError as error:
        if trial in str(error):
            raise
        raise InputError(f"The trial {trial}: {error}") from error


def _begun(settings: Settings) -> Iterator[tuple[str, Revisions]]:
    """The model and the revisions of each run in the trial's sweep. A trial that is added later must match them."""
    for run in trial_runs(settings.run_path.parent):
        if run.has_begun() and (record := run.read_record()):
            yield record.settings.get("model", ""), record.revisions
