import json
from pathlib import Path

import pytest

from sft.errors import InputError
from sft.settings import Settings, resolve
from sft.settings.paths import changed_blocks, named_paths
from sft.settings.sets import SetSettings, check_selection, selection, settings_by_set


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.jsonl", "b.csv", "c,d.jsonl", "book.xlsx", "[1].jsonl", "mine.py", "rubric.txt"):
        Path(name).write_text("be fair")


def settings(**flags):
    return resolve(Settings, {"model": "m", "dataset": "a.jsonl", **flags})


@pytest.mark.parametrize(
    ("given", "paths"),
    [
        ("a.jsonl,b.csv", ["a.jsonl", "b.csv"]),
        ("a.jsonl, b.csv,", ["a.jsonl", "b.csv"]),
        ("c,d.jsonl", ["c,d.jsonl"]),
        ("a.jsonl,c,d.jsonl,b.csv", ["a.jsonl", "c,d.jsonl", "b.csv"]),
        ("book.xlsx::May, June", ["book.xlsx::May, June"]),
        ("book.xlsx::May,b.csv", ["book.xlsx::May", "b.csv"]),
        ("book.xlsx::May,owner/name", ["book.xlsx::May", "owner/name"]),
        ("owner/a:sub,owner/b::train", ["owner/a:sub", "owner/b::train"]),
        ("[1].jsonl", ["[1].jsonl"]),
        ("[{path: a.jsonl, weight: 3}, b.csv]", ["a.jsonl", "b.csv"]),
        ([Path("a.jsonl"), {"Path": Path("b.csv")}], ["a.jsonl", "b.csv"]),
    ],
)
def test_several_files_are_told_apart_and_a_path_that_exists_is_never_split(given, paths):
    assert [source.path for source in settings(dataset=given).training_sources.values()] == paths


def test_each_file_gives_a_set_with_a_name_of_its_own():
    names = list(settings(dataset="x/snips/train.jsonl,b.csv,y/b.jsonl.gz,book.xlsx::May").training_sources)
    assert names == ["snips", "b", "b-2", "book-May"]
    assert list(settings(dataset={"path": "b.csv", "res_key": "r"}).training_sources) == ["eval"]
    assert settings(dataset="a.jsonl,b.csv").run_path.name == "a+b_m"


def test_the_working_folder_has_no_part_in_a_sets_name():
    assert list(settings(dataset="train.jsonl,../data.csv,./b.csv").training_sources) == ["train", "data", "b"]


def test_a_path_with_an_equals_sign_and_a_split_is_no_list_of_sets():
    Path("year=2024.json").touch()
    assert settings(test_dataset="year=2024.json::test").test_dataset == "year=2024.json::test"


def test_null_in_a_block_gives_the_flags_default():
    flags = {"score": "f1", "temperature": 1, "samples": 2, "stop": "Q", "choices": "y,n", "eval_loss": True}
    given = settings(eval_dataset={"path": "b.csv", **dict.fromkeys(flags)}, **flags)
    assert settings_by_set(given)["eval"] == SetSettings(metric="final")


def test_a_set_may_still_be_called_path():
    for sets in ({"path": "a.jsonl"}, {"path": "a.jsonl", "math": "x/y.csv"}, {"path": "a.jsonl", "system": "b.csv"}):
        assert settings(eval_dataset=sets).eval_dataset == sets
    block = {"path": "a.jsonl", "score": "f1"}
    assert settings(eval_dataset=block, test_dataset=block).test_dataset == {"test": block}


def test_a_block_overrides_the_flags_and_takes_the_rest_from_them():
    sets = {
        "own": {"path": "a.jsonl", "score": ["f1", "exact"], "regex": "a+", "temperature": 0, "system": None},
        "plain": "b.csv",
        "text": {"path": "a.jsonl", "text_key": "body"},
    }
    given = settings(eval_dataset=sets, system="S", res_key="r", choices="y,n", temperature=1, samples=3, stop="Q")
    own, plain, text = settings_by_set(given).values()
    assert (own.score, own.constraint, own.samples, own.stop) == ("f1,exact", {"regex": "a+"}, 1, ("Q",))
    assert (plain.score, plain.constraint, plain.samples) == ("exact", {"choice": ("y", "n")}, 3)
    assert [(one.system, one.res_key) for one in given.eval_sources.values()] == [(None, "r"), ("S", "r"), ("S", None)]
    assert (text.is_text, plain.is_text) == (True, False)


