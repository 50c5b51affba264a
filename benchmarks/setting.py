"""What the benchmarks share: models of published shapes with random weights, and real rows."""

import argparse
import statistics
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from sft import files
from sft.data.bad_rows import BadRows
from sft.data.chat.renderer import Renderer
from sft.data.splits import load_rows
from sft.data.tokens import render_eval_rows, tokenize_rows
from sft.evaluation.eval_set import make_eval_suite
from sft.model.save import save_config_and_tokenizer, save_weights
from sft.scoring.loading import load_scorer
from sft.settings import DataSettings
from sft.settings.sets import SetSettings

QWEN3_4B = {
    "model_type": "qwen3",
    "num_hidden_layers": 36,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
    "tie_word_embeddings": True,
    "max_position_embeddings": 262_144,
}
QWEN3_14B = QWEN3_4B | {
    "num_hidden_layers": 40,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 40,
    "tie_word_embeddings": False,
}
GEMMA3_4B = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 34,
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "vocab_size": 262_208,
    "sliding_window": 1024,
}
QWEN3_5_4B = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 32,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "vocab_size": 248_320,
    "tie_word_embeddings": True,
}
QWEN3_30B_A3B_8_LAYERS = QWEN3_4B | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 8,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}
SHAPES = {"qwen3": QWEN3_4B, "gemma3": GEMMA3_4B, "qwen3.5": QWEN3_5_4B, "qwen3-moe": QWEN3_30B_A3B_8_LAYERS}
LAUNCHER = Path(__file__).parents[1] / "launcher.py"
GSM8K_COLUMNS = ["--prompt_key", "question", "--res_key", "answer"]


def parser(description):
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--gsm8k", required=True, help="a folder with GSM8K's train.jsonl and test.jsonl")
    flags.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags.add_argument("--scratch", type=Path, default="runs/bench", help="for the random models, which stay, and runs")
    return flags


def load_gsm8k(flags):
    """The training rows, the test rows, and their renderer."""
    files = {"dataset": f"{flags.gsm8k}/train.jsonl", "eval_dataset": f"{flags.gsm8k}/test.jsonl"}
    splits = load_rows(DataSettings(**files, prompt_key="question", res_key="answer"))
    return splits.training, splits.evaluation, Renderer(AutoTokenizer.from_pretrained(flags.tokenizer))


def random_model(shape=QWEN3_4B):
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=torch.bfloat16)


def saved_model(flags, name):
    """The folder of a random model, written without the GPU if it is not there yet."""
    folder = flags.scratch / name
    if not folder.exists():
        shape = {"4b": QWEN3_4B, "14b": QWEN3_14B}[name]
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=torch.bfloat16)
        # Drawing billions of numbers takes minutes, so each matrix starts at another place in one long sequence.
        numbers = (0.02 * torch.randn(10_000_019, generator=torch.Generator().manual_seed(0))).bfloat16()
        numbers = numbers.repeat(2 + max(p.numel() for p in model.parameters()) // len(numbers))

        def drawn(index, like):
            return (
                numbers[index * 10_007 :][: like.numel()].view(like.shape)
                if like.ndim > 1
                else torch.ones(like.shape).bfloat16()
            )

        with files.staged(folder) as partial:
            save_config_and_tokenizer(model, Renderer(AutoTokenizer.from_pretrained(flags.tokenizer)), partial)
            save_weights(({key: drawn(n, p)} for n, (key, p) in enumerate(model.named_parameters())), partial)
    return folder


def gsm8k_eval_suite(test, renderer):
    """Random weights never stop, so every answer runs to the references' mean length."""
    rendered = render_eval_rows(test, renderer, 4096, False, "test rows", BadRows())
    settings = SetSettings(max_new_tokens=round(statistics.fmean(len(tokens.answer) for _, tokens in rendered)))
    return make_eval_suite(rendered, renderer, 4096, load_scorer(settings, "final"), {"eval": settings})


def pcie_seconds_per_byte():
    """The time that a byte takes to leave for pinned host memory and come back."""
    size = 1 << 30
    host, device = (
        torch.ones(size, dtype=torch.uint8, pin_memory=True),
        torch.ones(size, dtype=torch.uint8).cuda(),
    )
    times = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        host.copy_(device, non_blocking=True)
        device.copy_(host, non_blocking=True)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) / size


def training_columns(rows, renderer, max_length):
    """Tokenize a few rows in memory. Raises if any of them is bad."""
    bad_rows = BadRows()
    results = list(tokenize_rows(rows, renderer, max_length, cut=False))
    for error in filter(None, (result.error for result in results)):
        bad_rows.add("training rows", error)
    bad_rows.apply_policy("refuse")
    flattened = [sequence for result in results for sequence in result.sequences]
    return {
        "input_ids": [sequence.tokens for sequence in flattened],
        "labels": [sequence.labels for sequence in flattened],
    }
