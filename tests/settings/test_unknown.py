import dataclasses
import json
import re
import shlex
from pathlib import Path

import pytest

from sft import cli
from sft.errors import InputError
from sft.settings import Settings, resolve
from sft.settings.arguments import given_flags
from sft.settings.other_tools import COMMAND_POINTERS, POINTERS, RENAMED_TRAINER_FIELDS
from sft.settings.trainer_fields import OPEN_TRAINER_FIELDS, RESERVED_TRAINER_FIELDS

PAGE = Path(__file__).parents[2] / "docs/migrating.md"
BASE = "--model m --dataset d.json"

AXOLOTL = """
base_model: owner/model
load_in_4bit: true
datasets:
  - {path: rows.jsonl, type: alpaca}
val_set_size: 0.1
adapter: qlora
lora_r: 32
lora_alpha: 16
sequence_len: 2048
sample_packing: true
micro_batch_size: 2
gradient_accumulation_steps: 4
lr_scheduler: cosine
warmup_ratio: 0.05
weight_decay:
loss_watchdog_patience: 3
special_tokens: {pad_token: <pad>}
"""
LLAMA_FACTORY = """
model_name_or_path: owner/model
stage: sft
finetuning_type: lora
lora_rank: 8
dataset: identity
template: llama3
cutoff_len: 2048
plot_loss: true
"""
TRL = "model_name_or_path: owner/model\ndataset_name: owner/rows\nuse_peft: true\n"


@pytest.fixture
def error_of(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def error_of(line):
        assert cli.run(shlex.split(line)) == 2
        return capsys.readouterr().err

    return error_of


def advice_on(name):
    with pytest.raises(InputError) as raised:
        resolve(Settings, {name: "1"})
    return str(raised.value).removeprefix(f"Unknown flag --{name}. ").removesuffix(" --help lists them all.")


def test_the_fields_that_we_know_without_importing_trl_are_those_of_sftconfig():
    from trl import SFTConfig

    fields = {field.name for field in dataclasses.fields(SFTConfig) if field.init}
    assert sorted([*OPEN_TRAINER_FIELDS, *RESERVED_TRAINER_FIELDS]) == sorted(fields)
    assert set(RENAMED_TRAINER_FIELDS.values()) <= OPEN_TRAINER_FIELDS


def test_every_field_of_sftconfig_gets_text_that_can_be_typed_or_a_pointer_of_its_own():
    for name in {*OPEN_TRAINER_FIELDS, *RESERVED_TRAINER_FIELDS} - Settings.model_fields.keys():
        advice = advice_on(name)
        if name in POINTERS:
            assert advice.lower().removeprefix("remove it: ") == f"{POINTERS[name].lower()}."
        else:
            typed = shlex.split(f"{BASE} {advice.removeprefix('Use ').removesuffix('.')}")
            assert resolve(Settings, given_flags("train", typed)).trainer == {name: 1}


def test_pointers_name_only_flags_and_commands_that_exist():
    texts = " ".join([*POINTERS.values(), *COMMAND_POINTERS.values()])
    assert set(re.findall(r"--(\w+)", texts)) <= {*Settings.model_fields, "help", "version"}
    assert set(re.findall(r"`sft ([a-z]+)", texts)) <= cli.COMMANDS.keys()
    assert not COMMAND_POINTERS.keys() & cli.COMMANDS.keys()


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        (f"{BASE} --lr 1e-4", "Unknown flag --lr. Use --learning_rate."),
        (f"{BASE} --load-in-4bit", "Use --qlora RANK"),
        (f"{BASE} --packing", """Use --trainer '{"packing": true}'."""),
        (f"{BASE} --warmup_ratio 3e-2", """Use --trainer '{"warmup_steps": 0.03}'."""),
        (f"{BASE} --tf32 False --trainer '{{optim: sgd}}'", 'Add "tf32": false to --trainer.'),
        (f"{BASE} --hub_token SECRET", "HF_TOKEN"),
        ("--model m --dataset owner/rows --adapter lora", "use --lora RANK"),
        (f"{BASE} --push_to_hub --target_modules q_proj v_proj", "Use --lora_target_modules"),
        (f"{BASE} --lora_target_modules q_proj v_proj", "a list takes commas"),
        (f"sweep {BASE} --vary '{{lr: [1]}}'", "use --learning_rate"),
        (f"sweep {BASE} --vary '{{weight_decay: [1]}}'", "vary trainer.weight_decay"),
        ("generate --max_tokens 9", "Use --max_new_tokens."),
        ("generate --lr 1", "Unknown flag --lr. --help"),
        ("generate --weight_decay 1", "Unknown flag --weight_decay. --help"),
        ("serve --bf16", "Unknown flag --bf16. --help"),
        ("serve runs/first", "--model runs/first"),
        ("train lora.yml", "--config lora.yml"),
        ("lora.yml", "--config lora.yml"),
        ("dpo", "use TRL"),
        ("version", "use `sft --version`"),
        ("inspect --vary '{lora: [1]}'", "Unknown flag --vary. Use `sft sweep`."),
        (f"{BASE} --push_to_hub", "--push_to_hub needs a value. OWNER/NAME"),
        (f"{BASE} --config", "--config needs a value. A YAML"),
        ("--model m --dataset owner/rows --chat_template chatml", "Give a Jinja file"),
        ("sweep --model m --dataset o/rows --vary '{trainer.weight_decy: [1]}'", "Did you mean weight_decay?"),
    ],
)
def test_a_habit_gets_one_line_with_a_pointer_that_fits_the_command(error_of, line, advice):
    error = error_of(line)
    assert advice in error
    assert error.count("\n") == 1
    assert "SECRET" not in error


