"""When vLLM compiles, and that a second run finds what the first compiled."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from sft.distributed.context import Distributed
from sft.engine.factory import open_engine
from sft.engine.flags import MANY_TOKENS, EngineSize, serve_flags
from sft.engine.launch.compile_cache import stable_config_folder
from sft.engine.launch.process import ProcessLauncher
from sft.engine.launch.server import ServerSpec
from sft.engine.types import EngineSpec
from sft.sampling.factory import engine_spec
from sft.sampling.plan import SwapPlan, Workload
from sft.settings import EngineSettings
from tests.support import tiny
from tests.support.engines import write_config

SIZE = EngineSize(512, 128, 2048, 1 << 28, 0.05)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Returns the words after `vllm serve`, and the value that turns FlashInfer's sampler on."""
    (tmp_path / "vllm").write_text('#!/bin/sh\nshift; printf "%s\\n" "$@" "$VLLM_USE_FLASHINFER_SAMPLER"\n')
    (tmp_path / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def run(shared_dir):
        child = ProcessLauncher().start(ServerSpec(shared_dir, [], shared_dir / "log", [], shares_compile_cache=True))
        assert child.ended(60) == 0
        child.stop()
        *words, sampler = (shared_dir / "log").read_text().splitlines()
        return words, sampler

    return run


def test_runs_of_one_model_give_vllm_one_path_and_their_own_tokenizers(launch, tmp_path):
    write_config(tmp_path / "first/model")
    for name, file in {"second": "chat_template.jinja", "other": "config.json"}.items():
        shutil.copytree(tmp_path / "first", tmp_path / name)
        (tmp_path / name / "model" / file).write_text(json.dumps({"is": "different"}))
    first, second, other = (launch(tmp_path / name)[0] for name in ("first", "second", "other"))
    assert first[0] == second[0] != other[0]
    assert second[1:3] == ["--tokenizer", str(tmp_path / "second/model")]
    assert sorted(path.name for path in Path(first[0]).iterdir()) == ["config.json", "generation_config.json"]
    assert Path(first[0]).is_relative_to(tmp_path / "assets")


@pytest.mark.parametrize("name", ["preprocessor_config.json", "modeling_own.py"])
def test_a_model_that_needs_more_than_its_config_keeps_its_own_path(tmp_path, name):
    write_config(tmp_path)
    (tmp_path / name).touch()
    assert stable_config_folder(tmp_path) is None


def test_flashinfers_sampler_is_off_unless_the_user_turns_it_on(launch, tmp_path, monkeypatch):
    write_config(tmp_path / "model")
    monkeypatch.delenv("VLLM_USE_FLASHINFER_SAMPLER", raising=False)
    assert launch(tmp_path)[1] == "0"
    monkeypatch.setenv("VLLM_USE_FLASHINFER_SAMPLER", "1")
    assert launch(tmp_path)[1] == "1"


@pytest.mark.parametrize(
    ("answer_tokens", "user", "compiles"),
    [(None, [], False), (MANY_TOKENS - 1, [], False), (MANY_TOKENS, [], True), (1, ["-O2"], True)],
)
def test_vllm_compiles_only_for_many_answers_or_if_asked(answer_tokens, user, compiles):
    swap, workloads = SwapPlan("park_nothing", "", SIZE), [Workload(512, 512, 1319, 336)]
    spec = engine_spec(tiny.model(), torch.float32, EngineSettings(), workloads, swap, answer_tokens=answer_tokens)
    assert ("-cc.mode=none" not in serve_flags(spec.size, "float32", False, user)) == compiles


@pytest.mark.parametrize(("max_num_seqs", "largest"), [(1, 1), (257, 257), (512, 512), (1319, 1319), (2048, 1536)])
def test_without_compiling_the_fullest_batch_has_a_cuda_graph(max_num_seqs, largest):
    flags = serve_flags(replace(SIZE, max_num_seqs=max_num_seqs, compiles=False), "float32", False, [])
    sizes = list(map(int, flags[flags.index("--cudagraph-capture-sizes") + 1 : flags.index("-cc.mode=none")]))
    assert sizes == sorted(set(sizes))
    assert max(size for size in sizes if size <= max_num_seqs) == largest
    assert {1, 256, 512} <= set(sizes)  # The user's --max-num-seqs may be higher than the plan's.


@pytest.mark.gpu
def test_a_run_in_another_folder_loads_what_the_first_compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    for name, kv_cache_bytes in {"first": 1 << 28, "second": 1 << 29}.items():
        size, folder = replace(SIZE, kv_cache_bytes=kv_cache_bytes), tmp_path / name
        spec = EngineSpec("tiny", torch.bfloat16, False, torch.device("cuda:0"), 512, size)
        with open_engine(spec, EngineSettings(), ProcessLauncher(), folder / "shared", folder, Distributed()) as engine:
            engine.start(write_config)
            engine.wait_until_ready()
        monkeypatch.setenv("VLLM_FORCE_AOT_LOAD", "1")  # A miss is then an error.
    assert "Directly load AOT compilation" in (tmp_path / "second/vllm.log").read_text()
