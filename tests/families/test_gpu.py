"""Each family on a GPU with real vLLM. Many of these can share one: `pytest -m gpu -n 12 -rP tests/families`."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from sft.distributed.context import Distributed
from sft.engine.client import _chat_options
from sft.engine.launch.process import ProcessLauncher
from sft.engine.launch.server import ServerSpec
from sft.engine.vllm import VllmServer
from sft.model.forward import last_logits
from sft.model.info import load_model_info
from sft.model.load import load_model, training_device, training_dtype
from sft.sampling import colocated
from sft.settings import ModelSettings, Settings, resolve
from sft.training.inputs import load_inputs, own_run
from sft.training.prepare import prepare_job
from sft.training.train import open_job_engine, train
from tests.support import tiny
from tests.support.families import CONTROLS, FAMILIES, save_family
from tests.support.family_runs import FULL, LORA, RECIPE, last_step_wins, write_rows

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("family", FAMILIES)]

TOLERANCE = 0.03
"""For the mean difference between two log-probabilities of a token. Rounding to bf16 gives up to about 0.015."""
SAMPLED_TOKENS = 48
NEVER_SAMPLED = range(len(CONTROLS) + 1)


def vllm_flags(family):
    """They need neither FlashInfer nor FlashAttention 4."""
    flags = ["--enforce-eager", "--kv-cache-memory-bytes", str(1 << 28)]
    flags += ["--worker-cls", "tests.support.shared_gpu.SharedGpuWorker"]
    if family.startswith("qwen3_5"):
        flags += ["--gdn-prefill-backend", "triton"]
    if family.startswith("gemma"):
        flags += ["--attention-backend", "TRITON_ATTN"]
    return flags


@pytest.fixture(autouse=True)
def vllm_can_import_the_tests(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)


@contextmanager
def printing_logs(folder):
    """The trainer's always, and the end of vLLM's after a failure."""
    try:
        yield
    except BaseException:
        for log in folder.glob("vllm.log"):
            print(*(line[:300] for line in log.read_text(errors="replace").splitlines()[-80:]), sep="\n")
        raise
    finally:
        for log in sorted(folder.glob("*/logs/train.log")):
            print(f"{log.parents[1].name}:\n{log.read_text()}")


def prepare(folder, name, **flags):
    flags |= RECIPE | {"model": folder / "base", "res_key": "res", "output_dir": folder / name}
    return prepare_job(load_inputs(resolve(Settings, flags), Distributed(), last_step_wins()), Distributed())


def sample(client, request):
    """Random tokens and vLLM's log-probabilities of them. A greedy answer would hide all but large faults."""
    body = {"model": client.model_name, "max_tokens": SAMPLED_TOKENS, "temperature": 1, "seed": request.number}
    body |= {"logit_bias": dict.fromkeys(NEVER_SAMPLED, -100), "return_token_ids": True}
    if request.multi_modal:
        route, body = "chat/completions", body | _chat_options(request.multi_modal) | {"logprobs": True}
    else:
        route, body = "completions", body | {"prompt": request.prompt_token_ids, "logprobs": 0}
    (choice,) = client.request("POST", f"/v1/{route}", json=body).json()["choices"]
    logprobs = choice["logprobs"].get("token_logprobs") or [token["logprob"] for token in choice["logprobs"]["content"]]
    return request, choice["token_ids"], logprobs


def difference(model, request, tokens, logprobs):
    inputs = torch.tensor([request.prompt_token_ids + tokens], device=model.device)
    logits = last_logits(model, inputs, len(tokens), [request.multi_modal])[0].float().cpu()
    logits[:, NEVER_SAMPLED] -= 100  # vLLM's log-probabilities are those that it sampled from.
    return (logits.log_softmax(-1)[range(len(tokens)), tokens] - torch.tensor(logprobs)).abs().mean().item()


def differences(model, samples):
    """For the rows with images and for those without, the mean."""
    kinds = {}
    for request, tokens, logprobs in samples:
        kind = kinds.setdefault("images" if request.multi_modal else "text", [])
        kind.append(difference(model, request, tokens, logprobs))
    return {name: round(sum(values) / len(values), 4) for name, values in kinds.items()}


def test_vllm_computes_what_the_trainer_does_at_every_swap(family, tmp_path, monkeypatch):
    save_family(family, tmp_path / "base")
    shared = {"engine": "process", "vllm": " ".join(vllm_flags(family))}
    # Granite's multipliers damp what an adapter changes.
    lora = LORA | ({"learning_rate": 1.5e-2} if family == "granite_hybrid" else {})
    jobs = [
        prepare(tmp_path, "full", dataset=write_rows(family, tmp_path), **FULL, **shared),
        prepare(tmp_path, "lora", dataset=write_rows(family, tmp_path, images=False), **lora, **shared),
    ]
    swaps, fresh, stale = [], [], []
    generate_all, check_logits = colocated.generate_all, colocated.check_logits

    def generate_and_sample(engine, requests):
        swaps.append([sample(engine.server.client, request) for request in jobs[0].eval_suite.requests])
        return generate_all(engine, requests)

    def compare_and_check(model, *arguments):
        fresh.append(differences(model, swaps[-1]))
        stale.append(differences(model, swaps[0]))
        print(f"{family}, swap {len(swaps)}: {fresh[-1]}; from the first swap: {stale[-1]}")
        return check_logits(model, *arguments)

    monkeypatch.setattr(colocated, "generate_all", generate_and_sample)
    monkeypatch.setattr(colocated, "check_logits", compare_and_check)
    dist = Distributed()
    with printing_logs(tmp_path), open_job_engine(jobs[0], tmp_path / "engine", tmp_path, dist) as engine:
        for job in jobs:
            with own_run(job.inputs, 0, dist):
                train(job, engine, dist)
            run = job.inputs.run.path
            assert "Trying again" not in (run / "logs/train.log").read_text()
            assert tiny.evaluation(run, 2)["metrics"]["final"] == 1
            assert tiny.saved_weights(run / "best")
        assert len(fresh) == 6
        assert all(value < TOLERANCE for swap in fresh for value in swap.values()), fresh
        assert min(stale[2]["text"], stale[5]["text"]) > TOLERANCE, "training changed too little to be noticed"


def test_vllm_serve_loads_best_and_computes_what_transformers_does(family, tmp_path):
    save_family(family, tmp_path / "base")
    options = LORA | {"engine": "transformers", "fast_step": False}
    job, dist = prepare(tmp_path, "lora", dataset=write_rows(family, tmp_path), **options), Distributed()
    with printing_logs(tmp_path):
        with own_run(job.inputs, 0, dist):
            train(job, None, dist)
        best = shutil.copytree(job.inputs.run.best, tmp_path / "engine/model")
        flags = [*vllm_flags(family), "--served-model-name", "sft", "--max-model-len", "1024", "--max-num-seqs", "8"]
        flags += ["--gpu-memory-utilization", "0.03", "--logprobs-mode", "processed_logprobs"]
        spec = ServerSpec(best.parent, flags, tmp_path / "vllm.log", [0], controlled=False)
        server = VllmServer(ProcessLauncher(), spec, stall_timeout=300)
        try:
            server.wait_until_ready()
            samples = [sample(server.client, request) for request in job.eval_suite.requests]
        finally:
            server.stop()
        model = load_model(load_model_info(ModelSettings(model=str(best))), training_dtype(), False)
        found = differences(model.to(training_device()), samples)
        print(f"{family}, best/: {found}")
        assert all(value < TOLERANCE for value in found.values())
