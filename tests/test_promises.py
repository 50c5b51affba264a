"""What a release has offered stays. Add to `promised.json`, and never take from it."""

import inspect
import json
import pkgutil
import runpy
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from safetensors.torch import save_file
from transformers import LlamaConfig, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

import sft
from sft.cli import COMMANDS, run
from sft.engine.worker import worker
from tests.support import tiny

PROMISED = json.loads((Path(__file__).parent / "fixtures/promised.json").read_text())
KEYS, EXIT, EXTENSION = PROMISED["keys"], PROMISED["exit"], PROMISED["extension"]
FORMAT_1 = Path(__file__).parent / "fixtures/format-1"
TRAIN = "--model model --dataset rows.jsonl --max_steps 2 --eval_steps 2 --max_new_tokens 4"


def entries(section, command):
    """A section's parts that name this command, or all commands as `*`."""
    return [part for names, part in PROMISED[section].items() if {"*", command} & set(names.split())]


def merged(section, command):
    return {flag: value for part in entries(section, command) for flag, value in part.items()}


def understood(command, flag, value):
    given = merged("required", command) | merged("needs", command).get(flag, {}) | {flag: value}
    return COMMANDS[command].settings.model_validate(given).model_dump(mode="json")[flag]


def spellings(value):
    """As Python or a config file gives it, and a number or a boolean also as the command line does."""
    return [value, json.dumps(value)] if isinstance(value, int | float) else [value]


def defaults_of(function):
    return {p.name: p.default for p in inspect.signature(function).parameters.values() if p.default is not p.empty}


def missing(keys, result):
    return set(keys.split()) - set(result)


