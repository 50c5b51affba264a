"""Each family's weight stream, through our worker extension, into vLLM's own model class."""

import json

import pytest
import torch
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import save_file

from sft.data.chat.renderer import Renderer
from sft.engine.transport import checksum_of
from sft.engine.worker import worker as extension
from sft.model.info import load_model_info
from sft.model.load import load_model
from sft.model.new_adapter import add_adapter
from sft.model.save import save_config_and_tokenizer, save_weights
from sft.model.weights import weight_stream
from sft.settings import ModelSettings, RecipeSettings
from tests.support.families import FAMILIES, family_model, save_family

pytestmark = pytest.mark.families


@pytest.fixture(scope="module")
def vllm_worker():
    from tests.support.vllm_classes import vllm_worker

    return vllm_worker


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """There the extension writes into the parameters. On a CPU it takes vLLM's layerwise reload."""
    is_repacked = extension._is_repacked
    monkeypatch.setattr(extension, "_is_repacked", lambda module, _: is_repacked(module, torch.device("cuda")))


def load(folder):
    info = load_model_info(ModelSettings(model=str(folder)))
    return load_model(info, torch.bfloat16, False), Renderer(info.tokenizer)


def tensors_of(worker):
    model = worker.get_model()
    return dict([*model.named_parameters(), *model.named_buffers()])


def call(worker, action, **arguments):
    reply = extension.Extension.sft_call(worker, json.dumps({"do": action, **arguments}))
    assert not reply.get("error")
    return reply


def update(worker, buckets, scratch):
    """Returns the parameters that the extension says are unloaded."""
    buckets = list(buckets)
    call(worker, "begin")
    for number, bucket in enumerate(buckets):
        path = scratch / f"{number}.bucket"
        save_file({name: tensor.contiguous() for name, tensor in bucket.items()}, path)
        call(worker, "take", parcel={"file": str(path)})
        path.unlink()
    reply = call(worker, "finish")
    assert reply["checksum"] == checksum_of(buckets)
    return reply["unloaded"]


def differing(found, expected):
    assert found.keys() == expected.keys()
    return [name for name in expected if not torch.equal(found[name], expected[name])]


def with_adapter(family, model):
    """`model` with an adapter that has learned something, and another such model that PEFT has merged."""
    settings = RecipeSettings(lora=4)
    adapted, reference = add_adapter(model, settings), add_adapter(family_model(family, torch.bfloat16), settings)
    # The product of these is exact in bf16, so that any way of merging gives the same bits.
    adapter = {name: torch.randint_like(t, -2, 3) / 16 for name, t in get_peft_model_state_dict(adapted).items()}
    for each in (adapted, reference):
        set_peft_model_state_dict(each, dict(adapter))
    return adapted, reference.merge_and_unload()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_stream_and_best_give_vllm_the_tensors_of_an_ordinary_load(family, vllm_worker, tmp_path, request):
    def ordinary_load(folder):
        with vllm_worker(folder, "auto") as worker:
            return tensors_of(worker)

    other = save_family(family, tmp_path / "other", family_model(family, torch.bfloat16, seed=1))
    model, renderer = load(save_family(family, tmp_path / "base"))
    save_config_and_tokenizer(model, renderer, tmp_path / "engine")
    adapted, merged = with_adapter(family, model)
    cases = {
        "all weights": (load(other)[0], ordinary_load(other)),
        "LoRA": (adapted, ordinary_load(save_family(family, tmp_path / "merged", merged))),
    }
    assert differing(cases["LoRA"][1], ordinary_load(tmp_path / "base"))

    def check_updates(bucket_bytes):
        with vllm_worker(tmp_path / "engine", "dummy") as worker:
            addresses = {name: tensor.data_ptr() for name, tensor in tensors_of(worker).items()}
            for case, (trained, expected) in cases.items():
                assert update(worker, weight_stream(trained, bucket_bytes), tmp_path) == [], case
                assert differing(tensors_of(worker), expected) == [], case
            # CUDA graphs would go on reading the old addresses.
            assert {name: tensor.data_ptr() for name, tensor in tensors_of(worker).items()} == addresses

    if family != "gpt_oss":
        check_updates(bucket_bytes=200_000)
    request.getfixturevalue("as_on_a_gpu")
    check_updates(bucket_bytes=1)

    for case, (trained, expected) in cases.items():
        save_config_and_tokenizer(trained, renderer, tmp_path / case)
        save_weights(weight_stream(trained, 500_000), tmp_path / case)
        assert differing(ordinary_load(tmp_path / case), expected) == [], case


def test_gpt_oss_is_refused_where_vllm_would_lose_its_experts(vllm_worker, tmp_path):
    """Its class writes them past the layerwise reload, which a GPU takes only for another MoE backend than Triton."""
    folder = save_family("gpt_oss", tmp_path / "base")
    with vllm_worker(folder, "dummy") as worker:
        assert any("w13_weight" in name for name in update(worker, weight_stream(load(folder)[0]), tmp_path))


@pytest.mark.parametrize("layerwise", [False, True])
@pytest.mark.parametrize(("missing", "reported"), [("1.mlp.experts.2.up_proj", "experts"), ("k_proj", "qkv_proj")])
def test_a_missing_part_of_a_fused_parameter_is_noticed(missing, reported, layerwise, vllm_worker, tmp_path, request):
    if not layerwise:
        request.getfixturevalue("as_on_a_gpu")
    folder = save_family("qwen3_moe", tmp_path / "base")
    (bucket,) = weight_stream(load(folder)[0])
    with vllm_worker(folder, "dummy") as worker:
        unloaded = update(worker, [{name: t for name, t in bucket.items() if missing not in name}], tmp_path)
    assert unloaded
    assert all(reported in name for name in unloaded)


def test_a_mistral_model_keeps_its_chat_template_beside_mistral_common(tmp_path):
    """vLLM installs that package, and transformers then prefers `tekken.json`, which published models also have."""
    folder = save_family("mistral3", tmp_path / "base")
    (folder / "tekken.json").write_text("{}")
    assert "[IMG]" in load_model_info(ModelSettings(model=str(folder))).tokenizer.chat_template
