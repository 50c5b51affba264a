import os
import shutil
import signal
from contextlib import closing
from dataclasses import replace

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# In float32, vLLM's attention is a Triton kernel. With TF32 it would break near ties otherwise than transformers.
os.environ["TRITON_F32_DEFAULT"] = "ieee"


def pytest_configure(config):
    if "not gpu" in config.option.markexpr:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tiny models only lose by threads.


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_raises():
    """A shell starts a background job with SIGINT ignored, which sft respects and child processes inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    from tests.support import tiny

    folder = tmp_path_factory.mktemp("models") / "tiny"
    tiny.model().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def mock_vllm(tmp_path, monkeypatch):
    """Puts the mock on PATH as `vllm`."""
    from tests.support.mock_control import MockControl

    control = MockControl(tmp_path / "mock")
    monkeypatch.setenv("PATH", f"{control.folder}{os.pathsep}{os.environ['PATH']}")
    return control


@pytest.fixture
def standalone(mock_vllm):
    """Puts the mock that reads its own weights on PATH as `vllm`."""
    script = mock_vllm.folder / "vllm"
    script.write_text(script.read_text().replace("/mock_vllm.py", "/mock_standalone.py"))
    return mock_vllm


@pytest.fixture
def fake_docker(monkeypatch):
    from tests.support.fake_docker import FakeDocker

    with closing(FakeDocker()) as fake:
        monkeypatch.setenv("DOCKER_HOST", f"unix://{fake.socket}")
        yield fake


@pytest.fixture(params=["mock", pytest.param("real", marks=pytest.mark.vllm)])
def either_vllm(request):
    """Settings for a run on the mock, and for the same run on real vLLM."""
    if request.param == "mock":
        request.getfixturevalue("mock_vllm")
    else:
        assert shutil.which("vllm"), "these tests need a real `vllm` on PATH"
    return {"engine": "process", "vllm": "--enforce-eager"}


@pytest.fixture
def job(model_dir, tmp_path):
    """Runs a few seconds' training on the tiny model. Returns the result of `train_and_evaluate`."""
    import sft
    from tests.support import tiny

    def run(score=None, name="run", **settings):
        defaults = {"max_steps": 4, "eval_steps": 2, "learning_rate": 3e-3, "max_new_tokens": 8}
        dataset = settings.pop("dataset", None) or tiny.write_dataset(tmp_path / "colours.json")
        model = settings.pop("model", model_dir)
        res_key = settings.pop("res_key", "res")
        return sft.train_and_evaluate(model, dataset, score, res_key, output_dir=tmp_path / name, **defaults | settings)

    return run


@pytest.fixture
def fake_engine(mock_vllm, monkeypatch):
    """Stands in for any vLLM that a run would start. The mock is on PATH only so that one is found."""
    from tests.support.fake_engine import FakeEngine, use_in_runs

    return use_in_runs(FakeEngine(), monkeypatch)


@pytest.fixture
def room_to_stay_awake(monkeypatch):
    """Plan as for a GPU that has room for the engine beside a step."""
    from sft.sampling.plan import StayAwake, plan_swap

    def plan(*arguments):
        return replace(plan_swap(*arguments), stay_awake=StayAwake(training_bytes=100, sync_bytes=10))

    monkeypatch.setattr("sft.training.plan.plan_swap", plan)


@pytest.fixture(scope="session")
def steady_model(tmp_path_factory):
    """Without dropout, so that it takes the packed step, and ranks agree."""
    from tests.support import tiny

    folder = tmp_path_factory.mktemp("models") / "steady"
    tiny.model(attention_dropout=0.0).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder
