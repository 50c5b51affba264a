"""What bf16's rounding of updates costs: held-out loss after fine-tuning, against fp32 master weights.

A small Qwen3 is first trained on one half of GSM8K's training rows. Each optimizer then fine-tunes it on the other
half with the default recipe. The loss is that of the test set's answers, with the weights in bf16.
"""

import json
import random
import statistics
import sys

import torch
from bitsandbytes.optim import AdamW8bit, GlobalOptimManager
from setting import QWEN3_4B, load_gsm8k, parser, random_model, training_columns
from trainers import MasterWeights
from transformers import get_cosine_schedule_with_warmup

from sft.data.tokens import IGNORE_INDEX
from sft.training.compensated import CompensatedAdamW
from sft.training.objectives import SftObjective
from sft.training.optimizer import reset_bitsandbytes_overrides
from sft.training.step.graphs import CudaGraphStep
from sft.training.step.packed import PackedStep

SMALL = {"num_hidden_layers": 6, "hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
MAX_ROWS = 16


def adamw_8bit(model, lr):
    reset_bitsandbytes_overrides()
    GlobalOptimManager.get_instance().register_module_override(
        model.get_input_embeddings(), "weight", {"optim_bits": 32}
    )
    return AdamW8bit(list(model.parameters()), lr, weight_decay=0)


OPTIMIZERS = {
    "fp32_master_weights": lambda model, lr: MasterWeights(list(model.parameters()), lr),
    "compensated": lambda model, lr: CompensatedAdamW(
        [{"params": list(model.parameters())}], 1, 1e-8, lr=lr, weight_decay=0
    ),
    "adamw_8bit": adamw_8bit,
}


def forward_backward(step, rows):
    examples = SftObjective().examples(rows, 0)
    return step.forward_backward(step.collate(examples), sum(example.num_targets for example in examples))


def train(model, step, optimizer, rows, size, seed):
    rows = random.Random(seed).sample(rows, len(rows))
    starts = range(0, len(rows), size)
    schedule = get_cosine_schedule_with_warmup(optimizer, len(starts) // 10, len(starts))
    for start in starts:
        forward_backward(step, rows[start : start + size])

        if isinstance(optimizer, CompensatedAdamW):
            optimizer.clip_gradients()
        else:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()


def held_out_loss(step, rows):
    batches = [rows[start : start + MAX_ROWS] for start in range(0, len(rows), MAX_ROWS)]
    counts = [sum(label != IGNORE_INDEX for row in batch for label in row["labels"][1:]) for batch in batches]
    return round(statistics.fmean([forward_backward(step, batch).item() for batch in batches], counts), 4)


def as_rows(columns):
    return [
        {"input_ids": ids, "labels": labels}
        for ids, labels in zip(columns["input_ids"], columns["labels"], strict=True)
    ]


def main():
    flags = parser(__doc__)
    flags.add_argument("--seeds", type=int, default=3, help="orders of the rows")
    flags.add_argument("--learning_rate", type=float, default=5e-5)
    flags = flags.parse_args()
    *sides, renderer = load_gsm8k(flags)
    rows, test = (as_rows(training_columns(side, renderer, 4096)) for side in sides)
    first, second = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    model = random_model(QWEN3_4B | SMALL | {"head_dim": 64, "vocab_size": len(renderer.tokenizer)})
    step = CudaGraphStep(
        PackedStep(model, SftObjective().loss, 2048), MAX_ROWS, max(len(row["input_ids"]) for row in rows + test)
    )
    train(model, step, MasterWeights(list(model.parameters()), 1e-3), 2 * first, MAX_ROWS, seed=0)
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    results = {"parameters": model.num_parameters(), "before": held_out_loss(step, test)}
    for seed in range(flags.seeds):
        for name, make in OPTIMIZERS.items():
            model.load_state_dict(start)
            train(model, step, make(model, flags.learning_rate), second, 4, seed)
            results.setdefault(name, []).append(held_out_loss(step, test))
        print(results, file=sys.stderr)
    print(json.dumps({"gpu": torch.cuda.get_device_name(), **results}))


if __name__ == "__main__":
    main()