def test_only_one_set_needs_the_judge():
    sets = {"a": {"path": "a.jsonl", "score": "judge", "rubric": "rubric.txt"}, "b": "b.csv"}
    given = settings(eval_dataset=sets, judge_url="http://localhost:1/v1", judge_model="j")
    assert [(one.judge_model, one.rubric) for one in settings_by_set(given).values()] == [
        ("j", "be fair"),
        (None, None),
    ]


def test_recorded_blocks_mean_the_same_when_they_are_read_again():
    given = settings(dataset=[{"path": "a.jsonl", "weight": "3", "stop": "Q", "guard": "false"}, "b.csv"])
    recorded = json.loads(given.model_dump_json())
    assert recorded["dataset"][0] == {"path": "a.jsonl", "weight": 3, "stop": ["Q"], "guard": False}
    assert resolve(Settings, recorded) == given


@pytest.mark.parametrize("suffix", ["yaml", "json", "toml"])
def test_a_blocks_text_stays_as_it_was_typed_in_a_config_file(suffix):
    text = {
        "yaml": "dataset: [{path: 2024, res_key: 1.50, weight: 1e1, json_schema: {minLength: 3}}, b.csv]",
        "json": '{"dataset": [{"path": 2024, "res_key": 1.50, "weight": 1e1, "json_schema": {"minLength": 3}}, "b"]}',
        "toml": 'dataset = [{path = 2024, res_key = 1.50, weight = 1e1, json_schema = {minLength = 3}}, "b.csv"]',
    }
    Path(f"run.{suffix}").write_text(text[suffix])
    first, _ = resolve(Settings, {"model": "m", "config": f"run.{suffix}"}).dataset
    assert first == {"path": "2024", "res_key": "1.50", "weight": 10, "json_schema": {"minLength": 3}}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dataset": [{"path": "a.jsonl", "wieght": 2}]}, "entry 1 has the unknown key 'wieght'. Did you mean weight"),
        ({"dataset": ["b.csv", {"path": "a.jsonl", "weight": 0}]}, "entry 2, weight: it must be above 0"),
        ({"dataset": [{"path": "a.jsonl", "weight": -1}]}, "remove its entry"),
        ({"dataset": [{"path": "a.jsonl", "weight": "nan"}]}, "weight: Input should be a finite number"),
        ({"dataset": [{"path": "a.jsonl", "weight": True}]}, "give a number above 0"),
        ({"dataset": [{"weight": 1}]}, "entry 1 names no file"),
        ({"dataset": []}, "the list is empty"),
        ({"dataset": "[{path: a.jsonl"}, "neither a file nor YAML"),
        ({"dataset": {"path": "a.jsonl", "score": "f1"}, "eval_dataset": "b.csv"}, "Move it to a set there"),
        ({"dataset": {"path": "a.txt", "res_key": "r"}}, "plain text has no prompt or answer"),
        ({"dataset": {"path": "a.txt", "score": "f1"}}, "scored by its loss alone. Remove score"),
        ({"dataset": {"path": "a.txt", "system": "S"}}, "has no system prompt"),
        ({"text_key": "t", "res_key": "r"}, "give it in a file's block"),
        ({"eval_dataset": "a.jsonl,b.csv"}, "give each set a name"),
        ({"eval_dataset": {"path": "a.jsonl", "gaurd": True}}, "Did you mean guard"),
        ({"eval_dataset": {"m": {"path": "a.jsonl", "weight": 2}}}, "does nothing in --eval_dataset"),
        ({"eval_dataset": {"m": {"path": "a.jsonl", "samples": 2}}}, "the set m: --samples does nothing"),
        ({"eval_dataset": {"m": {"path": "a.jsonl", "max_new_tokens": 0}}}, "the set m, max_new_tokens: .* than 0"),
        ({"eval_dataset": {"m": {"path": "a.jsonl", "score": "judge"}}}, "the set m: .* needs --judge_url"),
        ({"test_dataset": {"m": {"path": "a.jsonl", "guard": True}}}, "does nothing in --test_dataset"),
    ],
)
def test_a_bad_block_is_refused_with_its_place_and_remedy(flags, message):
    with pytest.raises(InputError, match=message):
        settings(**flags)


WER = {"path": "a.jsonl", "score": "mine.py:wer", "lower_is_better": True}


