"""What a release has offered stays. Add to `promised.json`, and never take from it."""

import inspect
import json
from pathlib import Path

import pytest

import sft
from sft.cli import COMMANDS

PROMISED = json.loads((Path(__file__).parent / "fixtures/promised.json").read_text())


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
