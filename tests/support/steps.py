"""The loss and gradients of one batch, by stock TRL and by a `TrainStep`."""

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from sft.model.llama4 import expose_hidden_states
from sft.model.lora import unwrap_peft
from sft.training.objectives import SftObjective
from tests.support import tiny

SFT = SftObjective()


def rows(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    tokens = [torch.randint(40, 300, (n,), generator=generator).tolist() for n in lengths]
    return [{"input_ids": ids, "labels": [-100] * (len(ids) // 2) + ids[len(ids) // 2 :]} for ids in tokens]


def stock_trainer(model, folder, batch, device="cpu", **more):
    args = SFTConfig(str(folder), **{"use_cpu": device == "cpu", "bf16": False, "gradient_checkpointing": False} | more)
    trainer = SFTTrainer(model, args, train_dataset=Dataset.from_list(batch), processing_class=tiny.tokenizer())
    expose_hidden_states(unwrap_peft(trainer.model))
    trainer.create_optimizer()
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def with_gradients(model, loss):
    return loss.item(), {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def by_trl(trainer, batch):
    trainer.model.zero_grad()
    return with_gradients(trainer.model, trainer.training_step(trainer.model, trainer.data_collator(batch)))


def by_step(step, model, batch):
    model.zero_grad()
    examples = SFT.examples(batch, 0)
    num_targets = sum(example.num_targets for example in examples)
    return with_gradients(model, step.forward_backward(step.collate(examples), num_targets))


def distance(result, exact):
    """The largest relative error of the loss and of any parameter's gradient."""
    errors = [((result[1][name] - wanted).norm() / wanted.norm()).item() for name, wanted in exact[1].items()]
    return max(*errors, abs(result[0] / exact[0] - 1))
