"""Time the swap between real training steps, beside the time that PCIe needs for the offloaded bytes.

One engine serves every swap, with the KV cache that a real run gives it on an 80 GB card, where it can stay awake.
Generation is not timed, so the answers are cut short.
"""

import json
import statistics
import sys
from dataclasses import replace

import psutil
import torch
from setting import gsm8k_eval_suite, load_gsm8k, parser, pcie_seconds_per_byte, random_model, training_columns
from trainers import sft_trainer
from transformers import TrainerCallback

from sft.distributed.context import Distributed
from sft.engine.factory import open_engine
from sft.engine.launch.process import ProcessLauncher
from sft.engine.types import Request
from sft.log import log_to_stderr
from sft.model.footprint import COMPENSATED, Footprint, measure_gpu
from sft.run.evaluation import swap_seconds
from sft.run.folder import RunFolder
from sft.sampling.factory import engine_spec, make_sampler
from sft.sampling.offload import Offloader, model_tensors, optimizer_tensors
from sft.sampling.plan import plan_beside_step
from sft.sampling.sampler import Timer
from sft.settings import EngineSettings

MIB = 1 << 20


class SwapAfterEachStep(TrainerCallback):
    """`kinds` holds each swap's mode or `awake`, and whether torch uses expandable segments from then on."""

    def __init__(self, sampler, requests, kinds):
        self.sampler, self.requests, self.kinds, self.plan = sampler, requests, kinds, sampler.plan
        self.laps, self.memory, self.checksums = [], [], set()

    def on_step_end(self, args, state, control, model, **_):
        mode, expandable = self.kinds[state.global_step - 1]
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expandable}")
        self.sampler.plan = self.plan if mode == "awake" else replace(self.plan, mode=mode, stay_awake=None)
        torch.cuda.synchronize()
        timer = Timer()
        model.eval()
        self.checksums.add(self.sampler.submit(self.requests, timer).result().checksum)
        self.laps.append(timer.seconds)
        free, total = torch.cuda.mem_get_info()
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        self.memory.append(((total - free) // MIB, sum(process.memory_info().rss for process in processes) // MIB))
        print(mode, expandable, round(swap_seconds(timer.seconds), 3), self.memory[-1], file=sys.stderr)


def train_and_swap(kinds, flags):
    train, test, renderer = load_gsm8k(flags)
    model, eval_suite, run = (
        random_model(),
        gsm8k_eval_suite(test, renderer),
        RunFolder(flags.scratch.absolute() / "run"),
    )
    footprint, gpu = Footprint.of(model, COMPENSATED, 2), measure_gpu(model.device)
    columns, workloads = training_columns(train[:1024], renderer, 4096), [eval_suite.workload]
    trainer, chosen = sft_trainer(model, columns, renderer.tokenizer, run.path, max_steps=len(kinds), warmup_steps=0)
    plan = plan_beside_step(footprint, workloads, gpu, chosen.step.peak)
    settings, dist = EngineSettings(), Distributed()
    spec = engine_spec(model, torch.bfloat16, settings, workloads, plan)
    offloader = Offloader(model.device, trainer.components.step.fixed_memory)
    requests = [
        Request(tokens.prompt, replace(eval_suite.sets[0].params, max_tokens=4)) for tokens in eval_suite.tokens[:64]
    ]
    with open_engine(spec, settings, ProcessLauncher(), run.shared_dir, run.logs, dist) as engine:
        sampler = make_sampler(engine, model, renderer, plan, offloader, lambda: trainer.optimizer, dist)
        swaps = SwapAfterEachStep(sampler, requests, kinds)
        trainer.add_callback(swaps)
        trainer.train()
    assert len(swaps.checksums) == len(kinds), "each step must sync new weights"
    return swaps, sum(tensor.nbytes for tensor in [*model_tensors(model), *optimizer_tensors(trainer.optimizer)]), plan


def summary(laps):
    totals = [swap_seconds(lap) + lap.get("start", 0) for lap in laps]
    return {
        "median_s": round(statistics.median(totals), 3),
        "range_s": [round(min(totals), 3), round(max(totals), 3)],
        "phases_s": {phase: round(statistics.median(lap.get(phase, 0) for lap in laps), 3) for phase in laps[0]},
    }


def main():
    flags = parser(__doc__).parse_args()
    series = {
        "first": [("park_all", False)],  # It also starts the engine and pins the memory.
        "park_nothing": [("park_nothing", False)] * 20,
        "park_all": [("park_all", False)] * 10,
        "park_all_expandable": [("park_all", True)] * 10,
        "last_wake": [("awake", False)],
        "awake": [("awake", False)] * 40,
    }
    floor = pcie_seconds_per_byte()
    with log_to_stderr():
        swaps, offloaded, plan = train_and_swap([kind for kinds in series.values() for kind in kinds], flags)
    results = {
        "gpu": torch.cuda.get_device_name(),
        "offloaded_gb": round(offloaded / 1e9, 2),
        "cache_gib": round(plan.engine.kv_cache_bytes / 2**30, 1),
        "pcie_floor_s": round(offloaded * floor, 3),
    }
    start = 0
    for name, kinds in series.items():
        own = slice(start, start := start + len(kinds))
        results[name] = summary(swaps.laps[own])
        results[name]["times_the_floor"] = round(results[name]["median_s"] / results["pcie_floor_s"], 2)
        for side, used in zip(("gpu", "ram"), zip(*swaps.memory[own], strict=True), strict=True):
            results[name][f"{side}_mib_first_last_most"] = [used[0], used[-1], max(used)]
    print(json.dumps(results))


if __name__ == "__main__":
    main()
