import copy
import json
import shutil
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    Gemma3Config,
    Gemma3TextConfig,
    GPT2Config,
    GPTNeoXConfig,
    LlamaConfig,
    MixtralConfig,
    Qwen3Config,
)

from sft.data.chat.renderer import Renderer
from sft.errors import InputError
from sft.model import save
from sft.model.info import load_model_info
from sft.model.load import load_checkpoint, load_model
from sft.model.lora import check_mergeable
from sft.model.weights import weight_stream
from sft.settings import ModelSettings
from tests.support import tiny

TOKENS = torch.arange(5, 25)[None]
KINDS = [LlamaConfig, Qwen3Config, MixtralConfig, GPTNeoXConfig]


def adapted(model, **options):
    model = get_peft_model(model, LoraConfig(r=4, **{"target_modules": "all-linear"} | options)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += parameter.requires_grad * 0.05 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_the_stream_is_what_save_pretrained_writes_in_bounded_buckets(kind, tmp_path):
    tiny.model(kind=kind, head_dim=32).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    for _ in range(2):  # The second pass uses what the first found out.
        buckets = list(weight_stream(model, 50_000))
        assert tiny.same_weights({k: v for bucket in buckets for k, v in bucket.items()}, tiny.saved_weights(tmp_path))
        assert all(len(bucket) == 1 or sum(t.nbytes for t in bucket.values()) <= 50_000 for bucket in buckets)


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_loads_whole_even_where_its_names_are_not_the_live_ones(kind, tmp_path):
    saved, live = (tiny.model(seed, kind, head_dim=32) for seed in (1, 2))
    saved.save_pretrained(tmp_path)
    load_checkpoint(live, tmp_path)
    assert tiny.same_weights(live.state_dict(), saved.state_dict())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (LlamaConfig, {}),
        (LlamaConfig, {"use_dora": True}),
        (LlamaConfig, {"modules_to_save": ["embed_tokens"]}),
        (LlamaConfig, {"target_modules": ["embed_tokens", "q_proj"]}),
        (LlamaConfig, {"trainable_token_indices": [5, 6]}),
        (MixtralConfig, {}),
        (GPT2Config, {}),
    ],
)
def test_a_merged_export_gives_the_live_logits_and_leaves_the_live_weights(kind, options, tmp_path):
    model = adapted(tiny.model(kind=kind), **options)
    before = copy.deepcopy(model.state_dict())
    save.save_config_and_tokenizer(model, Renderer(tiny.tokenizer()), tmp_path)
    save.save_weights(weight_stream(model, 100_000), tmp_path)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(reloaded(TOKENS).logits, model(TOKENS).logits, atol=1e-4, rtol=1e-4)
    assert tiny.same_weights(before, model.state_dict())


@pytest.fixture
def adapter(model_dir, tmp_path):
    model = adapted(AutoModelForCausalLM.from_pretrained(model_dir))
    model.save_pretrained(tmp_path / "adapter")
    return model, tmp_path / "adapter"


def test_an_adapter_given_as_the_model_is_merged_into_its_base(adapter):
    live, folder = adapter
    loaded = load_model(load_model_info(ModelSettings(model=folder)), torch.float32, False)
    torch.testing.assert_close(loaded(TOKENS).logits, live(TOKENS).logits, atol=1e-4, rtol=1e-4)
    assert all(parameter.requires_grad for parameter in loaded.parameters())


def test_an_adapter_whose_names_match_no_module_never_gets_the_base_models_score(adapter, job, tmp_path):
    _, folder = adapter
    path = folder / "adapter_model.safetensors"
    save_file({name.replace("layers", "blocks"): tensor for name, tensor in load_file(path).items()}, path)
    with pytest.raises(InputError, match=r"does not fit its base model.*blocks"):
        job(model=folder)
    assert not (tmp_path / "run/eval_steps").exists()


def test_merged_weights_are_freed_once_they_are_sent():
    model, sent = get_peft_model(tiny.model(), LoraConfig(r=2, target_modules="all-linear")), []
    for bucket in weight_stream(model, bucket_bytes=1):
        assert all(earlier() is None for earlier in sent)
        sent += [weakref.ref(tensor) for name, tensor in bucket.items() if name.endswith("proj.weight")]
    assert len(sent) == 7 * model.config.num_hidden_layers


def test_a_model_with_missing_weights_is_refused(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(InputError, match="lacks 9 of its weights"):
        load_model(load_model_info(ModelSettings(model=tmp_path)), torch.float32, False)


def test_a_trained_weight_that_no_adapter_checkpoint_would_hold_is_refused():
    model = adapted(tiny.model(), modules_to_save=["embed_tokens"], use_dora=True)
    check_mergeable(model)
    model.get_base_model().model.norm.requires_grad_(True)
    with pytest.raises(InputError, match="modules_to_save"):
        check_mergeable(model)


def test_a_vision_models_processor_goes_with_it(tmp_path):
    text = tiny.model(kind=Gemma3TextConfig).config
    image_processor = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    AutoModelForCausalLM.from_config(Gemma3Config(text_config=text, vision_config=image_processor)).save_pretrained(
        tmp_path
    )
    (tmp_path / "preprocessor_config.json").write_text("{}")
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    save.save_config_and_tokenizer(model, Renderer(tiny.tokenizer()), tmp_path / "out")
    assert (tmp_path / "out/preprocessor_config.json").exists()


def test_a_hub_model_is_known_by_its_commit_and_stays_at_it(model_dir, tmp_path, monkeypatch):
    repository, old, new = tmp_path / "models--owner--tiny", "a" * 40, "b" * 40
    for commit in (old, new):
        shutil.copytree(model_dir, repository / "snapshots" / commit)
    tiny.model(seed=9).save_pretrained(repository / "snapshots" / new)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(new)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    settings = ModelSettings(model="owner/tiny")
    assert load_model_info(settings).revision == new
    resumed = load_model_info(settings, revision=old)
    assert resumed.revision == old
    assert tiny.same_weights(load_model(resumed, torch.float32, False).state_dict(), tiny.model().state_dict())
