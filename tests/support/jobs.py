"""A job as `train` plans it, and an evaluation set, without running either."""

from sft.data.bad_rows import BadRows
from sft.data.tokens import render_eval_rows
from sft.distributed.context import Distributed
from sft.evaluation.eval_set import make_eval_suite
from sft.scoring.loading import load_scorer
from sft.settings import Settings, resolve
from sft.settings.sets import SetSettings
from sft.training.inputs import load_inputs
from sft.training.prepare import prepare_job


def prepare(**flags):
    return prepare_job(load_inputs(resolve(Settings, flags), Distributed()), Distributed())


def eval_suite_of(rows, renderer, context=512, scorer=None, **flags):
    settings, bad_rows = resolve(SetSettings, flags), BadRows()
    rendered = render_eval_rows(rows, renderer, context, False, "evaluation rows", bad_rows)
    bad_rows.apply_policy("refuse")
    return make_eval_suite(
        rendered, renderer, context, scorer or load_scorer(settings, "final"), {row.set: settings for row in rows}
    )


def prompts(eval_suite):
    return [request.prompt_token_ids for request in eval_suite.requests]


def references(eval_suite):
    return [row.answer for row in eval_suite.rows]
