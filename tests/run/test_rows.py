"""A run keeps its held-out rows and its date, whatever a later command is told."""

import json
import shutil
from pathlib import Path

import pytest

from sft.distributed.context import Distributed
from sft.errors import InputError
from sft.model.info import load_model_info
from sft.model.prompting import renderer_for
from sft.run.folder import RunFolder
from sft.run.inherit import load_unchanged_rows
from sft.run.resume import save_row_hashes
from sft.run.rows import load_run_rows, recorded_revisions, warn_of_other_rows
from sft.settings import Settings
from sft.training.inputs import load_inputs
from tests.support import tiny

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROWS = [{"id": f"r{n}", "prompt": f"q{n}", "long": f"Please: q{n}", "res": f"a{n}"} for n in range(50)]


def ids(rows):
    return [row.id for row in rows]


@pytest.fixture
def begin(tmp_path, model_dir):
    """Records a run as `train` does before its first step."""

    def begin(**flags):
        (tmp_path / "d.json").write_text(json.dumps(ROWS))
        settings = Settings(model=model_dir, output_dir=tmp_path / "run", **{"dataset": tmp_path / "d.json"} | flags)
        inputs = load_inputs(settings, Distributed())
        inputs.run.update(settings=settings.model_dump(mode="json"), revisions=inputs.revisions)
        save_row_hashes(inputs.run, inputs.splits)
        inputs.run.checkpoint(1).mkdir()
        return inputs

    return begin


@pytest.mark.parametrize(
    "flags", [{"system": "Be kind"}, {"system": None}, {"seed": 1}, {"prompt_key": "long"}], ids=str
)
@pytest.mark.parametrize("eval_rows", [None, 3])
def test_other_prompts_or_another_seed_score_the_same_rows(begin, flags, eval_rows):
    run = begin(system="Be brief", eval_rows=eval_rows)
    settings = run.settings.model_copy(update=flags)
    splits = load_run_rows(run.run, settings)
    assert (ids(splits.evaluation), ids(splits.training)) == (ids(run.splits.evaluation), ids(run.splits.training))
    for row in splits.evaluation:
        texts = [settings.system, row.columns[settings.prompt_key or "prompt"]]
        assert [turn["content"] for turn in row.prompt] == list(filter(None, texts))


def test_rows_that_were_added_do_not_bring_trained_rows_into_the_score(begin, caplog):
    run = begin()
    held_out = ids(run.splits.evaluation)
    kept = [row for row in ROWS if row["id"] != held_out[0]]
    Path(run.settings.dataset).write_text(json.dumps([{"prompt": f"new{n}", "res": "a"} for n in range(30)] + kept))
    splits = load_run_rows(run.run, run.settings)
    assert ids(splits.evaluation) == held_out[1:]
    warn_of_other_rows(run.run, run.settings, splits)
    assert "not the rows" in caplog.text
    Path(run.settings.dataset).write_text(json.dumps([row for row in ROWS if row["id"] not in held_out]))
    with pytest.raises(InputError, match="None of the rows that were held out is left"):
        load_run_rows(run.run, run.settings)


def test_corrected_answers_are_scored_on_the_same_rows(begin):
    run = begin()
    Path(run.settings.dataset).write_text(json.dumps([row | {"res": "right"} for row in ROWS]))
    scored = load_run_rows(run.run, run.settings).evaluation
    assert [(row.id, row.answer) for row in scored] == [(key, "right") for key in ids(run.splits.evaluation)]


@pytest.mark.parametrize("flags", [{"system": "Be kind"}, {"system": None}, {"seed": 1}], ids=str)
def test_a_run_of_the_first_release_keeps_its_rows_and_its_date(tmp_path, monkeypatch, caplog, flags):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FIXTURES / "format-1-held-out/rows.jsonl", tmp_path)
    run = RunFolder(FIXTURES / "format-1-held-out/lora-finished")
    settings = Settings(**run.read_record().settings | flags)
    splits = load_run_rows(run, settings)
    assert ids(splits.evaluation) == ids(run.evaluation(0).rows)
    assert (run.logs / "train.log").read_text().startswith(str(splits.date))
    warn_of_other_rows(run, settings, splits)
    assert "not the rows" not in caplog.text


def test_a_resume_on_a_later_day_has_the_same_prompts(begin, tmp_path):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + tiny.TEMPLATE)
    begun = begin(chat_template=tmp_path / "dated.jinja")
    run, settings = begun.run, begun.settings
    assert begun.splits.date.isoformat() == recorded_revisions(run).date
    run.update(revisions=begun.revisions.model_copy(update={"date": "2024-03-01T23:59:00"}))
    resumed = load_inputs(settings, Distributed())
    assert resumed.revisions == run.revisions()
    model = load_model_info(settings)
    for splits in resumed.splits, load_unchanged_rows(run, settings), load_run_rows(run, settings):
        renderer = renderer_for(settings, model, splits)
        assert renderer.detokenize(renderer.render(splits.evaluation)[0].prompt).startswith("01 Mar 2024")


def test_files_that_share_rows_each_keep_their_own_held_out_rows(begin, tmp_path):
    (tmp_path / "e.json").write_text(json.dumps(ROWS[:37]))
    run = begin(dataset=[tmp_path / "d.json", tmp_path / "e.json"])
    assert {row.id for row in run.splits.evaluation} & set(ids(run.splits.training))
    assert load_run_rows(run.run, run.settings).fingerprint == run.splits.fingerprint
