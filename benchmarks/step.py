"""Time the default recipe's step (4 rows of GSM8K) in stock TRL and in sft, on the same rows in the same order."""

import gc
import json
import statistics
import tempfile
from itertools import pairwise

import torch
from datasets import Dataset
from setting import load_gsm8k, parser, random_model
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

from sft.data.examples import training_columns
from sft.run.log import progress_on_stderr
from sft.training.fast.trainer import FastTrainer
from sft.training.memory import Footprint, measure_gpu
from sft.training.step_plan import plan_step

WARM_UP = 4
ONE_PASS = {"per_device_train_batch_size": 4, "gradient_checkpointing": False}
WAYS = {
    "sft": ONE_PASS,
    "sft_without_graphs": ONE_PASS,
    "trl_one_pass": ONE_PASS,
    "trl_one_pass_fused_adamw": ONE_PASS | {"optim": "adamw_torch_fused"},
    "usual_script": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
}


class Clock(TrainerCallback):
    """Marks each step's end on the GPU's own timeline, so that timing makes nothing wait."""

    def __init__(self):
        self.marks = []

    def on_step_end(self, *_, **__):
        self.marks.append(torch.cuda.Event(enable_timing=True))
        self.marks[-1].record()

    def seconds(self):
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(self.marks[WARM_UP - 1 :])]


def measure(way, steps, columns, tokenizer, folder):
    recipe = {"learning_rate": 5e-5, "lr_scheduler_type": "cosine", "warmup_steps": 0.1, "optim": "adamw_8bit"}
    arguments = SFTConfig(folder, max_steps=WARM_UP + steps, seed=3123, save_strategy="no", **recipe | WAYS[way])
    model, clock = random_model(), Clock()
    kind = FastTrainer if way.startswith("sft") else SFTTrainer
    rows = Dataset.from_dict(columns)
    trainer = kind(model, arguments, train_dataset=rows, processing_class=tokenizer, callbacks=[clock])
    if kind is FastTrainer:
        lengths = [len(row) for row in columns["input_ids"]]
        plan = plan_step(Footprint.of(model, "adamw_8bit", 2), lengths, 4, measure_gpu(model.device), None)
        trainer.take_flat_steps(plan.flat_budget, graphs=way == "sft")
    loss = trainer.train().training_loss
    seconds = clock.seconds()
    return {
        "median_s": round(statistics.median(seconds), 4),
        "mean_s": round(statistics.fmean(seconds), 4),
        "mean_loss": round(loss, 4),
        "peak_gib": round(torch.cuda.max_memory_reserved() / 2**30, 1),
    }


def main():
    flags = parser(__doc__)
    flags.add_argument("--steps", type=int, default=20)
    flags.add_argument("--ways", nargs="+", default=list(WAYS), choices=list(WAYS))
    flags = flags.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as folder, progress_on_stderr():
        train, _, renderer = load_gsm8k(flags)
        columns = training_columns(train[:1024], renderer, 4096)
        for way in flags.ways:
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            results[way] = measure(way, flags.steps, columns, renderer.tokenizer, folder)
            print(way, results[way])
    for result in results.values() if "usual_script" in results else ():
        result["times_the_usual_script"] = round(results["usual_script"]["median_s"] / result["median_s"], 1)
    print(json.dumps({"gpu": torch.cuda.get_device_name(), **results}))


if __name__ == "__main__":
    main()
