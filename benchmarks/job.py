"""A whole job: one GSM8K epoch with 11 evaluations and 10 checkpoints, by sft and by the usual script.

Both are extrapolated. sft runs two tenths of the job through launcher.py, and its second tenth counts nine times.
The usual script's parts are each timed once. It gets sft's own flags for vLLM, and for every start, its first
too, the compile cache that sft left.
"""

import json
import math
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import replace

import torch
from setting import GSM8K_COLUMNS, LAUNCHER, gsm8k_eval_suite, load_gsm8k, parser, saved_model, training_columns
from trainers import USUAL_SCRIPT, Clock, stock_trainer
from transformers import AutoModelForCausalLM

from sft.engine.flags import serve_flags
from sft.engine.launch.process import ProcessLauncher
from sft.engine.launch.server import ENVIRONMENT, ServerSpec
from sft.engine.scheduler import Scheduler
from sft.engine.vllm import VllmServer
from sft.model.footprint import Footprint, measure_gpu
from sft.model.save import save_config_and_tokenizer
from sft.run.evaluation import swap_seconds
from sft.run.folder import RunFolder
from sft.sampling.plan import plan_swap
from sft.sampling.sampler import Timer

EVALUATIONS = 11
FIXED_SLEEPS = 55


def by_sft(flags, model, run, tenth, new_tokens):
    command = [sys.executable, LAUNCHER, "--model", model, "--output_dir", run.path, *GSM8K_COLUMNS]
    command += ["--dataset", f"{flags.gsm8k}/train.jsonl", "--eval_dataset", f"{flags.gsm8k}/test.jsonl"]
    command += ["--max_steps", 2 * tenth, "--eval_steps", tenth, "--max_new_tokens", new_tokens]
    start = time.time()
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)
    end, evaluations = time.time(), run.evaluations()
    scored = [(run.path / f"eval_steps/eval_{evaluation.step}.json").stat().st_mtime for evaluation in evaluations]
    # A model that has learned to stop answers sooner, which the usual script's would too.
    answers = evaluations[0].seconds["generate"]
    owed = [max(0, answers - e.seconds["generate"]) * (e.cut_off_share < 0.99) for e in evaluations]
    parts = {
        "until_the_first_score": scored[0] - start,
        "first_tenth": scored[1] - scored[0] + owed[1],
        "second_tenth": scored[2] - scored[1] + owed[2],
        "last_checkpoint_and_best": end - scored[2],
    }
    total = sum(parts.values()) + (EVALUATIONS - 3) * parts["second_tenth"]
    return total, parts | {"answers": evaluations[2].seconds["generate"], "swap": swap_seconds(evaluations[2].seconds)}


def by_the_usual_script(folder, run, steps, train, eval_suite, renderer):
    timer, clock = Timer(), Clock()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    columns = training_columns(train, renderer, 4096)
    trainer = stock_trainer(model, columns, renderer.tokenizer, run.path, max_steps=Clock.WARM_UP + 8, **USUAL_SCRIPT)
    timer.lap("load")
    trainer.add_callback(clock)
    trainer.train()
    timer.lap("train")
    trainer._save_checkpoint(model, None)
    timer.lap("checkpoint")
    model.to("cpu")
    torch.cuda.empty_cache()
    model.save_pretrained(run.shared_dir / "model")
    save_config_and_tokenizer(model, renderer, run.shared_dir / "model")
    timer.lap("swap")
    size = plan_swap("park_all", Footprint.of(model, None, 2), [eval_suite.workload], free_gpu(), 0).engine
    words = [*serve_flags(size, "bfloat16", remote_code=False, user=["--enable-sleep-mode"]), "--load-format", "auto"]
    print(timer.seconds, clock.seconds(), file=sys.stderr)
    del ENVIRONMENT["VLLM_WORKER_MULTIPROC_METHOD"]
    server = VllmServer(ProcessLauncher(), ServerSpec(run.shared_dir, words, run.logs / "vllm.log", [0]), 300)
    try:
        server.wait_until_ready()
        timer.lap("start_vllm")
        list(Scheduler({0: server.client}, None, None).generate(eval_suite.requests))
        timer.lap("answers")
    finally:
        server.stop()
    model.to("cuda")
    timer.lap("swap")
    parts = timer.seconds | {"step": statistics.median(clock.seconds())}  # One of them may compile a kernel.
    del parts["train"]
    evaluation = parts["swap"] + parts["start_vllm"] + parts["answers"]
    total = parts["load"] + steps * parts["step"] + EVALUATIONS * evaluation + (EVALUATIONS - 1) * parts["checkpoint"]
    return total, parts


def free_gpu():
    """What the optimizer, which stays behind, leaves."""
    gpu = measure_gpu(torch.device("cuda"))
    return replace(gpu, available=gpu.available - torch.cuda.memory_reserved())


def main():
    flags = parser(__doc__).parse_args()
    train, test, renderer = load_gsm8k(flags)
    eval_suite, model, run = (
        gsm8k_eval_suite(test, renderer),
        saved_model(flags, "4b"),
        RunFolder(flags.scratch.absolute() / "run"),
    )
    steps = math.ceil(len(train) / 4)
    shutil.rmtree(run.path, ignore_errors=True)
    ours, our_parts = by_sft(flags, model, run, math.ceil(steps / 10), eval_suite.sets[0].params.max_tokens)
    print(ours, our_parts, file=sys.stderr)
    shutil.rmtree(run.path)
    usual, usual_parts = by_the_usual_script(model, run, steps, train, eval_suite, renderer)
    shutil.rmtree(run.path)
    with_sleeps = usual + EVALUATIONS * FIXED_SLEEPS
    results = {
        "sft_s": ours,
        "usual_script_s": with_sleeps,
        "usual_script_without_sleeps_s": usual,
        "times_sooner": with_sleeps / ours,
        "times_sooner_without_sleeps": usual / ours,
        **{f"sft_{part}_s": seconds for part, seconds in our_parts.items()},
        **{f"usual_{part}_s": seconds for part, seconds in usual_parts.items()},
    }
    print(json.dumps({"gpu": torch.cuda.get_device_name(), **{key: round(n, 2) for key, n in results.items()}}))


if __name__ == "__main__":
    main()
