import json
import shutil

import pytest

from sft import cli
from tests.support import tiny


def test_it_shows_the_loss_and_the_plan_with_no_weights_and_writes_nothing(model_dir, tmp_path, capsys, mock_vllm):
    model = shutil.copytree(model_dir, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    flags = ["--model", model, "--dataset", tiny.write_dataset(tmp_path / "d.json"), "--output_dir", tmp_path / "run"]
    assert cli.run(["inspect", *map(str, flags), "--qlora", "--engine", "process", "--swap", "cold"]) == 0
    shown = capsys.readouterr().out
    assert "Training: 24 rows" in shown
    assert "assistant\n[[blue<|end|>]]" in shown
    assert "Swap: cold" in shown
    assert not (tmp_path / "run").exists()
    assert not mock_vllm.journal()


@pytest.fixture
def inspect(model_dir, tmp_path, capsys):
    def inspect(train, *flags):
        (tmp_path / "d.json").write_text(json.dumps({"train": train, "test": [{"prompt": "sky", "res": "blue"}]}))
        status = cli.run(["inspect", "--model", str(model_dir), "--dataset", str(tmp_path / "d.json"), *flags])
        return status, *capsys.readouterr()

    return inspect


def test_json_is_one_line_a_row(inspect):
    status, shown, _ = inspect([{"id": "a", "prompt": "q", "res": "\n\nyes", "history": [["p", "no"]]}], "--json")
    prompt = "<|start|>user\nsky<|end|>\n<|start|>assistant\n"
    assert status == 0
    assert list(map(json.loads, shown.splitlines())) == [
        {"id": "a", "split": "train", "trained": "no<|end|>\n\nyes<|end|>"},
        {"id": "1", "split": "eval", "set": "eval", "trained": "blue<|end|>", "prompt": prompt, "reference": "blue"},
    ]


def test_every_finding_is_shown_before_the_refusal(inspect):
    rows = [{"prompt": "q", "res": answer} for answer in ("fine", "", "<|end|>", "x" * 600)]
    status, shown, errors = inspect(rows)
    assert status == 2
    assert "--bad_rows drop" in errors
    for named in ("row 2 has an empty answer", "row 3 holds '<|end|>'", "row 4 has 610", "Training: 1 rows"):
        assert named in shown
    status, shown, _ = inspect(rows, "--bad_rows", "cut")
    assert status == 0
    assert "longer than 512 tokens (cut)" in shown


def test_on_a_terminal_loss_is_coloured_and_the_rows_escapes_are_inert(inspect, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    _, shown, _ = inspect([{"prompt": "q", "res": "\x1b[2Jred"}])
    assert "\x1b[1;32m\\x1b[2Jred<|end|>\x1b[0m" in shown
    assert "\x1b[2J" not in shown
