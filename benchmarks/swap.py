"""Time the swap between real training steps, beside the bus's floor for the bytes that it parks.

One engine serves the warm kinds, with the cache that a real run gives it when nothing is parked. The cold
swap comes last, with vLLM's compile cache warm. Generation is not timed, so the answers are cut short.
"""

import json
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from datasets import Dataset
from setting import bus_seconds_per_byte, load_gsm8k, parser, random_model
from transformers import TrainerCallback
from trl import SFTTrainer

from sft.data.examples import make_exam, training_columns
from sft.engine.interface import Questions
from sft.engine.process import ChildProcesses
from sft.run.folder import RunFolder
from sft.run.log import progress_on_stderr
from sft.settings import Settings
from sft.training.evaluator import swap_seconds
from sft.training.memory import Footprint, measure_gpu, plan_swap
from sft.training.parking import model_tensors, optimizer_tensors
from sft.training.recipe import training_arguments
from sft.training.stopwatch import Stopwatch
from sft.training.swap import Swap


class SwapAfterEachStep(TrainerCallback):
    def __init__(self, swap, questions, modes):
        self.swap, self.questions, self.modes = swap, questions, modes
        self.laps, self.checksums = [], set()

    def on_step_end(self, args, state, control, model, optimizer, **_):
        self.swap.plan = replace(self.swap.plan, mode=self.modes[state.global_step - 1])
        if self.swap.plan.mode == "cold":
            self.swap.stop()
        torch.cuda.synchronize()
        watch = Stopwatch()
        model.eval()
        checksum, _ = self.swap.answer(self.questions, optimizer, watch)
        self.laps.append(watch.seconds)
        self.checksums.add(checksum)


def train_and_swap(modes, model, data, folder):
    train, test, renderer = data
    settings = Settings(model="-", dataset="-", output_dir=folder, max_steps=len(modes), trainer={"warmup_steps": 0})
    exam = make_exam(test, renderer, 4096, None)
    footprint = Footprint.of(model, "adamw_8bit", 2)
    plan = plan_swap("park_nothing", footprint, exam, measure_gpu(model.device), training_peak=0)
    swap = Swap(model, renderer, plan, torch.bfloat16, ChildProcesses(), RunFolder(Path(folder)), settings)
    timer = SwapAfterEachStep(swap, Questions(exam.prompts, [8] * len(test), renderer.stop_ids), modes)
    rows = Dataset.from_dict(training_columns(train[:256], renderer, 4096))
    arguments = training_arguments(settings, torch.bfloat16, 4096)
    arguments.eval_strategy, arguments.eval_on_start = "no", False
    trainer = SFTTrainer(model, arguments, train_dataset=rows, processing_class=renderer.tokenizer, callbacks=[timer])
    try:
        trainer.train()
    finally:
        swap.stop()
    assert len(timer.checksums) == len(modes), "each step must hand over new weights"
    tensors = [*model_tensors(model), *optimizer_tensors(trainer.optimizer)]
    return timer.laps, sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values()), plan


def summary(laps):
    totals = [swap_seconds(lap) + lap.get("start", 0) for lap in laps]
    return {
        "median_s": round(statistics.median(totals), 3),
        "range_s": [round(min(totals), 3), round(max(totals), 3)],
        "phases_s": {phase: round(statistics.median(lap[phase] for lap in laps), 3) for phase in laps[0]},
    }


def main():
    flags = parser(__doc__)
    flags.add_argument("--swaps", type=int, default=10, help="of each warm kind")
    flags.add_argument("--cold", action="store_true", help="end with one cold swap, which takes minutes")
    flags = flags.parse_args()
    # The first swap also starts the engine and pins the memory, so it is reported apart.
    modes = ["park_all", *["park_all"] * flags.swaps, *["park_nothing"] * flags.swaps, *["cold"] * flags.cold]
    with tempfile.TemporaryDirectory() as folder, progress_on_stderr():
        data, model = load_gsm8k(flags), random_model()
        laps, parked, plan = train_and_swap(modes, model, data, folder)
    results = {
        "gpu": torch.cuda.get_device_name(),
        "parked_gb": round(parked / 1e9, 2),
        "cache_gib": round(plan.engine.cache_bytes / 2**30, 1),
        "bus_floor_s": round(parked * bus_seconds_per_byte(), 3),
        "first": summary(laps[:1]),
    }
    for mode in dict.fromkeys(modes):
        results[mode] = summary([lap for lap, its in zip(laps[1:], modes[1:], strict=True) if its == mode])
    print(json.dumps(results))


if __name__ == "__main__":
    main()
