from types import SimpleNamespace

import pytest

from sft.doctor.hardware import (
    Requirement,
    check_bitsandbytes,
    check_cache,
    check_capability,
    check_disk,
    check_ram,
    explain_missing_gpu,
)
from sft.sampling.host_memory import memory_limit

KERNELS = ["sm_70", "sm_80", "sm_90"]
MIB = 1 << 20


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("driver", "torch_cuda", "required", "level", "expected"),
    [
        (None, None, True, "ok", "on the CPU"),
        (None, (12, 6), True, "warning", "--gpus all"),
        ((12, 6), None, True, "warning", "install a CUDA build"),
        ((12, 6), (13, 0), True, "failure", "a torch built for CUDA 12"),
        ((12, 6), (13, 0), False, "warning", "too old"),
        ((12, 2), (12, 6), True, "warning", "nvidia-smi"),
    ],
)
def test_a_gpu_that_torch_cannot_see_is_explained(driver, torch_cuda, required, level, expected):
    result = explain_missing_gpu(driver, torch_cuda, required)
    assert result.level == level and expected in result.text


@pytest.mark.parametrize(
    ("capability", "kernels", "level", "expected"),
    [
        ((9, 0), KERNELS, "ok", "use bf16"),
        ((8, 9), KERNELS, "ok", "use bf16"),
        ((7, 5), KERNELS, "warning", "use float32"),
        ((6, 1), KERNELS, "failure", "TORCH_INDEX"),
        ((12, 0), KERNELS, "failure", "CUDA=cu130"),
        ((12, 0), ["sm_90a", "compute_100"], "ok", "use bf16"),
    ],
)
def test_the_capability_decides_the_dtype_and_needs_kernels(capability, kernels, level, expected):
    result = check_capability("A GPU", capability, kernels)
    assert result.level == level and expected in result.text


def test_a_step_that_changes_nothing_is_a_failure(monkeypatch):
    assert check_bitsandbytes("cpu", in_subprocess=False).level == "ok"
    monkeypatch.setattr("bitsandbytes.optim.adamw.AdamW8bit.step", lambda self: None)
    assert "should give -0.125 gave 0" in check_bitsandbytes("cpu", in_subprocess=False).text


def test_bitsandbytes_exiting_the_process_is_reported_as_a_failure(tmp_path, monkeypatch):
    (tmp_path / "bitsandbytes.py").write_text(
        "import os\nos.write(2, b'Error invalid device function at line 1 in file ops.cu\\n')\nos._exit(1)\n"
    )
    (tmp_path / "torch.py").touch()  # The probe exits before it uses torch, which is slow to import.
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = check_bitsandbytes("cpu", in_subprocess=True)
    assert result.level == "failure" and "invalid device function" in result.text


@pytest.mark.parametrize(
    ("cgroup", "files", "limit"),
    [
        ("0::/", {"memory.max": 100}, 100),
        ("0::/", {"memory.max": "max"}, None),
        ("0::/job/step", {"job/memory.max": 100, "job/step/memory.max": 200}, 100),
        ("5:cpu:/docker/a\n4:memory:/docker/a\n0::/", {"memory/memory.limit_in_bytes": 100}, 100),
    ],
)
def test_the_memory_limit_is_the_lowest_cgroup_limit(tmp_path, cgroup, files, limit):
    write(tmp_path / "sys/fs/cgroup", files)
    assert memory_limit(write(tmp_path, {"proc/self/cgroup": cgroup})) == limit


@pytest.mark.parametrize(("minimum", "peak", "level"), [(10, 50, "ok"), (10, 150, "warning"), (120, 150, "failure")])
def test_needs_are_compared_with_the_containers_ram_and_the_free_disk(tmp_path, monkeypatch, minimum, peak, level):
    write(tmp_path, {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": 100 * MIB})
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=100 * MIB))
    need = Requirement(minimum * MIB, peak * MIB)
    assert check_ram(need, tmp_path).level == check_disk(tmp_path / "not/yet", need).level == level


def test_a_resumed_run_may_reuse_the_space_of_its_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=100))
    write(tmp_path, {"checkpoint-5/optimizer.pt": "x" * 100})
    assert check_disk(tmp_path, Requirement(150, 200)).level == "ok"


def test_the_model_cache_needs_space_only_for_missing_files(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=100))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    write(tmp_path, {"models--owner--cached/blobs/weights": "x" * 1000})
    assert check_cache("owner/cached", 1000).level == "ok"
    assert check_cache("owner/new", 1000).level == "warning"
