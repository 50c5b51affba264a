"""The make targets and the build's own check, with a `docker` that only repeats its arguments."""

import os
import platform
import subprocess
import sys

import pytest

from tests.support.images import ROOT


@pytest.fixture
def make(tmp_path, fake_docker):
    """Returns what make printed, and the arguments that `docker` or `sudo` was given."""
    for name in ("docker", "sudo"):
        (tmp_path / name).write_text(f"#!/bin/sh\nprintf '%s\\n' {name} \"$@\" >> '{tmp_path}/argv'\n")
        (tmp_path / name).chmod(0o755)
    (work := tmp_path / "my work").mkdir()
    environment = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "DOCKER_HOST": os.environ["DOCKER_HOST"],
        "HF_TOKEN": "hf_not_real",
    }

    def run(*arguments):
        command = ["make", "-f", ROOT / "Makefile", *arguments]
        result = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True, check=True)
        return result.stdout, (tmp_path / "argv").read_text().splitlines()

    return run


def test_train_prints_and_runs_the_docker_line(make, fake_docker, tmp_path):
    printed, argv = make("train", "ARGS=--system 'Costs $5, or $(shell touch made).'")
    pairs = set(zip(argv, argv[1:], strict=False))  # noqa: RUF007
    assert {
        ("--gpus", "all"),
        ("--ipc", "host"),
        ("--stop-timeout", "300"),
        ("--user", f"{os.geteuid()}:{os.getegid()}"),
        ("--group-add", str(fake_docker.socket.stat().st_gid)),
        ("-e", "HF_TOKEN"),
        ("-v", f"{fake_docker.socket}:/var/run/docker.sock"),
        ("-v", f"{tmp_path}/my work:/workspace"),
        ("-v", f"{tmp_path}/.cache/huggingface/hub:/models"),
        ("-v", f"{tmp_path}/.cache/sft-kernels:/root/.cache/sft-kernels"),
    } <= pairs
    assert argv[-3:] == ["sft-trainer", "--system", "Costs $5, or $(shell touch made)."]
    assert printed.startswith("docker run --rm") and "hf_not_real" not in printed
    assert not list((tmp_path / "my work").iterdir())


def test_under_sudo_the_tokens_still_arrive(make):
    _, argv = make("train", "DOCKER=sudo docker")
    assert argv[:4] == ["sudo", "--preserve-env=HF_TOKEN,WANDB_API_KEY,SFT_API_KEY,JUDGE_API_KEY", "docker", "run"]


def test_the_manifest_joins_the_two_images_that_were_built(make):
    _, argv = make("build-amd64", "build-arm64", "manifest", "IMAGE=example/sft")
    commands = " ".join(argv)
    for architecture in ("amd64", "arm64"):
        assert f"linux/{architecture} --file Dockerfile.{architecture} --tag example/sft:{architecture}" in commands
        assert f"push example/sft:{architecture}" in commands
    assert commands.endswith("create --tag example/sft:latest example/sft:amd64 example/sft:arm64")


def test_the_arm64_dockerfile_only_adds_to_the_amd64_one():
    amd64, arm64 = ((ROOT / f"Dockerfile.{name}").read_text() for name in ("amd64", "arm64"))
    rest = iter(arm64.replace("arm64", "amd64").replace("aarch64 built", "x86_64").splitlines()[1:])
    assert [line for line in amd64.splitlines()[1:] if line not in rest] == []


@pytest.mark.skipif(platform.machine() not in ("x86_64", "aarch64"), reason="there is no image for this machine")
def test_a_build_fails_without_the_cuda_library_for_its_machine(tmp_path):
    own, other = (62, 183) if platform.machine() == "x86_64" else (183, 62)
    for folder in ("bitsandbytes", "built"):
        (tmp_path / folder).mkdir()
    (tmp_path / "bitsandbytes/__init__.py").touch()

    def check(folder=None, elf_machine=None, cuda="cu126"):
        if folder:
            header = b"\x7fELF" + bytes(14) + elf_machine.to_bytes(2, "little")
            (tmp_path / folder / "libbitsandbytes_cuda126.so").write_bytes(header)
        command = [sys.executable, ROOT / "image/check_bitsandbytes.py", cuda, platform.machine(), tmp_path / "built"]
        checked = subprocess.run(command, env=os.environ | {"PYTHONPATH": tmp_path}, capture_output=True, text=True)
        return checked.stderr if checked.returncode else None

    assert "is missing" in check()
    assert "is not a library for" in check("bitsandbytes", other)
    assert check("built", own) is None
    assert "cuda130.so is missing" in check(cuda="cu130")


@pytest.mark.parametrize("architecture", ["amd64", "arm64"])
def test_the_two_builds_of_an_image_differ_only_in_their_cuda_packages(architecture):
    old, new = ((ROOT / f"locks/image-{architecture}-{cuda}.txt").read_text() for cuda in ("cu126", "cu130"))
    differing = set(old.splitlines()) ^ set(new.splitlines())
    assert "cuda-toolkit==13.0." in new
    assert [pin for pin in differing if not pin.startswith(("#", "nvidia-", "cuda-"))] == []
