"""Stock TRL's trainer and sft's, on the default recipe, and a clock for their steps."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

from sft.distributed.context import Distributed
from sft.evaluation.schedule import EvalSchedule
from sft.model.footprint import COMPENSATED, Footprint, measure_gpu
from sft.run.folder import RunFolder
from sft.run.selection import BestCheckpointPolicy
from sft.sampling.sampler import DirectSampler
from sft.training.checkpoint import Checkpointer
from sft.training.objectives import SftObjective
from sft.training.optimizer import optimizer_for_trainer, reset_bitsandbytes_overrides
from sft.training.plan import Hardware, PlanOptions, plan
from sft.training.step.factory import make_packed_step
from sft.training.trainer import Components, Trainer

RECIPE = {
    "learning_rate": 5e-5,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 0.1,
    "optim": "adamw_8bit",
    "seed": 3123,
    "save_strategy": "no",
    "disable_tqdm": True,
    "per_device_train_batch_size": 4,
    "gradient_checkpointing": False,
}
USUAL_SCRIPT = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "gradient_checkpointing": True}


def stock_trainer(model, columns, tokenizer, folder, master_weights=False, **options):
    reset_bitsandbytes_overrides()
    arguments = SFTConfig(str(folder), **RECIPE | options)
    return SFTTrainer(
        model,
        arguments,
        train_dataset=Dataset.from_dict(columns),
        processing_class=tokenizer,
        optimizer_cls_and_kwargs=(MasterWeights, {"lr": arguments.learning_rate}) if master_weights else None,
    )


def sft_trainer(model, columns, eval_suite, folder, graphs=True, **options):
    """The product's trainer and the plan of its step. It saves and evaluates nothing."""
    reset_bitsandbytes_overrides()
    arguments, optimizer = SFTConfig(str(folder), **RECIPE | options), options.get("optim", COMPENSATED)
    lengths = [arguments.max_length] if arguments.packing else [len(row) for row in columns["input_ids"]]
    footprint, hardware = Footprint.of(model, optimizer, 2), Hardware(measure_gpu(model.device))
    chosen = replace(plan(footprint, hardware, lengths, [], PlanOptions(4, engine="transformers")), cuda_graphs=graphs)

    def build(trainer):
        objective, run, policy, dist = SftObjective(), RunFolder(folder), BestCheckpointPolicy(), Distributed()
        coefficient, tokens = trainer.router_aux_loss_coef, columns["input_ids"][0]
        train_step = make_packed_step(model, objective.loss, chosen, coefficient, tokens, max(lengths))
        checkpointer = Checkpointer(run, model, eval_suite.renderer, policy, dist)
        schedule = EvalSchedule(
            run, eval_suite, policy, lambda: nullcontext(DirectSampler(None)), trainer.signals, dist
        )
        return Components(train_step, checkpointer, schedule, objective)

    trainer = Trainer(
        model,
        arguments,
        train_dataset=Dataset.from_dict(columns),
        processing_class=eval_suite.renderer.tokenizer,
        optimizer_cls_and_kwargs=optimizer_for_trainer(optimizer, arguments),
        build=build,
        dist=Distributed(),
    )
    return trainer, chosen.step


class MasterWeights(torch.optim.Optimizer):
    """AdamW on fp32 copies, from which the model's weights are rounded. One at a time, so that a 4B model fits."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self._steps = {}
        for live in (live for group in self.param_groups for live in group["params"]):
            master = live.detach().to(torch.float32, copy=True)
            self._steps[live] = master, torch.optim.AdamW([master], weight_decay=0, fused=True)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:  # accelerate replaces the groups, and the schedule sets the new ones' rate.
            for live in group["params"]:
                master, adamw = self._steps[live]
                adamw.param_groups[0]["lr"], master.grad = group["lr"], live.grad.float()
                adamw.step()
                adamw.zero_grad()
                live.copy_(master)


class Clock(TrainerCallback):
    """Marks each step's end on the GPU's own timeline, so that timing makes nothing wait."""

    WARM_UP = 3

    def __init__(self):
        self.marks = []

    def on_step_end(self, *_, **__):
        self.marks.append(torch.cuda.Event(enable_timing=True))
        self.marks[-1].record()

    def seconds(self):
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(self.marks[self.WARM_UP - 1 :])]
