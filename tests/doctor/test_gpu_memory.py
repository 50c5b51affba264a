import pytest

from sft.doctor.gpu_memory import check_gpu_memory


@pytest.mark.parametrize(
    ("driver", "cached_gib", "level", "expected"),
    [
        ((12, 8), 0, "ok", "0.0 MiB are there"),
        ((12, 8), 20, "warning", "20.0 GiB are there"),
        ((12, 4), 0, "warning", "R550"),
    ],
)
def test_only_the_file_cache_in_a_gh200s_gpu_memory_counts(tmp_path, driver, cached_gib, level, expected):
    for number, (cpus, gib) in enumerate([("0-71", 100), ("", cached_gib), ("", 0)]):
        node = tmp_path / f"sys/devices/system/node/node{number}"
        node.mkdir(parents=True)
        (node / "cpulist").write_text(f"{cpus}\n")
        (node / "meminfo").write_text(f"Node {number} MemFree:   512 kB\nNode {number} FilePages:   {gib << 20} kB\n")
    (result,) = check_gpu_memory("NVIDIA GH200 480GB", driver, True, tmp_path)
    assert result.level == level and expected in result.text
    assert ("drop_caches" in result.text) == (level == "warning")


def test_a_dgx_spark_is_told_not_to_put_vllm_to_sleep():
    (sleeping,), (cold,) = (check_gpu_memory("NVIDIA GB10", (13, 0), sleeps) for sleeps in (True, False))
    assert (sleeping.level, cold.level) == ("warning", "ok")
    assert "--swap cold" in sleeping.text and "offloading frees nothing" in cold.text


@pytest.mark.parametrize("name", ["NVIDIA H200", "NVIDIA B200"])
def test_other_gpus_have_their_memory_to_themselves(name):
    assert not list(check_gpu_memory(name, (12, 4), True))
