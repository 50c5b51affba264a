"""Whole runs in the trainer's image, with a sibling."""

import os
import shlex
import subprocess

import pytest

from tests.support import tiny
from tests.support.docker_host import read_record, train_flags
from tests.support.images import MOCK_VLLM, ROOT, SCORER_PACKAGE, TRAINER, docker_command

pytestmark = pytest.mark.docker

USER = 4321


def chown_tree(folder, user):
    for path in [folder, *folder.rglob("*")]:
        os.chown(path, user, user)


def owners(folder):
    return {path.lstat().st_uid for path in [folder, *folder.rglob("*")]}


def test_a_run_on_nested_bind_mounts_gives_the_predictions_of_transformers(host, workspace, job):
    chown_tree(workspace, USER)
    (out := workspace.with_name("out")).mkdir()
    chown_tree(out, USER)
    mounts = ["-v", f"{workspace}:/workspace", "-v", f"{out}:/workspace/results"]
    status, output = host.finish(host.start(*mounts, arguments=train_flags(output="results/deep/run")))
    assert status == 0, output
    assert not host.siblings()
    assert "Weights go through files" in output
    run = out / "deep/run"
    reference = job(engine="transformers")["output_dir"]
    for step in (0, 2, 4):
        assert tiny.evaluation(run, step)["decoding"]["engine"] == "vllm"
        assert tiny.evaluation(run, step)["predictions"] == tiny.evaluation(reference, step)["predictions"]
    assert tiny.saved_weights(run / "best")
    assert "sft" in read_record(run)["versions"]
    assert owners(out) == {USER}


def test_make_train_runs_as_a_user_whom_the_image_does_not_know(host, workspace, tmp_path):
    (workspace / "scorer.py").write_text(
        f"import os, {SCORER_PACKAGE}\n"
        "def score(predictions, references):\n"
        "    return {'final': 0.5, 'uid': os.getuid(), 'token': len(os.environ['HF_TOKEN'])}\n"
    )
    chown_tree(workspace, USER)
    variables = {
        "DOCKER": shlex.join(docker_command(host.socket)),
        "IMAGE": TRAINER,
        "GPUS": "",
        "RUN_FLAGS": f"--user {USER}:{USER} -e HF_HUB_OFFLINE=1",
        "ARGS": shlex.join(train_flags("--score", "scorer.py:score", "--system", "It's $HOME.")),
    }
    command = ["make", "-f", ROOT / "Makefile", "train", *map("=".join, variables.items())]
    environment = os.environ | {"HF_TOKEN": "hf_not_real", "HF_HUB_CACHE": str(tmp_path / "models")}
    environment["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    (tmp_path / "cache/sft-kernels").mkdir(parents=True)  # make runs as root here, and the container does not.
    chown_tree(tmp_path / "cache", USER)
    made = subprocess.run(command, cwd=workspace, env=environment, capture_output=True, text=True)
    assert made.returncode == 0, made.stderr
    assert tiny.evaluation(workspace / "run", 4)["metrics"] == {"final": 0.5, "uid": USER, "token": 11}
    assert read_record(workspace / "run")["settings"]["system"] == "It's $HOME."
    assert "hf_not_real" not in made.stdout + made.stderr
    assert owners(workspace) == {USER}
    assert not host.siblings()


def test_sft_on_the_host_trains_with_a_sibling(host, job):
    result = job(vllm_image=MOCK_VLLM, swap="cold")
    assert sorted(result["metrics"]) == [0, 2, 4]
    assert not host.siblings()


def test_a_run_folder_outside_every_volume_is_refused_before_training(host, workspace):
    status, output = host.finish(host.start("-v", f"{workspace}:/workspace", arguments=train_flags(output="/srv/run")))
    assert status == 2
    assert "error: /srv/run is not on a volume" in output


def test_a_sibling_that_would_see_other_files_is_refused_before_training(host, workspace):
    """A tmpfs over the volume is missing from the container's list of mounts, so only the probe can notice."""
    (workspace / "run/.exchange").mkdir(parents=True)
    options = ["-v", f"{workspace}:/workspace", "--tmpfs", "/workspace/run"]
    status, output = host.finish(host.start(*options, arguments=train_flags()))
    assert status == 2
    assert "cannot share /workspace/run with the trainer (FileNotFoundError" in output
    assert "Starting vLLM" not in output


def test_doctor_reports_on_the_container_that_it_runs_in(host, workspace):
    options = ["-v", f"{workspace}:/workspace", "--memory", "1536m", "--hostname", "other", "--name", "patient"]
    status, output = host.finish(host.start(*options, arguments=["doctor", *train_flags()]))
    assert status == 0, output
    assert "sft runs in the container patient" in output
    assert "limited to 1.5 GiB" in output
    assert "shares files, locks and sockets in /workspace" in output
    assert {path.name for path in workspace.iterdir()} == {"tiny", "colours.json"}


@pytest.mark.parametrize(
    ("socket", "options", "remedy"),
    [(False, [], "-v /var/run/docker.sock:/var/run/docker.sock"), (True, ["--user", f"{USER}:{USER}"], "--group-add")],
)
def test_doctor_names_the_flag_that_gives_it_the_socket(host, socket, options, remedy):
    status, output = host.finish(host.start(*options, arguments=["doctor", "--engine", "docker"], socket=socket))
    assert status == 1
    assert remedy in output