def test_all_wrong_fields_of_trainer_are_named_at_once_as_the_settings_are_read():
    fields = {"lr": 1, "optim": "sgd", "warmup_ratio": 0.1, "hub_token": "SECRET", "weight_decy": 0, "zzz": 1}
    with pytest.raises(InputError) as raised:
        resolve(Settings, {"model": "m", "dataset": "d.json", "trainer": fields})
    assert str(raised.value) == (
        "--trainer: SFTConfig has no field 'lr'; use --learning_rate. "
        "SFTConfig has no field 'warmup_ratio'; use warmup_steps. "
        "hub_token is set by sft; put tokens in HF_TOKEN, which is never written down. "
        "SFTConfig has no field 'weight_decy'. Did you mean weight_decay? "
        "SFTConfig has no field 'zzz'. Correct them."
    )


def test_a_field_that_a_newer_transformers_may_have_is_left_for_trl_to_judge():
    fields = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {}}  # Those of 5.27.
    assert resolve(Settings, {"model": "m", "dataset": "d.json", "trainer": fields}).trainer == fields


def test_all_unknown_flags_and_keys_are_named_at_once(error_of):
    Path("c.yaml").write_text('sead: 1\nweight_decay: 1e-2\n"\\e[2J": 1\nepochs: 2')
    assert error_of(f"{BASE} --config c.yaml --lr 1 --lora_r 8 --use_peft --optim sgd").splitlines() == [
        "error: 7 unknown flags, counting keys in c.yaml. --help lists the known ones.",
        "  sead: Did you mean --seed?",
        """  weight_decay, --optim: Use --trainer '{"weight_decay": 0.01, "optim": "sgd"}'.""",
        "  \\x1b[2j: This command has no such flag.",
        "  --lr: Use --learning_rate.",
        "  --lora_r, --use_peft: Use --lora RANK, or leave it out to train all weights.",
    ]


@pytest.mark.parametrize(("tool", "text"), [("Axolotl", AXOLOTL), ("LLaMA-Factory", LLAMA_FACTORY), ("TRL", TRL)])
def test_another_tools_file_is_sent_to_the_table_with_every_key_named(error_of, tool, text):
    Path("theirs.yml").write_text(text)
    heading, *lines = error_of("--config theirs.yml").splitlines()
    assert f"theirs.yml is a config file for {tool}. docs/{PAGE.name} " in heading
    named = [name for line in lines for name in line.strip().partition(": ")[0].split(", ")]
    assert sorted(named) == sorted(set(re.findall(r"^\w+", text, re.MULTILINE)) - {"lora_alpha"})


def test_an_axolotl_file_is_translated_without_guesses(error_of):
    Path("theirs.yml").write_text(AXOLOTL)
    error = error_of("--config theirs.yml")
    assert "  adapter: Here it is an existing adapter's path." in error
    assert json.dumps({"packing": True, "lr_scheduler_type": "cosine", "warmup_steps": 0.05}) in error
    assert "  loss_watchdog_patience, special_tokens: This command has no such flag.\n" in error


def table_rows():
    lines = [line for line in PAGE.read_text().splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines[1:]]


@pytest.mark.parametrize("row", table_rows(), ids=lambda row: row[0])
def test_the_table_says_what_the_errors_say(row):
    ours, names = re.findall("`(.+?)`", row[0]) or [row[0]], re.findall("`(.+?)`", " ".join(row[1:]))
    assert names
    for name in names:
        advice = f"--{name}" if name in Settings.model_fields else advice_on(name)
        assert all(re.search(rf"{word}\b", advice, re.IGNORECASE) for word in ours), f"{name}: {advice}"
