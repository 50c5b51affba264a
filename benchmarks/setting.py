"""What the benchmarks share: a model of Qwen3-4B's shape with random weights, and real rows."""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config

from sft.data.rendering import Renderer
from sft.data.splits import load_rows
from sft.settings import DataSettings

QWEN3_4B = {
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


def parser(description):
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--gsm8k", required=True, help="a folder with GSM8K's train.jsonl and test.jsonl")
    flags.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    return flags


def load_gsm8k(flags):
    """The training rows, the test rows, and their renderer."""
    files = {"dataset": f"{flags.gsm8k}/train.jsonl", "eval_dataset": f"{flags.gsm8k}/test.jsonl"}
    splits = load_rows(DataSettings(**files, prompt_key="question", res_key="answer"))
    return splits.training, splits.evaluation, Renderer(AutoTokenizer.from_pretrained(flags.tokenizer))


def random_model(shape=QWEN3_4B):
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(Qwen3Config(**shape), dtype=torch.bfloat16)


def bus_seconds_per_byte():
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
