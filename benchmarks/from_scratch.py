"""Train a small Qwen3 from scratch on SCAN through launcher.py, then score best/ again with transformers alone."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config


def write_untrained(folder, tokenizer):
    shape = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "head_dim": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    config = Qwen3Config(**shape, **heads, vocab_size=len(tokenizer), tie_word_embeddings=True)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def answer(folder, prompts):
    """As a user would: the saved template and stop tokens, and nothing of sft."""
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").cuda()
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    tokens = model.generate(**inputs.to(model.device), max_new_tokens=300)[:, inputs["input_ids"].shape[1] :]
    return tokenizer.batch_decode(tokens, skip_special_tokens=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scan", required=True, help="a folder with train.jsonl and test.jsonl of {prompt, res}")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags, passed_on = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        model, run = Path(scratch, "model"), Path(scratch, "run")
        write_untrained(model, AutoTokenizer.from_pretrained(flags.tokenizer))
        command = [
            sys.executable,
            Path(__file__).parents[1] / "launcher.py",
            "--model",
            model,
            "--output_dir",
            run,
        ]
        command += ["--dataset", f"{flags.scan}/train.jsonl", "--eval_dataset", f"{flags.scan}/test.jsonl"]
        command += [
            "--max_steps",
            "1500",
            "--batch_size",
            "64",
            "--learning_rate",
            "1e-3",
            "--eval_steps",
            "500",
        ]
        command += ["--eval_rows", "1000", "--max_new_tokens", "300"]
        subprocess.run([*command, *passed_on], check=True)

        step = json.loads((run / "run.json").read_text())["best_step"]
        first, best = (json.loads((run / f"eval_steps/eval_{n}.json").read_text()) for n in (0, step))
        prompts = [json.loads(line)["prompt"] for line in Path(flags.scan, "test.jsonl").read_text().splitlines()]
        prompts = [prompts[int(row["id"]) - 1] for row in best["rows"]]
        again = answer(run / "best", prompts)
    result = {
        "gpu": torch.cuda.get_device_name(),
        "rows": len(prompts),
        "step_0": first["metrics"]["final"],
        "best_step": step,
        "best_under_vllm": best["metrics"]["final"],
        "best_under_transformers": sum(a == r for a, r in zip(again, best["reference"], strict=True)) / len(again),
        "answers_that_differ": sum(a != p for a, p in zip(again, best["predictions"], strict=True)),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
