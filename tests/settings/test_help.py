import re
import shlex
from pathlib import Path

import pytest

from sft import cli
from sft.settings import Settings, resolve
from sft.settings.adapter import DEFAULT_LEARNING_RATE
from sft.settings.arguments import given_flags, split_command
from sft.settings.catalog import COMMANDS
from sft.settings.help import describe, spelling
from sft.settings.objective import ROLLOUT_ADAPTER_LEARNING_RATE, ROLLOUT_LEARNING_RATE
from sft.settings.reference import flags_page

PAGE = Path(__file__).parents[2] / "docs/flags.md"


@pytest.fixture
def shown(capsys):
    def shown(*words):
        assert cli.run(words) == 0
        return capsys.readouterr().out

    return shown


@pytest.mark.parametrize("words", [[], ["--help"], ["-h"]])
def test_without_a_command_it_lists_the_commands_and_names_every_flag_of_train(shown, words):
    text = shown(*words)
    assert all(f"\n  {name} " in text for name in COMMANDS)
    assert set(re.findall(r"--(\w+)", text)) >= {*Settings.model_fields, "config", "version"}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_is_about_it_and_lists_each_flag_once_with_the_usual_ones_first(shown, name):
    command, text = COMMANDS[name], shown(name, "--help")
    assert text.startswith(f"Usage: sft {name} ")
    assert [other for other in COMMANDS if COMMANDS[other].summary in " ".join(text.split())] == [name]
    listed = re.findall(r"^  (--\w+|[A-Z]+\S*) ", text, re.MULTILINE)
    assert sorted(listed) == sorted(["--config", *(spelling(command, flag) for flag in command.settings.model_fields)])
    usual = command.usual.split()
    assert listed[: len(usual)] == [spelling(command, flag) for flag in usual]
    assert {flag for flag, field in command.settings.model_fields.items() if field.is_required()} <= set(usual)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_example_in_the_help_parses(shown, name):
    examples = re.findall(r"^  sft (.*)", shown(name, "--help"), re.MULTILINE)
    assert examples
    for example in examples:
        command, words = split_command(shlex.split(example))
        assert command == name
        settings = resolve(COMMANDS[name].settings, given_flags(name, words))
        if name == "slurm":
            job, *words = settings.command
            resolve(COMMANDS[job].settings, given_flags(job, words))


@pytest.mark.parametrize("name", ["score", "report", "generate", "serve", "chat"])
def test_a_command_that_does_not_train_speaks_of_no_training_and_of_no_flag_that_it_lacks(shown, name):
    text = re.sub(r"'--[^']*'", "", shown(name, "--help"))  # Those in quotes are vLLM's.
    assert not re.findall(r"(?i)\btrain\w*|best/", text)
    assert set(re.findall(r"--(\w+)", text)) <= {*COMMANDS[name].settings.model_fields, "flag", "config"}


def test_the_stated_learning_rates_are_the_real_ones():
    stated = [float(number) for number in re.findall(r"\de-\d", describe(COMMANDS["train"], "learning_rate"))]
    of_all_weights = Settings.model_fields["learning_rate"].default
    assert stated == [of_all_weights, DEFAULT_LEARNING_RATE, ROLLOUT_LEARNING_RATE, ROLLOUT_ADAPTER_LEARNING_RATE]


def test_the_page_of_flags_is_up_to_date():
    assert PAGE.read_text() == flags_page(), "run `make flags-page`"


@pytest.mark.parametrize("name", COMMANDS)
def test_the_page_has_each_flag_of_a_command_once_with_the_text_of_its_help(name):
    def entries_under(command_name):
        sections = [section.partition("\n") for section in PAGE.read_text().split("\n## ")[1:]]
        bodies = "".join(body for heading, _, body in sections if f"`{command_name}`" in heading)
        return [" ".join(entry.replace("`", "").split()).split(": ", 1) for entry in bodies.split("\n- ")[1:]]

    command, own = COMMANDS[name], entries_under(name)
    assert len(dict(own)) == len(own)
    entries = dict([*entries_under("train"), *own] if name in ("sweep", "inspect", "doctor") else own)
    flags = command.settings.model_fields
    assert entries == {spelling(command, flag): describe(command, flag).replace("`", "") for flag in flags}
