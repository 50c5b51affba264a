import pytest
from datasets import Dataset
from peft import LoraConfig
from transformers import EarlyStoppingCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

import sft
from sft.errors import InputError
from sft.run.folder import RunFolder
from sft.run.rescore import rescore_run
from sft.run.selection import BestCheckpointPolicy
from sft.training.drop_in_scoring import load_eval_sets, load_trl_scorer
from tests.support import runs, tiny
from tests.support.jobs import prompts, references

PAIRS = [(f"colour of {thing}", colour) for thing, colour in tiny.COLOURS.items()] * 2
TURNS = [({"role": "user", "content": p}, {"role": "assistant", "content": a}) for p, a in PAIRS]
FORMATS = {
    "plain": [{"prompt": p, "completion": f" {a}"} for p, a in PAIRS],
    "prompt_completion": [{"prompt": [p], "completion": [a]} for p, a in TURNS],
    "messages": [{"messages": [p, a]} for p, a in TURNS],
}


def build(kind, folder, rows=FORMATS["messages"], arguments=None, **options):
    recipe = {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 1, "per_device_train_batch_size": 4}
    recipe |= {"learning_rate": 1e-2, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    data = Dataset.from_list(rows)
    config = SFTConfig(str(folder), **recipe | (arguments or {}))
    options = {"eval_dataset": data, "processing_class": tiny.tokenizer()} | options
    return kind(tiny.model(), config, train_dataset=data, **options)


def test_the_package_offers_only_what_it_lists():
    assert [getattr(sft, name).__name__ for name in sft.__all__] == [
        "SFTTrainerWithVLLMEval",
        "generate",
        "train_and_evaluate",
    ]


@pytest.mark.parametrize("shape", FORMATS)
def test_it_trains_what_trl_trains_and_learns_the_references(tmp_path, shape):
    steps = {"max_steps": 40, "eval_steps": 20}
    ours = build(
        sft.SFTTrainerWithVLLMEval, tmp_path / "a", FORMATS[shape], steps, score_func=lambda p, r: {"final": p == r}
    )
    ours.train()
    theirs = build(SFTTrainer, tmp_path / "b", FORMATS[shape], steps | {"eval_strategy": "no"})
    theirs.train()
    assert tiny.same_weights(ours.model.state_dict(), theirs.model.state_dict())
    assert ours.evaluate() == {"eval_final": 1}
    for prompt, trained in zip(
        prompts(ours.components.schedule.eval_suite), theirs.train_dataset["input_ids"], strict=True
    ):
        assert trained[: len(prompt)] == prompt


@pytest.mark.parametrize("load_best", [False, True])
def test_trackers_early_stopping_and_the_best_model_follow_the_score(tmp_path, load_best):
    logged = []

    class Tracker(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            logged.extend([(state.global_step, logs["eval_final"])] if "eval_final" in logs else [])

    arguments = {"max_steps": 9, "save_steps": 1, "save_total_limit": 1, "load_best_model_at_end": load_best}
    trainer = build(
        sft.SFTTrainerWithVLLMEval,
        tmp_path,
        arguments=arguments | {"hub_token": "hf_SECRET"},
        score_func=tiny.scripted(0.2, 0.9, 0.4, 0.3, 0.0),
        callbacks=[Tracker(), EarlyStoppingCallback(2)],
        max_new_tokens=2,
    )
    trainer.train()
    assert logged == [(1, 0.2), (2, 0.9), (3, 0.4), (4, 0.3)]
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]
    assert tiny.same_weights(tiny.saved_weights(tmp_path / "best"), tiny.saved_weights(tmp_path / "checkpoint-2"))
    held = tiny.saved_weights(tmp_path / ("checkpoint-2" if load_best else "checkpoint-4"))
    assert tiny.same_weights(held, {name: trainer.model.state_dict()[name] for name in held})
    assert not any(b"hf_SECRET" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    trainer.evaluate()
    assert tiny.evaluation(tmp_path, 4)["metrics"] == {"final": 0.3}


def test_an_earlier_run_is_resumed_or_left_alone(tmp_path):
    options = {"peft_config": LoraConfig(r=2), "max_new_tokens": 2}
    build(sft.SFTTrainerWithVLLMEval, tmp_path, score_func=tiny.scripted(0, 0, 1, 0), **options).train()
    again = build(sft.SFTTrainerWithVLLMEval, tmp_path, score_func=tiny.scripted(0, 0.5), **options)
    with pytest.raises(InputError, match="earlier run"):
        again.train()
    again.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert again.state.best_global_step == 4
    assert len(list(tmp_path.glob("set-aside-*/eval_*.json"))) == 2


@pytest.mark.parametrize("flag", ["gpus", "tensor_parallel"])
def test_more_gpus_than_its_one_are_refused(tmp_path, flag):
    with pytest.raises(InputError, match=f"`{flag}`"):
        build(sft.SFTTrainerWithVLLMEval, tmp_path, **{flag: 2})


def test_lower_is_better_needs_no_metric_to_be_named(tmp_path):
    score = tiny.scripted(0.5, 0.1, 0.9, 0.4)
    trainer = build(sft.SFTTrainerWithVLLMEval, tmp_path, arguments={"greater_is_better": False}, score_func=score)
    trainer.train()
    assert trainer.state.best_global_step == 2
    with pytest.raises(InputError, match="score was"):
        build(sft.SFTTrainerWithVLLMEval, tmp_path).train(resume_from_checkpoint=True)


def test_a_prompt_that_trl_never_trains_on_whole_is_reported(tmp_path, caplog):
    build(sft.SFTTrainerWithVLLMEval, tmp_path, [{"prompt": "sky: ", "completion": "blue"}])
    assert "TRL joins" not in caplog.text
    build(sft.SFTTrainerWithVLLMEval, tmp_path, [{"prompt": "sky: bl", "completion": "ue"}])
    assert "TRL joins" in caplog.text


def test_reasoning_is_no_part_of_a_reference_and_unprinted_tools_are_refused(tmp_path):
    question, answer = TURNS[0]
    rows = [{"messages": [question, answer | {"content": "<think>\nLook up.\n</think>\n\nblue"}]}]
    trainer = build(sft.SFTTrainerWithVLLMEval, tmp_path, rows)
    (prompt,) = prompts(trainer.components.schedule.eval_suite)
    assert references(trainer.components.schedule.eval_suite) == ["blue"]
    assert trainer.train_dataset["input_ids"][0][: len(prompt)] == prompt
    with pytest.raises(InputError, match="tools, which the chat template does not print"):
        build(sft.SFTTrainerWithVLLMEval, tmp_path, [rows[0] | {"tools": '[{"name": "look"}]'}])


ROWS = Dataset.from_list(FORMATS["messages"])


@pytest.mark.parametrize(
    ("metric", "eval_dataset"),
    [("eval_loss", ROWS), ("eval_b_loss", {"a": ROWS.take(1), "b": ROWS.take(3)})],
)
def test_trls_own_loss_picks_the_best_step_and_leaves_training_as_it_is(tmp_path, metric, eval_dataset):
    arguments = {"max_steps": 2, "metric_for_best_model": metric, "per_device_eval_batch_size": 3}
    ours = build(sft.SFTTrainerWithVLLMEval, tmp_path, arguments=arguments, eval_dataset=eval_dataset, max_new_tokens=1)
    ours.train()
    theirs = build(SFTTrainer, tmp_path / "trl", arguments={"max_steps": 2, "eval_strategy": "no"})
    theirs.args.per_device_eval_batch_size = 3
    theirs.train()
    assert tiny.same_weights(ours.model.state_dict(), theirs.model.state_dict())
    name = metric.removeprefix("eval_")
    losses = {step: tiny.evaluation(tmp_path, step)["metrics"][name] for step in (1, 2)}
    assert ours.state.best_metric == losses[ours.state.best_global_step] == min(losses.values())
    expected = {key: value for key, value in theirs.evaluate(eval_dataset).items() if key.endswith("loss")}
    assert losses[2] == pytest.approx(expected[f"eval_{name}"])
    metrics = ours.evaluate(eval_dataset)
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    assert {key.replace("loss", "final") for key in expected} <= metrics.keys()


def scorer_for(folder, metric, eval_dataset=ROWS, **arguments):
    args = SFTConfig(str(folder), metric_for_best_model=metric, use_cpu=True, bf16=False, **arguments)
    return load_trl_scorer("exact", args, eval_dataset, load_eval_sets(eval_dataset, "text")[0], 60)


def test_final_picks_only_where_the_loss_was_not_asked_for_or_the_run_began_without_it(tmp_path, caplog):
    assert scorer_for(tmp_path, "loss")[1] == BestCheckpointPolicy("loss", lower_is_better=True)
    assert scorer_for(tmp_path, "eval_a_final", {"a": ROWS})[1] == BestCheckpointPolicy("a_final")
    assert "not the loss" not in caplog.text
    assert scorer_for(tmp_path, None, load_best_model_at_end=True, eval_strategy="steps")[1] == BestCheckpointPolicy()
    assert "fills in 'loss' by itself" in caplog.text
    run = RunFolder(tmp_path)
    run.update(settings={"metric": "final"})
    run.checkpoint(1).mkdir()
    assert scorer_for(tmp_path, "eval_loss")[1] == BestCheckpointPolicy()
    assert "began that way" in caplog.text


def test_beside_plain_text_the_highest_final_wins_where_trainer_fills_in_the_loss(tmp_path):
    sets = {"chat": ROWS, "doc": Dataset.from_list([{"text": "sky blue"}])}
    _, policy = scorer_for(tmp_path, None, sets, load_best_model_at_end=True, eval_strategy="steps")
    assert policy == BestCheckpointPolicy("final", lower_is_better=False)


def test_answers_that_are_scored_again_keep_their_own_loss(tmp_path):
    scorer, policy = scorer_for(tmp_path, "eval_loss")
    run = RunFolder(tmp_path)
    run.update()
    scorer.losses["loss"] = 2.5
    run.save(runs.evaluation(0, ["a"], ["a"]).scored_by(scorer))
    assert run.evaluation(0).scored_by(scorer).status == "answered"  # No loss was measured for it.
    rescore_run(run, scorer, policy)
    assert run.evaluation(0).metrics == {"final": 1, "loss": 2.5}


def test_a_bad_row_is_named_with_its_set(tmp_path):
    sets = {"a": ROWS, "b": Dataset.from_list([{"body": "sky"}])}
    with pytest.raises(InputError, match=r"eval_dataset\['b'\], row 1 has no answer"):
        build(sft.SFTTrainerWithVLLMEval, tmp_path, eval_dataset=sets)


@pytest.mark.parametrize("column", ["text", "body"])
def test_a_text_column_is_trained_on_and_scored_as_trl_does(tmp_path, column):
    rows = [{column: f"the {prompt} is {answer}{end}"} for prompt, answer in PAIRS for end in ("", "<|eos|>")]
    arguments = {"dataset_text_field": column, "per_device_eval_batch_size": len(rows), "eval_steps": 2}
    ours = build(sft.SFTTrainerWithVLLMEval, tmp_path / "a", rows, arguments, engine="docker")
    ours.train()
    theirs = build(SFTTrainer, tmp_path / "b", rows, arguments | {"eval_strategy": "no"})
    theirs.train()
    assert tiny.same_weights(ours.model.state_dict(), theirs.model.state_dict())
    assert ours.evaluate()["eval_loss"] == pytest.approx(theirs.evaluate()["eval_loss"], rel=1e-4)
    assert (ours.state.best_global_step, ours.args.greater_is_better) == (4, False)


def test_a_set_of_plain_text_beside_conversations_stays_out_of_final(tmp_path):
    sets = {"chat": Dataset.from_list(FORMATS["messages"]), "doc": Dataset.from_list([{"text": "sky blue"}])}
    trainer = build(sft.SFTTrainerWithVLLMEval, tmp_path, eval_dataset=sets, score_func="f1", max_new_tokens=2)
    metrics = trainer.evaluate()
    assert metrics["eval_final"] == metrics["eval_chat_final"]
    assert (metrics["eval_doc_loss"] > 0, trainer.args.metric_for_best_model) == (True, "final")
