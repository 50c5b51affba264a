import json
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from sft import cli
from sft.errors import InputError, UploadError
from tests.support import tiny
from tests.support.hub_server import READ, SIGNATURE, WRITE, HubError


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def model_in(repo):
    return {name: content for name, content in repo.files.items() if name not in ("README.md", ".gitattributes")}


def test_the_model_that_comes_back_is_the_best(job, hub, tmp_path):
    best = job(push_to_hub="ada/colours")["best_model"]
    repo = hub.repos["ada/colours"]
    assert repo.private and model_in(repo) == contents(best)
    assert not [name for name, content in repo.files.items() if str(tmp_path.parent).encode() in content]
    assert not [name for name, content in contents(best.parent).items() if WRITE.encode() in content]

    back, ours = (AutoModelForCausalLM.from_pretrained(m, cache_dir=tmp_path / "c") for m in ("ada/colours", best))
    assert tiny.same_weights(back.state_dict(), ours.state_dict())
    assert back.generation_config.eos_token_id == ours.generation_config.eos_token_id
    assert AutoTokenizer.from_pretrained("ada/colours", cache_dir=tmp_path / "c").chat_template


def test_a_finished_run_is_uploaded_without_training_again(job, hub):
    result = job(lora=2)
    run = result["output_dir"]
    before = contents(run)
    assert job(lora=2, push_to_hub="ada/colours", push_checkpoints=True) == result
    repo = hub.repos["ada/colours"]
    kept = {name for name in before if name.startswith("checkpoint-") and not name.endswith((".md", "args.bin"))}
    assert kept and model_in(repo) == contents(run / "best") | {name: before[name] for name in kept}

    job(lora=2, push_to_hub="ada/colours")
    job(lora=2, push_to_hub="ada/colours")
    assert model_in(repo) == contents(run / "best") and repo.commits == 3
    assert contents(run) == before

    (run / "best" / "model.safetensors").write_bytes(b"cut")
    job(lora=2, push_to_hub="ada/colours")
    assert contents(run / "best") == model_in(repo)
    (run / "checkpoint-4" / "adapter_model.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="cut short"):
        job(lora=2, push_to_hub="ada/colours", push_checkpoints=True)
    assert repo.commits == 3


def test_a_failed_upload_loses_nothing_and_can_be_repeated(hub, transfer, model_dir, tmp_path, capsys):
    command = f"--model {model_dir} --dataset {tiny.write_dataset(tmp_path / 'rows.json')} --res_key res --max_steps 1"
    command = f"{command} --max_new_tokens 2 --output_dir {tmp_path / 'run'} --push_to_hub ada/colours".split()
    for failing in (transfer, "commit"):

        def before(action, failing=failing):
            if action == failing:
                raise HubError(403, f"Storage is full at {hub.url}/store?signature={SIGNATURE}")

        hub.before = before
        assert cli.run(command) == 1
        stderr = capsys.readouterr().err
        assert "the same command" in stderr.splitlines()[-1] and SIGNATURE not in stderr and WRITE not in stderr
        assert json.loads((tmp_path / "run/run.json").read_text())["status"] == "finished"
        assert not model_in(hub.repos["ada/colours"])
    hub.before = lambda action: None
    assert cli.run(command) == 0
    assert model_in(hub.repos["ada/colours"]) == contents(tmp_path / "run/best")


def test_a_repository_made_public_during_training_gets_nothing(job, hub):
    def score(predictions, references):
        for repo in hub.repos.values():
            repo.private = False
        return {"final": 1.0}

    with pytest.raises(UploadError, match="is public"):
        job(score, push_to_hub="ada/colours")
    assert not hub.blobs and not model_in(hub.repos["ada/colours"])


def test_a_run_without_a_best_model_uploads_nothing(job, hub):
    result = job(tiny.scripted(*[KeyError("lost")] * 9), push_to_hub="ada/colours")
    assert result["best_model"] is None and hub.repos["ada/colours"].commits == 1


def test_a_token_is_refused_before_torch_is_imported(hub, model_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", READ)
    script = "import sys; from sft import cli; print(cli.run(sys.argv[1:]), 'torch' in sys.modules)"
    flags = ["--model", model_dir, "--dataset", tiny.write_dataset(tmp_path / "rows.json"), "--res_key", "res"]
    flags += ["--output_dir", tmp_path / "run", "--push_to_hub", "ada/colours"]
    root = Path(cli.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", script, *flags], cwd=root, capture_output=True, text=True)
    assert done.stdout == "2 False\n" and "may only read" in done.stderr and not (tmp_path / "run").exists()


def test_doctor_checks_the_repository(hub, tmp_path, capsys):
    assert cli.run(["doctor", "--output_dir", str(tmp_path), "--push_to_hub", "bob/colours"]) == 1
    assert "may not create bob/colours" in capsys.readouterr().out


@pytest.mark.slow
def test_an_exported_adapter_comes_back_and_can_be_trained_further(job, hub, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    result, output = job(lora=2), tmp_path / "adapter"
    flags = ["--format", "adapter", "--output", str(output), "--push_to_hub", "ada/colours"]
    assert cli.run(["export", str(result["output_dir"]), *flags]) == 0
    repo = hub.repos["ada/colours"]
    assert repo.private and model_in(repo) == contents(output)
    assert b"library_name: peft" in repo.files["README.md"]
    further = job(name="further", adapter="ada/colours")["output_dir"]
    scored = tiny.evaluation(result["output_dir"], result["best_step"])
    assert tiny.evaluation(further, 0)["checksum"] == scored["checksum"]


@pytest.mark.slow
def test_a_sweep_uploads_its_winner(hub, model_dir, tmp_path):
    flags = {"model": model_dir, "dataset": tiny.write_dataset(tmp_path / "colours.json"), "res_key": "res"}
    flags |= {"max_steps": 2, "max_new_tokens": 4, "vary": "{seed: [1, 2]}", "output_dir": tmp_path / "sweep"}
    assert cli.run(["sweep", "--push_to_hub=ada/colours", *(f"--{name}={value}" for name, value in flags.items())]) == 0
    assert model_in(hub.repos["ada/colours"]) == contents(tmp_path / "sweep/best")
