"""What a person sees of each command, and that what a script reads on stdout keeps its released form."""

import json
import logging
import re
import shlex
import shutil
import warnings
from pathlib import Path

import datasets
import pytest
import transformers

from sft import cli
from sft.log import log_to_stderr
from sft.run.ending import log_ending
from sft.run.selection import BestCheckpointPolicy
from sft.run.summary import RunSummary
from tests.support import runs, tiny
from tests.support.terminal import terminal_as_stderr

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"
TRAIN = "--model model --dataset rows.jsonl --max_steps 4 --eval_steps 2 --max_new_tokens 4"
NUMBER = r"[\d.,]+"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs one in a folder with a small model and rows. Returns its stdout and its stderr."""
    shutil.copytree(FORMAT_1 / "model", tmp_path / "model")
    for name in ("rows.jsonl", "test.jsonl"):
        shutil.copy(FORMAT_1 / name, tmp_path)
    monkeypatch.chdir(tmp_path)

    def run(words, status=0):
        capsys.readouterr()
        ended, output = cli.run(shlex.split(words)), capsys.readouterr()
        assert ended == status, output.err
        return output

    return run


def assert_lines(text, *patterns):
    assert re.fullmatch("".join(f"{pattern}\n" for pattern in patterns), text), text


def only_ours(lines):
    assert not [line for line in lines if not line.startswith(("sft: ", "warning: ")) or "{'" in line]
    return [line.partition(": ")[2] for line in lines]


def evaluation_lines(title):
    score = rf"{title}: exact {NUMBER} \[{NUMBER}, {NUMBER}\]; \d+ tokens per answer, .*"
    return score, r"  Prompt: '.*colour of \w+'", r"  Answer: .* \(reference: '\w+'\)"


def progress_line(step):
    return rf"Step {step}/4: loss {NUMBER}, {NUMBER} tokens/s, .* left\."


def test_a_piped_run_says_what_will_happen_then_each_score_once_then_what_to_do(command, monkeypatch):
    monkeypatch.setattr("sft.log.PLAIN_PROGRESS_SECONDS", 1e9)
    out, err = command(f"{TRAIN} --test_dataset test.jsonl --lora 2 --batch_size 4 --output_dir 'my run'")
    said = "".join(f"{line}\n" for line in only_ours(err.splitlines()))
    assert_lines(
        said[said.index("Model: ") :],
        r"Model: .*model, in float32 on the CPU\. The run is saved in .*my run\.",
        r"Adapter: LoRA, rank 2, .* weights train .*",
        r"Schedule: 4 steps of 4 rows \(0\.5 epochs\), at a learning rate of .*",
        r"Evaluation: \d+ rows, before training \(step 0\) and every 2 steps\. .* highest exact score is kept\.",
        r"Training: .* Optimizer: .*",
        r"Memory: about .*",
        r"Loading the model\.",
        *evaluation_lines("Step 0"),
        *(progress_line(1), progress_line(2), *evaluation_lines("Step 2")),
        *(progress_line(4), *evaluation_lines("Step 4")),
        r"Scoring the test set, .*",
        *evaluation_lines(r"Test set \(step 4\)"),
        r"Training made no clear difference: exact \(`final` in the table\) went from .* at step 4\.",
        r"Next, .*: sft chat 'my run'",
    )
    log = Path("my run/logs/train.log").read_text()
    assert not [line for line in said.splitlines()[:-2] + out.splitlines()[:-2] if line not in log]
    assert re.search(f"Trainer at step 4: .*train_loss {NUMBER}", log)


@pytest.mark.parametrize(
    ("second", "names"),
    [
        ("", ["exact", "a_exact", "b_exact"]),
        (", guard: true", ["a_exact", "b_exact"]),
        (", score: number", ["score", "a_exact", "b_number", "b_valid"]),
    ],
)
def test_a_mean_is_shown_only_if_it_covers_several_sets(command, second, names):
    Path("b.jsonl").write_text('{"prompt": "one and one", "res": "2"}\n{"prompt": "two and one", "res": "3"}\n')
    _, err = command(f"eval --model model --eval_dataset '{{a: {{path: test.jsonl}}, b: {{path: b.jsonl{second}}}}}'")
    (scores,) = [line for line in err.splitlines() if "Scores of" in line]
    assert re.findall(rf"(\w+) {NUMBER} \[", scores) == names


def test_a_terminal_has_one_bar_which_is_gone_at_the_end(command):
    with terminal_as_stderr() as terminal:
        out, _ = command(f"{TRAIN} --output_dir run")
    assert re.search(rf"\rStep 4/4: loss {NUMBER}, {NUMBER} tokens/s, exact {NUMBER}, \d+ s left \|", terminal.written)
    steps = [line.partition(":")[0] for line in only_ours(terminal.lines) if line.startswith("Step")]
    assert steps == ["Step 0", "Step 2", "Step 4"]
    assert re.search(progress_line(4), Path("run/logs/train.log").read_text())
    assert out == command(f"{TRAIN} --output_dir run").out


def test_a_resumed_run_counts_on_from_its_step_and_knows_the_latest_score(command):
    shutil.copytree(FORMAT_1 / "interrupted", "interrupted")
    with terminal_as_stderr() as terminal:
        command(f"--config {FORMAT_1 / 'interrupted.yaml'} --output_dir interrupted")
    assert re.search(r"\rStep (\d+)/\d+: exact ", terminal.written)[1] == "21"


def test_the_other_commands_say_only_their_own_lines_and_stdout_keeps_its_form(command):
    out, _ = command(f"{TRAIN} --test_dataset test.jsonl --output_dir run")
    row = r" +\d\.\d{4}  \d\.\d{3} to \d\.\d{3} +\d+% +\d+"
    assert_lines(
        out,
        "step   final    95% interval  cut off  tokens",
        *(f"   0{row}  baseline", f"   2{row}", f"   4{row}  best"),
        r"Warning: final never moved\b.*(\nWarning: .*)*",
        *(rf"Step 4 and step {step} are too close to call\. final is {NUMBER} against .*" for step in (0, 2)),
        rf"Test set, step 4: final {NUMBER} \[{NUMBER}, {NUMBER}\]",
        *(f"Report: {Path.cwd()}/run/report.html", f"Best model: {Path.cwd()}/run/best"),
    )
    assert command("eval run").out == out

    out, err = command("eval --model run/best --score exact,f1")
    assert list(json.loads(out)) == ["final", "exact", "f1"]
    (scores,) = [line for line in only_ours(err.splitlines()) if "f1 " in line]
    assert re.match(r"Scores of .*run/best: exact [^;a-z]*, f1 [^;a-z]*;", scores) and "Step" not in err

    out, err = command("score run/eval_steps/eval_4.json")
    assert list(json.loads(out)) == ["final"] and only_ours(err.splitlines())[-1].startswith("Scores: exact ")

    out, err = command("generate --model run --dataset test.jsonl --output answers.jsonl --max_new_tokens 4")
    assert only_ours(err.splitlines())
    assert_lines(out, r"4 answered, 0 failed: .*answers\.jsonl")

    out, err = command("export run --format merged --output merged --evaluate")
    assert not [line for line in only_ours(err.splitlines()) if "Step 4" in line]
    assert_lines(
        out,
        r"Exported step 4 of .*run to .*merged \(.*\)\.",
        *(rf"{name}, by transformers: final {NUMBER} .*" for name in ("The export", "Step 4 in the run")),
        *(r"The export and step 4 are too close to call\. .*", r"Answers: .*merged\.eval\.json"),
    )


def test_a_sweep_gives_each_warning_once(command):
    Path("scorer.py").write_text(
        "import logging\n"
        "def exact(predictions, references):\n"
        "    logging.getLogger('sft.scoring').warning('The same again.')\n"
        "    return {'final': 0}\n"
    )
    _, err = command(f"sweep {TRAIN} --score scorer.py:exact --output_dir sweep --vary '{{\"lora\": [2, 4]}}'")
    said = only_ours(err.splitlines())
    assert said.count("The same again.") == 1
    assert len([line for line in said if line.startswith("Step 4: exact")]) == 2
    assert re.fullmatch(r"Next, try the best model: sft chat \S*sweep/\S+", said[-1])


def test_a_sweep_logs_its_table_names_its_test_score_and_is_not_taken_for_a_run(command):
    out, _ = command(f"sweep {TRAIN} --test_dataset test.jsonl --output_dir sweep --vary '{{lora: [2, 4]}}'")
    assert out in Path("sweep/logs/sweep.log").read_text()
    assert re.search(r"^Test set, lora=\d at step \d: exact ", out, re.MULTILINE)
    for words in ("chat", "report", "eval", "eval --model", "export --format merged --output merged"):
        _, err = command(f"{words} sweep", status=2)
        assert "sweep is a sweep" in err and "sweep/best" in err
    command("eval --model sweep/best")


def test_a_mistyped_run_is_not_only_blamed_on_the_hub(command):
    shutil.copytree("model", "runs/tickets")
    _, err = command("eval --model runs/tikets --dataset test.jsonl", status=2)
    assert "There is no such folder, so it was taken for a Hub id. Did you mean runs/tickets?" in err


def test_the_evaluations_loss_is_told_apart_from_the_training_loss(command):
    _, err = command(f"{TRAIN} --text_key prompt --output_dir run")
    assert "Step 4/4: loss " in err and "Step 4: evaluation loss " in err


def test_training_on_rollouts_shows_the_reward_and_leaves_the_rest_to_the_log(command):
    _, err = command(f"{TRAIN} --objective grpo --rollouts 2 --batch_size 2 --output_dir run")
    assert "4 steps of 2 prompts with 2 rollouts each" in err and "sft: Step 4/4: reward " in err
    assert "Rollouts of" not in err and "Rollouts of steps 1 to 4" in Path("run/logs/train.log").read_text()


def test_train_and_evaluate_leaves_logging_warnings_and_bars_as_they_were(job, capsys):
    def state():
        package, bars = logging.getLogger("sft"), transformers.logging.tqdm(total=1)
        drawn = not bars.disable, datasets.is_progress_bar_enabled()
        bars.close()
        return warnings.showwarning, logging.getLogRecordFactory(), package.level, [*package.handlers], drawn

    before = state()
    job(tiny.scripted(0, 1), max_steps=1)
    assert "Step 1: score 1.0000" in capsys.readouterr().err
    assert state() == before


@pytest.mark.parametrize(
    ("answers", "verdict", "advice"),
    [
        (
            {0: "b", 2: "a"},
            "Training helped: exact (`final` in the table) went from 0.0000 to 1.0000 at step 2.",
            "try",
        ),
        ({0: "a", 2: "b"}, "Training made the model worse: ", "read the report"),
        ({2: "a"}, "The best exact (`final` in the table) is 1.0000 at step 2.", "try"),
    ],
)
def test_the_verdict_and_a_command_that_a_shell_reads_as_it_is_meant(tmp_path, capsys, answers, verdict, advice):
    run = runs.run_with(tmp_path / "it's $HOME", ["a"] * 30, {step: [text] * 30 for step, text in answers.items()})
    with log_to_stderr():
        log_ending(RunSummary(run, BestCheckpointPolicy()))
    first, second = only_ours(capsys.readouterr().err.splitlines())
    assert first.startswith(verdict) and second.startswith(f"Next, {advice}")
    assert shlex.split(second.partition(": ")[2]) == ["sft", "chat", str(run.path)]
