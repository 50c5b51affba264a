"""The flags that depend on the model."""

import pytest
from transformers import Gemma3Config, GPT2Config, LlamaConfig, Qwen3Config

from sft.engine.flags import EngineSize, rope_flags

SIZE = EngineSize(1024, 128, 8192, 1 << 28, 0.5)
LONG = {"max_position_embeddings": 131_072}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 32_768}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}


@pytest.mark.parametrize("config", [Qwen3Config(**LONG), LlamaConfig(**LONG, rope_parameters=LLAMA3)])
def test_vllm_keeps_ropes_angles_only_for_the_positions_that_it_can_reach(config):
    assert rope_flags(config, SIZE) == ("--hf-overrides", '{"max_position_embeddings": 8192}')


@pytest.mark.parametrize(
    "config",
    [
        Qwen3Config(max_position_embeddings=4096),
        Qwen3Config(**LONG, rope_parameters={"rope_type": "yarn", **SCALED}),
        LlamaConfig(**LONG, rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
        GPT2Config(n_positions=131_072),
        Gemma3Config(),
    ],
    ids=["short", "yarn", "dynamic", "learned", "nested"],
)
def test_a_context_that_may_change_the_answers_is_left_as_it_is(config):
    assert rope_flags(config, SIZE) == ()
