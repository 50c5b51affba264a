"""The memory plan against vLLM's own allocator, and against each family's vision tower on its processor's output."""

import pytest
import torch
from PIL import Image
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from sft.data.vision import load_processor
from sft.model.activations import Activations
from sft.model.kv_cache import KvCache
from tests.support.families import FAMILIES, VISION_FAMILIES, family_config, family_model, save_family
from tests.support.published import PUBLISHED, on_meta, published_config
from tests.support.saved_tensors import saved_bytes

pytestmark = pytest.mark.families


@pytest.mark.parametrize(("block_size", "length"), [(16, 1024), (128, 32_768)])
@pytest.mark.parametrize("name", [*PUBLISHED, *FAMILIES])
def test_vllm_holds_the_sequences_that_were_planned_and_not_many_more(tmp_path, monkeypatch, name, block_size, length):
    from tests.support.vllm_classes import vllm_kv_cache

    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    config = published_config(name) if name in PUBLISHED else family_config(name)
    classes = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if hasattr(config, "vision_config") else MODEL_FOR_CAUSAL_LM_MAPPING
    config.architectures = [classes[type(config)].__name__]
    config.save_pretrained(tmp_path)
    ours = KvCache.of(config, 2)
    least = ours.least(length, 8192)
    flags = {"max_model_len": length, "block_size": block_size, "max_num_batched_tokens": 8192}
    cache, longest_sequences = vllm_kv_cache(tmp_path, least, **flags)
    assert 1 <= longest_sequences < (1.15 if length > 1024 else 2)
    assert (ours.max_sequences(least) or 0) <= cache.num_blocks
    assert cache.kv_cache_groups[-1].kv_cache_spec.block_size <= max(256, ours.min_batched_tokens)
    assert cache.has_mamba_layers == (ours.max_sequences(least) is not None)


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_the_trial_of_a_tower_counts_what_it_saves_on_real_images(tmp_path, name):
    model = family_model(name)
    processor = load_processor(str(save_family(name, tmp_path)), None, model.config)
    text = processor.tokenizer.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}], tokenize=False)

    def inputs(rows):
        images = [[Image.new("RGB", (300, 200))]] * rows
        return processor(text=[text] * rows, images=images, add_special_tokens=False, return_tensors="pt")

    meta = on_meta(model.config, torch.float32)
    tower, by_formula = (Activations.of(meta, is_trained, 0, inputs).tower for is_trained in (True, False))
    assert tower != by_formula
    in_tower = []
    with saved_bytes(model) as sizes:
        model.get_decoder().register_forward_pre_hook(lambda *_: in_tower.append(sum(sizes.values())))
        model(**inputs(3).to(torch.float32))
    assert tower.saved.at(3, 3) == pytest.approx(in_tower[0], rel=0.1)
