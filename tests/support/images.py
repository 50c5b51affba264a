"""The real trainer image, built without a registry, and a stand-in for vLLM's image."""

import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
BASE, TRAINER, MOCK_VLLM = "sft-test-base", "sft-test-trainer", "sft-test-vllm"
SCORER_PACKAGE = "humanize"
_SYSTEM_PACKAGES = "ca-certificates,g++,gcc,libc6-dev,python3-dev,python3-venv"
_MOCK = """#!/bin/sh
export MOCK_FOLDER=$(mktemp -d)
[ -z "$VLLM_MOCK_FAULT" ] || echo 1 > "$MOCK_FOLDER/fault-$VLLM_MOCK_FAULT"
exec python /mock/mock_vllm.py "$@"
"""


def docker_command(socket):
    return [*shlex.split(os.environ.get("DOCKER", "docker")), "--host", f"unix://{socket}"]


def build_base(socket, scratch):
    """Debian, with what apt would add and with a package index at /wheels: the Docker daemon has no network."""
    root = scratch / "root"
    debootstrap = ["debootstrap", "--variant=minbase", f"--include={_SYSTEM_PACKAGES}", "bookworm", root]
    subprocess.run(debootstrap, check=True, stdout=subprocess.DEVNULL)
    (root / "etc/apt/sources.list").write_text("")
    shutil.rmtree(root / "var/cache/apt/archives")
    _write_index(root / "wheels")
    with subprocess.Popen(["tar", "-C", root, "-c", "."], stdout=subprocess.PIPE) as archive:
        path = "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        subprocess.run([*docker_command(socket), "import", "-c", path, "-", BASE], stdin=archive.stdout, check=True)
    shutil.rmtree(root)


def build_trainer(socket, checkout=ROOT, image=TRAINER, packages=SCORER_PACKAGE, **more):
    arguments = {"BASE_IMAGE": BASE, "SCORER_PACKAGES": packages, **more}
    arguments |= dict.fromkeys(["PACKAGE_INDEX", "TORCH_INDEX"], "file:///wheels")
    flags = shlex.join(["--progress=plain", *(f"--build-arg={name}={value}" for name, value in arguments.items())])
    variables = [f"DOCKER={shlex.join(docker_command(socket))}", f"IMAGE={image}", f"BUILD_FLAGS={flags}"]
    return subprocess.run(["make", "build-amd64", *variables], cwd=checkout, capture_output=True, text=True)


def build_mock_vllm(socket, scratch):
    for module in Path(__file__).parent.glob("mock_*.py"):
        shutil.copy(module, scratch)
    (scratch / "vllm").write_text(_MOCK)
    (scratch / "vllm").chmod(0o755)
    # Like the stock image, it has an entry point of its own and no sft.
    (scratch / "Dockerfile").write_text(
        f'FROM {TRAINER}\nRUN rm -r /opt/sft\nCOPY . /mock/\nENV PATH=/mock:$PATH\nENTRYPOINT ["vllm", "serve"]\n'
    )
    subprocess.run([*docker_command(socket), "build", "--quiet", "--tag", MOCK_VLLM, scratch], check=True)


def _write_index(folder):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = [*project["project"]["dependencies"], *project["build-system"]["requires"], SCORER_PACKAGE]
    lock = ROOT / "locks/image-amd64-cu126.txt"
    options = ["--quiet", "--python-version=3.11", "--only-binary=:all:", "-c", lock]
    # rouge-score is published only as source.
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, "rouge-score"], check=True)
    options += ["--find-links", folder]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, "--dest", folder, *wanted], check=True)
    for wheel in list(folder.glob("*.whl")):
        page = folder / wheel.name.partition("-")[0].lower().replace("_", "-").replace(".", "-") / "index.html"
        page.parent.mkdir()
        page.write_text(f'<!DOCTYPE html><a href="../{wheel.name}">{wheel.name}</a>')