def read(path):
    return json.loads(Path(path).read_text())


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working folder with a small model and rows."""
    shutil.copytree(FORMAT_1 / "model", tmp_path / "model")
    for name in ("rows.jsonl", "test.jsonl"):
        shutil.copy(FORMAT_1 / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # Also undoes what loading a scorer adds.
    return tmp_path


@pytest.fixture
def stdout_of(here, capsys):
    def stdout_of(command, ending="done"):
        capsys.readouterr()
        status, output = run(command.split()), capsys.readouterr()
        assert status == EXIT[ending], output.err
        return output.out

    return stdout_of


def test_no_command_or_python_name_comes_or_goes_unnoticed():
    assert sorted(COMMANDS) == sorted(PROMISED["flags"])
    assert sorted(sft.__all__) == sorted(PROMISED["python"])


@pytest.mark.parametrize("command", PROMISED["flags"])
def test_a_command_takes_the_promised_flags_and_no_other(command):
    assert sorted(COMMANDS[command].settings.model_fields) == PROMISED["flags"][command].split()


@pytest.mark.parametrize("name", PROMISED["python"])
def test_arguments_keep_their_names_and_places(name):
    parameters = inspect.signature(getattr(sft, name)).parameters
    assert list(parameters) == PROMISED["python"][name].split()


@pytest.mark.parametrize("name", PROMISED["python"])
def test_arguments_keep_their_defaults_and_can_be_given_by_name(name):
    assert defaults_of(getattr(sft, name)) == PROMISED["python_defaults"][name]
    parameters = inspect.signature(getattr(sft, name)).parameters.values()
    assert not [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY]


@pytest.mark.parametrize("command", PROMISED["flags"])
def test_a_command_keeps_its_defaults_and_requires_nothing_more(command):
    required = merged("required", command)
    promised = merged("defaults", command) | required
    settings = COMMANDS[command].settings.model_validate(required).model_dump(mode="json")
    assert settings == {flag: promised[flag] for flag in PROMISED["flags"][command].split()}


@pytest.mark.parametrize("command", PROMISED["flags"])
def test_a_command_accepts_what_it_did_and_means_the_same_by_it(command):
    cases = [case for part in entries("forms", command) for case in part]
    for part in entries("accepted", command):
        cases += [(flag, value, value) for flag in PROMISED["flags"][command].split() for value in part.get(flag, [])]
    assert cases
    for flag, value, meaning in cases:
        for spelling in spellings(value):
            assert understood(command, flag, spelling) == meaning, f"--{flag} {spelling!r}"


@pytest.mark.parametrize(
    ("flag", "text"), [("rubric", "Is it polite?"), ("grammar", 'root ::= "a"'), ("json_schema", "{}")]
)
def test_a_long_value_may_be_a_file(tmp_path, flag, text):
    (tmp_path / "value.txt").write_text(text)
    assert understood("train", flag, str(tmp_path / "value.txt")) == understood("train", flag, text)


def test_the_command_line_takes_bare_flags_dashes_and_a_config_file(stdout_of):
    Path("flags.toml").write_text("seed = 1\nbatch_size = 3\n")
    stdout_of(f"train {TRAIN} --lora --eval-loss --seed=7 --config flags.toml")
    promised = {"lora": 16, "eval_loss": True, "seed": 7, "batch_size": 3}
    assert promised.items() <= read("rows_model/run.json")["settings"].items()
    assert read("rows_model/checkpoint-2/adapter_config.json")["r"] == 16


@pytest.mark.parametrize("name", PROMISED["scorers"])
def test_score_knows_a_scorer_by_name_and_prints_its_keys(stdout_of, name):
    call = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    special = {"number": "4", "math": "4", "choice": "B", "json": '{"a": 1}', "tool_call": call}
    right = [special.get(name.split(",")[0], "the sky is blue today")]
    Path("answers.json").write_text(json.dumps({"predictions": right, "reference": right}))
    scores = json.loads(stdout_of(f"score answers.json --score {name}"))
    keys = PROMISED["scorers"][name].split()
    assert {key: scores[key] for key in keys} == pytest.approx(dict.fromkeys(keys, 1))


def test_train_and_evaluate_returns_its_keys(here):
    flags = {"max_steps": 2, "eval_steps": 2, "max_new_tokens": 4, "test_dataset": "test.jsonl", "output_dir": "run"}
    result = sft.train_and_evaluate("model", Path("rows.jsonl"), lambda p, r: {"final": 0.5}, "res", **flags)
    assert {key: result[key] for key in KEYS["train_and_evaluate"].split()} == {
        "output_dir": here / "run",
        "best_step": 2,
        "best_model": here / "run/best",
        "metrics": {0: {"final": 0.5}, 2: {"final": 0.5}},
        "test_metrics": {"final": 0.5},
        "unscored": [],
        "verdicts": {"eval": "not tested"},
    }


def test_generate_returns_its_keys_for_each_form_of_prompt_and_for_one_that_fails(here):
    prompt = "1 colour of sky"
    prompts = [prompt, [{"role": "user", "content": prompt}], {"id": "own", "prompt": prompt}, ""]
    lines = sft.generate("model", prompts, max_new_tokens=4)
    assert not [line for line in lines if missing(KEYS["generate"], line)]
    assert [(line["id"], bool(line["error"])) for line in lines] == [(1, False), (2, False), ("own", False), (4, True)]
    assert lines[0]["answer"] == lines[1]["answer"] == lines[2]["answer"] != lines[3]["answer"]
    (line,) = sft.generate("model", [prompt], max_new_tokens=4, samples=2, temperature=1)
    assert [missing(KEYS["generate, each of samples"], sample) for sample in line["samples"]] == [set(), set()]


def test_bad_input_from_python_is_a_value_error(here):
    with pytest.raises(ValueError, match="batch_size"):
        sft.train_and_evaluate("model", "rows.jsonl", batch_size=0)
    with pytest.raises(ValueError, match="samples"):
        sft.generate("model", ["ping"], samples=0)


@pytest.mark.parametrize(
    ("row", "keys", "ending"),
    [
        ({"prompt": "ping"}, "generate", "done"),
        ({"prompt": ""}, "generate", "incomplete"),
        (
            {"custom_id": "a", "body": {"messages": [{"role": "user", "content": "ping"}]}},
            "generate, a batch request",
            "done",
        ),
    ],
)
def test_the_lines_of_generate_have_their_keys(stdout_of, row, keys, ending):
    Path("prompts.jsonl").write_text(json.dumps(row) + "\n")
    stdout_of("generate --model model --dataset prompts.jsonl --output answers.jsonl --max_new_tokens 4", ending)
    assert not missing(KEYS[keys], read("answers.jsonl"))


def test_the_lines_of_inspect_have_their_keys(stdout_of):
    lines = json_lines(stdout_of(f"inspect {TRAIN} --test_dataset test.jsonl --json"))
    assert {line["split"] for line in lines} == set(KEYS["inspect"])
    assert not [line for line in lines if missing(KEYS["inspect"][line["split"]], line)]


def test_eval_prints_its_scores_and_writes_its_keys(stdout_of):
    printed = json.loads(stdout_of("eval --model model --dataset test.jsonl --eval_loss --output scored.json"))
    written = read("scored.json")
    assert printed == written["metrics"] and not missing(KEYS["eval"], printed)
    assert not missing(KEYS["evaluation"], written)
    assert not missing(KEYS["decoding"], written["decoding"])
    assert not missing(KEYS["seconds"], written["seconds"])


@pytest.mark.parametrize("command", ["tarin", f"{TRAIN} --no_such_flag 1", f"{TRAIN} --epochs 0", "score none.json"])
def test_the_exit_status_of_bad_input(stdout_of, command):
    assert stdout_of(command, "bad input") == ""


def test_the_exit_status_of_a_loss_that_is_not_finite(stdout_of):
    broken = {name: tensor * torch.nan for name, tensor in tiny.saved_weights("model").items()}
    save_file(broken, "model/model.safetensors", {"format": "pt"})
    stdout_of(f"{TRAIN} --output_dir run", "failed")
    assert read("run/run.json")["status"] == "failed"


def train_with_a_scorer_that(statement):
    """Arguments for a run whose scorer executes `statement` at the last step."""
    Path("scorer.py").write_text(
        "import os, signal\n"
        "def score(predictions, references):\n"
        f"    if os.path.exists('run/eval_steps/eval_2.json'): {statement}\n"
        "    return {'final': 0}\n"
    )
    return f"{TRAIN} --output_dir run --score scorer.py:score"


def test_the_exit_status_of_a_missing_score(stdout_of):
    stdout_of(train_with_a_scorer_that("1 / 0"), "incomplete")
    assert stdout_of("score run/eval_steps/eval_0.json --score scorer.py:score", "incomplete") == ""


def as_a_program(arguments):
    """`python -m sft`, which also sets its own handler for SIGTERM."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["sft", *arguments])
        runpy.run_module("sft", run_name="__main__")


