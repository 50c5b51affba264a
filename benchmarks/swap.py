"""Time the swap between real training steps, beside the bus's floor for the bytes that it parks.

The engine is sized as a real run sizes it. Generation is not timed, so the answers are cut short.
"""

import json
import statistics
import tempfile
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
    def __init__(self, swap, questions):
        self.swap, self.questions = swap, questions
        self.laps, self.checksums = [], set()

    def on_step_end(self, args, state, control, model, optimizer, **_):
        torch.cuda.synchronize()
        watch = Stopwatch()
        model.eval()
        checksum, _ = self.swap.answer(self.questions, optimizer, watch)
        self.laps.append(watch.seconds)
        self.checksums.add(checksum)


def measure(mode, swaps, model, data, folder, per_byte):
    train, test, renderer = data
    settings = Settings(model="-", dataset="-", output_dir=folder, max_steps=swaps, trainer={"warmup_steps": 0})
    exam = make_exam(test, renderer, 4096, None)
    footprint = Footprint.of(model, "adamw_8bit", 2)
    plan = plan_swap(mode, footprint, exam, measure_gpu(model.device), training_peak=0)
    swap = Swap(model, renderer, plan, torch.bfloat16, ChildProcesses(), RunFolder(Path(folder)), settings)
    timer = SwapAfterEachStep(swap, Questions(exam.prompts, [8] * len(test), renderer.stop_ids))
    trainer = SFTTrainer(
        model,
        training_arguments(settings, torch.bfloat16, 4096),
        train_dataset=(rows := Dataset.from_dict(training_columns(train[:256], renderer, 4096))),
        eval_dataset=rows,
        processing_class=renderer.tokenizer,
        callbacks=[timer],
    )
    trainer.args.eval_strategy, trainer.args.eval_on_start = "no", False
    try:
        trainer.train()
    finally:
        swap.stop()
    assert len(timer.checksums) == swaps, "each step must hand over new weights"

    parked = [] if mode == "park_nothing" else optimizer_tensors(trainer.optimizer)
    parked += model_tensors(model) if mode in ("park_all", "cold") else []
    size = sum({tensor.data_ptr(): tensor.nbytes for tensor in parked}.values())
    laps = timer.laps if mode == "cold" else timer.laps[1:]  # The first also starts the engine and pins memory.
    totals = [swap_seconds(lap) + lap.get("start", 0) for lap in laps]
    trainer.optimizer.state.clear()
    return {
        "median_s": round(statistics.median(totals), 3),
        "each_s": [round(total, 3) for total in totals],
        "first_swap_s": round(swap_seconds(timer.laps[0]), 3),
        "engine_start_s": round(timer.laps[0]["start"], 1),
        "parked_gb": round(size / 1e9, 2),
        "bus_floor_s": round(size * per_byte, 3),
        "cache_gib": round(plan.engine.cache_bytes / 2**30, 1),
        "phases_s": {phase: round(statistics.median(lap[phase] for lap in laps), 3) for phase in laps[0]},
    }


def main():
    flags = parser(__doc__)
    flags.add_argument("--swap", nargs="+", default=["park_all", "park_nothing", "cold"])
    flags.add_argument("--swaps", type=int, default=11, help="of each warm kind; the cold swap runs once")
    flags.add_argument("--logs", help="a folder that keeps the engine's log")
    flags = flags.parse_args()
    results = {"gpu": torch.cuda.get_device_name()}
    with tempfile.TemporaryDirectory() as folder, progress_on_stderr():
        data, per_byte, model = load_gsm8k(flags), bus_seconds_per_byte(), random_model()
        for mode in flags.swap:
            swaps = 1 if mode == "cold" else flags.swaps
            results[mode] = measure(mode, swaps, model, data, flags.logs or folder, per_byte)
            print(mode, results[mode])
    print(json.dumps(results))


if __name__ == "__main__":
    main()
