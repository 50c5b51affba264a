"""Tokens a second and peak memory of LoRA, QLoRA and all weights, beside Unsloth's on the same model and rows.

Each way runs in a process of its own. Unsloth's figure is that of its fastest way.
"""

import json
import os
import statistics
import subprocess
import sys
from itertools import product
from pathlib import Path

import torch
from setting import load_gsm8k, parser, saved_model, training_columns

HERE = Path(__file__).absolute().parent
CASES = {
    "lora_4": ("lora", 4),
    "qlora_4": ("qlora", 4),
    "lora_32": ("lora", 32),
    "qlora_32": ("qlora", 32),
    "all_weights_4": ("all_weights", 4),
}
WAYS = {
    "sft": ("adapters_sft.py", {}),
    "unsloth": ("adapters_unsloth.py", {"padded": False}),
    "unsloth_padded_with_graphs": ("adapters_unsloth.py", {"padded": True}),
}
UNSLOTH = ["unsloth", "unsloth_zoo", "trl==1.15.0", "datasets==4.8.5", "cut_cross_entropy"]
UNSLOTH += ["tyro", "structlog", "json5", "nest_asyncio"]
"""With the newest TRL and datasets that it accepts. The rest, torch above all, is the same for both sides."""
WARM_UP = 12


def unsloth_environment(folder):
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, *UNSLOTH], check=True)
    paths = [str(folder.absolute()), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths), "UNSLOTH_DISABLE_STATISTICS": "1", "UNSLOTH_AUTO_INSTALL": "0"}


def measure(way, job, flags):
    """Each way's script takes the job as a file, and adds its result to it."""
    folder, environment = Path(job["folder"]), dict(os.environ)
    if way != "sft":
        environment |= unsloth_environment(flags.scratch / "unsloth")
        environment["UNSLOTH_BLOCK_CUDAGRAPHS"] = str(int(job["padded"]))
    folder.mkdir(parents=True, exist_ok=True)
    (file := folder / "job.json").write_text(json.dumps(job))
    command = [sys.executable, HERE / WAYS[way][0], file]
    if status := subprocess.run(command, env=environment, cwd=folder, stdout=sys.stderr, check=False).returncode:
        return {"exit_status": status}
    result, rows = json.loads(file.read_text())["result"], job["rows"]
    seconds, lengths = result.pop("seconds"), list(map(len, job["columns"]["input_ids"]))
    tokens = [sum(lengths[step * rows :][:rows]) for step in range(job["steps"])][-len(seconds) :]
    rates = [count / time for count, time in zip(tokens, seconds, strict=True)]
    # The median leaves out any step in which a kernel was compiled.
    return {"tokens_a_second": round(statistics.median(rates)), **result}


def main():
    flags = parser(__doc__)
    flags.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    flags.add_argument("--ways", nargs="+", default=list(WAYS), choices=list(WAYS))
    flags.add_argument("--steps", type=int, default=20, help=f"after {WARM_UP} that are not timed")
    flags.add_argument("--model", type=Path, help="a folder, in place of Qwen3-4B's shape with random weights")
    flags.add_argument("--profile", action="store_true", help="list the kernels of one more of sft's steps")
    flags = flags.parse_args()
    steps, (train, _, renderer) = WARM_UP + flags.steps, load_gsm8k(flags)
    columns = training_columns(train[: 32 * steps], renderer, 4096)
    model = (flags.model or saved_model(flags, "4b")).absolute()
    shared = {"model": str(model), "columns": columns, "steps": steps, "warm_up": WARM_UP, "profile": flags.profile}
    results = {case: {} for case in flags.cases}
    for case, way in product(flags.cases, flags.ways):
        job = shared | WAYS[way][1] | dict(zip(("mode", "rows"), CASES[case], strict=True))
        job["folder"] = str(flags.scratch.absolute() / "adapters" / f"{case}_{way}")
        results[case][way] = measure(way, job, flags)
        print(case, way, results[case][way], file=sys.stderr)
    for ways in results.values():
        speeds = {way: result.get("tokens_a_second", 0) for way, result in ways.items()}
        if (ours := speeds.pop("sft", 0)) and any(speeds.values()):
            ways["sft_over_unsloth"] = round(ours / max(speeds.values()), 2)
    print(json.dumps({"gpu": torch.cuda.get_device_name(), **results}))


if __name__ == "__main__":
    main()
