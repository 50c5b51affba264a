"""sft's side of adapters.py."""

import sys
from pathlib import Path

import torch
from clock import Clock
from trainers import sft_trainer, show_kernels
from worker import run_job

from sft.model.info import load_model_info
from sft.model.load import load_model, make_trainable
from sft.settings import Settings


def train(job):
    rank = {} if job["mode"] == "all_weights" else {job["mode"]: 16}
    settings = Settings(model=job["model"], dataset="unused", **rank)
    info, clock = load_model_info(settings), Clock(job["warm_up"])
    model = load_model(info, torch.bfloat16, False, quantized=bool(settings.qlora))
    options = {"per_device_train_batch_size": job["rows"], "train_sampling_strategy": "sequential"}
    model = make_trainable(model, info, settings)
    trainer, plan = sft_trainer(model, job["columns"], info.tokenizer, Path.cwd(), max_steps=job["steps"], **options)
    print(plan.describe_step("the default"), file=sys.stderr)
    trainer.add_callback(clock)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()  # Only its steps count.
    result = {"mean_loss": round(trainer.train().training_loss, 4), "seconds": clock.seconds()}
    if fixed := trainer.components.step.fixed_memory:
        result["bytes_outside_torch"] = fixed.mapped_bytes
    if job["profile"]:
        show_kernels(trainer)
    return result


if __name__ == "__main__":
    run_job(train)