@pytest.mark.parametrize(("name", "start"), [("SIGINT", run), ("SIGTERM", run), ("SIGTERM", as_a_program)])
def test_the_exit_status_of_a_signal(here, name, start):
    arguments = train_with_a_scorer_that(f"signal.raise_signal(signal.{name})").split()
    # With the default handler, a SIGTERM that sft missed would end pytest.
    handler = signal.default_int_handler if name == "SIGINT" else lambda number, frame: None
    earlier = signal.signal(signal.Signals[name], handler)
    try:
        with pytest.raises(SystemExit) as ending:
            sys.exit(start(arguments))
    finally:
        signal.signal(signal.Signals[name], earlier)
    assert (ending.value.code, read("run/run.json")["status"]) == (EXIT[name], "interrupted")


@pytest.mark.parametrize("name", PROMISED["trainer"]["methods"])
def test_the_trainers_methods_keep_their_arguments(name):
    promised = list(PROMISED["trainer"]["methods"][name].items())
    assert list(defaults_of(getattr(sft.SFTTrainerWithVLLMEval, name)).items())[: len(promised)] == promised


def test_the_trainer_is_trls_and_takes_its_options_trains_resumes_and_evaluates(here):
    rows = Dataset.from_list([{"prompt": f"colour of {k}", "completion": f" {v}"} for k, v in tiny.COLOURS.items()])

    def trainer(steps):
        config = SFTConfig("out", max_steps=steps, eval_strategy="steps", eval_steps=1, use_cpu=True, bf16=False)
        return sft.SFTTrainerWithVLLMEval(
            "model",
            config,
            train_dataset=rows,
            eval_dataset=rows,
            processing_class=PreTrainedTokenizerFast.from_pretrained("model"),
            score_func=lambda predictions, references: {"final": 0.5},
            max_new_tokens=3,
            **PROMISED["trainer"]["options"],
        )

    first = trainer(1)
    assert isinstance(first, SFTTrainer)
    assert first.train().global_step == 1
    assert PROMISED["trainer"]["options"].items() <= read("out/run.json")["settings"].items()
    scored = tiny.evaluation("out", 1)
    assert scored["decoding"]["max_new_tokens"] == 3
    second = trainer(2)
    with pytest.raises(ValueError, match="resume_from_checkpoint"):
        second.train()
    assert second.train(resume_from_checkpoint=True).global_step == 2
    assert tiny.evaluation("out", 1) == scored and tiny.saved_weights("out/best")
    assert second.evaluate() == {"eval_final": 0.5}
    assert second.evaluate(rows, metric_key_prefix="test") == {"test_final": 0.5}


