"""Stock TRL's trainer and sft's, on the default recipe."""

import sys
from contextlib import nullcontext
from dataclasses import replace

import torch
from datasets import Dataset
from torch.profiler import ProfilerActivity, profile
from trl import SFTConfig, SFTTrainer

from sft.data.chat.renderer import Renderer
from sft.distributed.context import Distributed
from sft.evaluation.eval_set import EvalSuite
from sft.evaluation.schedule import EvalSchedule
from sft.model.footprint import COMPENSATED, GIB, Footprint, Gpu, measure_gpu
from sft.model.lora import has_adapter
from sft.run.folder import RunFolder
from sft.run.selection import BestCheckpointPolicy
from sft.sampling.plan import Workload
from sft.sampling.sampler import DirectSampler
from sft.training.checkpoint import Checkpointer
from sft.training.objectives import SftObjective
from sft.training.optimizer import optimizer_for_trainer, reset_bitsandbytes_overrides
from sft.training.plan import Hardware, PlanOptions, plan
from sft.training.step.check import suits_long_graphs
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


def plan_step(model, lengths, rows, optimizer, graphs, gib):
    """On this GPU with no vLLM, or beside one on a card with `gib` free. The CUDA context takes 0.6 GiB of that."""
    footprint, gpu = Footprint.of(model, optimizer, 2), measure_gpu(torch.device("cuda"))
    options = PlanOptions(rows, "colocated" if gib else "remote", allow_graphs=graphs, adapter=has_adapter(model))
    options = replace(options, suits_long_graphs=suits_long_graphs(model))
    hardware = Hardware(Gpu(gpu.total, int((gib - 0.6) * GIB)) if gib else gpu)
    return plan(footprint, hardware, lengths, [Workload(1024, 4096)], options)


def sft_trainer(model, columns, tokenizer, folder, graphs=True, gib=None, may_use_ram=True, **options):
    """The product's trainer and its plan. It saves and evaluates nothing."""
    reset_bitsandbytes_overrides()
    arguments, optimizer = SFTConfig(str(folder), **RECIPE | options), options.get("optim", COMPENSATED)
    lengths = [arguments.max_length] if arguments.packing else [len(row) for row in columns["input_ids"]]
    chosen = plan_step(model, lengths, arguments.per_device_train_batch_size, optimizer, graphs, gib)
    eval_suite = EvalSuite([], None, Renderer(tokenizer), 0)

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
        processing_class=tokenizer,
        optimizer_cls_and_kwargs=optimizer_for_trainer(optimizer, arguments, may_use_ram * chosen.optimizer_in_ram),
        build=build,
        dist=Distributed(),
    )
    return trainer, chosen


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


def show_kernels(trainer):
    (batch,), num_targets = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 1, trainer.args.device)
    with profile(activities=[ProfilerActivity.CUDA]) as kernels:
        trainer.training_step(trainer.model, batch, num_targets)
        trainer._clip_grad_norm(trainer.model)
        trainer.optimizer.step()
        torch.cuda.synchronize()
    events = sorted(kernels.key_averages(), key=lambda event: -event.self_device_time_total)
    print(f"{sum(event.self_device_time_total for event in events) / 1000:7.1f} ms in all kernels", file=sys.stderr)
    for event in events[:40]:
        print(f"{event.self_device_time_total / 1000:7.1f} ms {event.count:5} {event.key:.110}", file=sys.stderr)
