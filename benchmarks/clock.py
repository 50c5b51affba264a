"""Timing a trainer's steps. It imports neither sft nor TRL."""

from itertools import pairwise

import torch
from transformers.trainer_callback import TrainerCallback


class Clock(TrainerCallback):
    """Marks each step's end on the GPU's own timeline, so that timing makes nothing wait."""

    WARM_UP = 8

    def __init__(self, warm_up=WARM_UP):
        self.marks, self.warm_up = [], warm_up

    def on_step_end(self, *_, **__):
        self.marks.append(torch.cuda.Event(enable_timing=True))
        self.marks[-1].record()

    def seconds(self):
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(self.marks[self.warm_up - 1 :])]