def test_the_extension_keeps_its_version_and_its_actions_their_arguments():
    assert EXTENSION["version"] == worker.VERSION
    (receiver,) = [kind for kind in vars(worker).values() if hasattr(kind, "do_describe")]
    for action, arguments in EXTENSION["actions"].items():
        signature = inspect.signature(getattr(receiver, f"do_{action}"))
        assert not missing(arguments, signature.parameters)
        signature.bind("self", **dict.fromkeys(arguments.split()))  # It requires no other.


@pytest.fixture
def extension(tmp_path, monkeypatch):
    """The class as a server finds it, in a copy of its folder."""
    package = EXTENSION["class"].split(".")[0]
    shutil.copytree(Path(worker.__file__).parent, tmp_path / package)
    monkeypatch.syspath_prepend(tmp_path)
    yield pkgutil.resolve_name(EXTENSION["class"])
    for name in [name for name in sys.modules if name.split(".")[0] == package]:
        del sys.modules[name]


def test_the_extension_takes_weights_by_the_released_messages(extension, tmp_path):
    class Model(torch.nn.Linear):
        def load_weights(self, weights):
            weights = dict(weights)
            self.load_state_dict(weights)
            return set(weights)

    class Worker(extension):
        device = torch.device("cpu")
        parallel_config = SimpleNamespace(world_size=1, data_parallel_size=1)
        vllm_config = SimpleNamespace(kv_transfer_config=None)
        model_config = SimpleNamespace(
            hf_config=LlamaConfig(),
            dtype=torch.float32,
            quantization=None,
            max_model_len=8,
            get_diff_sampling_param=dict,
        )

        def get_model(self):
            return model

    def call(do, **arguments):
        reply = getattr(server, EXTENSION["method"])(**{EXTENSION["argument"]: json.dumps({"do": do, **arguments})})
        assert ("error" in reply) == (do not in EXTENSION["actions"]), reply
        return reply

    model, server, weight = Model(2, 2, bias=False), Worker(), torch.arange(4.0).view(2, 2)
    save_file({"weight": weight}, tmp_path / "weights.safetensors")
    parcel, checksum = {"file": "weights.safetensors"}, EXTENSION["checksum"]
    described = call("describe")
    assert not missing(EXTENSION["describe"], described) and described["version"] == EXTENSION["version"]
    assert call("probe", parcel=parcel)["checksum"] == checksum
    for options, held in (({}, None), ({"seal": True}, checksum)):
        call("begin")
        call("take", parcel=parcel)
        proof = call("finish", **options)
        assert (proof["checksum"], proof["unloaded"], proof["workers"]) == (checksum, [], 1)
        assert torch.equal(model.weight, weight) and call("holds")["checksum"] == held
    call("leave")
    call("no_such_action")
