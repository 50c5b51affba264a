"""Dockerfile.amd64, built on a stand-in for its base image and package indexes."""

import os
import shutil
import subprocess

import pytest

from tests.support.images import ROOT, TRAINER, build_trainer, docker_command

pytestmark = pytest.mark.docker


def test_a_change_of_code_keeps_the_dependencies_layer(host, tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".git", ".venv*", "runs", ".*_cache"))
    (checkout / "sft/changed.py").touch()
    build = build_trainer(host.socket, checkout, image="sft-test-changed")
    assert build.returncode == 0, build.stderr
    before, after = (host.api.inspect_image(name)["RootFS"]["Layers"] for name in (TRAINER, "sft-test-changed"))
    assert before != after
    assert "Installing collected packages: torch" not in build.stderr
    assert "Installing collected packages: sft" in build.stderr
    assert before[:-3] == after[:-3]  # After the dependencies come the code, the home and the working folder.


def test_a_scorers_package_cannot_change_what_the_lock_pins(host):
    build = build_trainer(host.socket, image="sft-test-conflict", packages="numpy<2")
    assert build.returncode != 0
    assert "(constraint) numpy==" in build.stderr


def test_one_argument_picks_the_lock_and_the_library_for_blackwell(host):
    build = build_trainer(host.socket, image="sft-test-cu130", CUDA="cu130")
    assert build.returncode == 0, build.stderr
    assert "locks/image-amd64-cu130.txt" in build.stderr and "-cu126.txt" not in build.stderr


def test_any_user_can_compile_in_the_image_and_the_kernels_outlive_it(host, tmp_path):
    """Inductor's C++ needs what Triton's C does: a compiler and Python's headers."""
    tmp_path.chmod(0o777)
    script = "import torch; print(torch.compile(lambda x: x * x + 1)(torch.tensor([3.0])))"
    options = ["--rm", "--user", f"{os.geteuid() + 1234}", "-v", f"{tmp_path}:/root/.cache/sft-kernels"]
    command = [*docker_command(host.socket), "run", *options, "--entrypoint", "python", TRAINER, "-c", script]
    compiled = subprocess.run(command, capture_output=True, text=True)
    assert "tensor([10.])" in compiled.stdout, compiled.stderr
    assert list(tmp_path.glob("inductor/**/*.so"))


def test_an_image_that_cannot_be_pulled_is_one_line(host, job):
    """The daemon has no network, so this fails before any request leaves it."""
    with pytest.raises(ValueError, match=r"Cannot pull 127\.0\.0\.1:9/absent:1 .*docker load"):
        job(vllm_image="127.0.0.1:9/absent:1")