@pytest.mark.parametrize(
    ("flags", "expected", "own"),
    [
        ({"dataset": "a.txt"}, ("loss", True), [("loss", True)]),
        ({"text_key": "t", "eval_dataset": "x=a.jsonl,y=b.csv"}, ("loss", True), [("loss", True)] * 2),
        ({"dataset": "a.txt,b.csv"}, ("final", False), [("loss", True), ("final", False)]),
        ({"dataset": "a.txt,b.csv", "metric": "a_loss"}, ("a_loss", True), [("loss", True), ("final", False)]),
        ({"dataset": ["a.txt", {"path": "b.csv", "guard": True}]}, ("loss", True), [("loss", True), ("final", False)]),
        (
            {"dataset": ["a.txt", {"path": "b.csv", "guard": True}], "lower_is_better": True},
            ("loss", True),
            [("loss", True), ("final", False)],
        ),
        ({"eval_dataset": WER, "metric": "errors"}, ("errors", True), [("errors", True)]),
        (
            {"eval_dataset": {"w": WER, "e": "b.csv"}, "score": WER["score"], "metric": "w_final"},
            ("w_final", True),
            None,
        ),
        (
            {
                "metric": "pass@2",
                "samples": 2,
                "temperature": 1,
                "eval_dataset": {"a": "a.jsonl", "g": {"path": "b.csv", "temperature": 0, "guard": True}},
            },
            ("pass@2", False),
            [("pass@2", False), ("final", False)],
        ),
        ({"eval_dataset": WER}, ("final", True), [("final", True)]),
        ({"eval_dataset": {"w": WER, "e": "b.csv"}, "metric": "w_final"}, ("w_final", True), None),
        (
            {
                "score": "mine.py:wer",
                "lower_is_better": True,
                "eval_dataset": {"w": "a.jsonl", "g": {"path": "b.csv", "score": "f1", "guard": True}},
            },
            ("final", True),
            [("final", True), ("final", False)],
        ),
        (
            {"eval_loss": True, "metric": "loss", "lower_is_better": True, "dataset": "a.txt,b.csv"},
            ("loss", True),
            [("loss", True), ("final", False)],
        ),
    ],
)
def test_the_sets_decide_what_picks_the_best_step_and_which_way_each_score_points(flags, expected, own):
    given = settings(**flags)
    check_selection(vars(given))
    assert selection(vars(given)) == expected
    own = own or [("final", True), ("final", False)]
    assert [(one.metric, one.lower_is_better) for one in settings_by_set(given).values()] == own


def test_sets_that_cannot_pick_a_step_together_are_refused():
    with pytest.raises(InputError, match=r"lower score is better on the set w and a higher one on e.*--metric e_final"):
        check_selection(vars(settings(eval_dataset={"w": WER, "e": "b.csv"})))
    with pytest.raises(InputError, match="Every evaluation set is a guard"):
        check_selection(vars(settings(eval_dataset={"path": "b.csv", "guard": True})))


def test_lower_is_better_neither_turns_one_sets_built_in_score_round_nor_goes_unheeded():
    sets = {"w": {"path": "a.jsonl", "score": "mine.py:wer"}, "e": "b.csv"}
    with pytest.raises(InputError, match="lower score is better on the set w and a higher one on e"):
        check_selection(vars(settings(eval_dataset=sets, lower_is_better=True)))
    sets["w"]["score"] = "f1"
    with pytest.raises(InputError, match="--lower_is_better holds for none"):
        check_selection(vars(settings(eval_dataset=sets, lower_is_better=True)))


def test_the_files_in_blocks_count_as_inputs():
    flags = {
        "dataset": "a.jsonl,c,d.jsonl",
        "test_dataset": "{t: {path: b.csv, score: 'mine.py:f', rubric: rubric.txt}}",
    }
    assert sorted(map(str, named_paths(flags))) == ["a.jsonl", "b.csv", "c,d.jsonl", "mine.py", "rubric.txt"]


def test_a_block_may_move_its_file_and_change_nothing_else():
    recorded = {"dataset": [{"path": "a.jsonl", "weight": 3}, {"path": "b.csv"}], "eval_dataset": {"w": WER}}
    moved = {"dataset": [{"path": "x/a.jsonl", "weight": 3, "encoding": "cp1252"}, {"path": "b.csv"}]}
    assert changed_blocks(recorded, moved) == {}
    assert list(changed_blocks(recorded, {"dataset": [{"path": "a.jsonl"}, {"path": "b.csv"}]}).values()) == [(3, None)]


def test_unsetting_a_flag_in_a_block_is_a_change():
    recorded = {"max_new_tokens": 5, "eval_dataset": {"a": "a.jsonl"}}
    unset = {"eval_dataset": {"a": {"path": "a.jsonl", "max_new_tokens": None}}}
    assert list(changed_blocks(recorded, unset).values()) == [(5, None)]


def test_a_file_may_not_move_so_that_its_set_gets_another_name():
    recorded, moved = ({"dataset": [{"path": f"{folder}/train.csv"}, {"path": "b.csv"}]} for folder in "xy")
    assert list(changed_blocks(recorded, moved).values()) == [(["x", "b"], ["y", "b"])]
