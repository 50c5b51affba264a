import pytest
from transformers import LlamaConfig

from sft.engine.gpus import choose_tp_size, first_gpus, max_num_seqs_flags, replica_gpus
from sft.errors import InputError
from tests.support.published import published_config

GB = 10**9


def config(heads=64, key_heads=8):
    return LlamaConfig(num_attention_heads=heads, num_key_value_heads=key_heads, hidden_size=heads * 8)


@pytest.mark.parametrize(
    ("gpus", "model", "weights", "memory", "size"),
    [
        (8, config(), 16, 85 * GB, 1),
        (8, config(), 141, 85 * GB, 4),
        (8, config(), 141, 150 * GB, 2),
        (6, config(48, 6), 141, 85 * GB, 3),
        (6, config(48, 8), 141, 85 * GB, 2),
        (8, config(32, 2), 300, 85 * GB, 8),
        (8, config(), 141, None, 1),
    ],
)
def test_the_default_is_the_fewest_gpus_that_hold_the_model_and_divide_its_heads(gpus, model, weights, memory, size):
    assert choose_tp_size(None, gpus, model, weights * GB, memory) == size


@pytest.mark.parametrize(
    ("wanted", "gpus", "model", "message"),
    [(2, 1, config(), "does not divide --gpus 1"), (3, 4, config(), "use 1 or 2 or 4"), (2, 6, config(9, 3), "1 or 3")],
)
def test_a_split_that_cannot_work_is_refused(wanted, gpus, model, message):
    with pytest.raises(InputError, match=message):
        choose_tp_size(wanted, gpus, model, GB, 85 * GB)


def test_replicas_get_neighbouring_gpus_and_no_more_than_there_are(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 5)
    assert [list(own) for own in replica_gpus(first_gpus(4), 4, 2)] == [[0, 1], [2, 3]]
    with pytest.raises(InputError, match="more than the 5 visible"):
        first_gpus(6)


@pytest.mark.parametrize(
    ("name", "weights", "tp_size", "memory", "least", "most"),
    [
        ("qwen3.5-27b", 52, 1, 80, 32, 128),  # Its 20 GiB hold 418 blocks, where vLLM would want 1,024.
        ("qwen3.5-27b", 52, 2, 80, 256, 512),
        ("qwen3.5-4b", 9, 1, 40, 256, 256),
        ("lfm2-1.2b", 3, 1, 80, 1024, 1024),
    ],
)
def test_a_served_hybrid_is_asked_for_no_more_sequences_than_have_a_state(name, weights, tp_size, memory, least, most):
    flag, sequences = max_num_seqs_flags(published_config(name), weights << 30, tp_size, memory << 30)
    assert flag == "--max-num-seqs"
    assert least <= int(sequences) <= most


def test_any_other_served_model_keeps_vllms_default():
    assert not max_num_seqs_flags(published_config("gemma3-4b"), 8 << 30, 1, 80 << 30)
