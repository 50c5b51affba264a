"""Time the answers to GSM8K's test set: through sft's engine, by vLLM in process, and by transformers.

Each way has a process of its own, and first answers other prompts to warm up.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial

import torch
from setting import gsm8k_eval_suite, load_gsm8k, parser, random_model
from transformers import ContinuousBatchingConfig, GenerationConfig

from sft.distributed.context import Distributed
from sft.engine.factory import open_engine
from sft.engine.flags import GRAPH_SIZES
from sft.engine.launch.process import ProcessLauncher
from sft.engine.types import EngineSpec, Request, SamplingParams
from sft.model.footprint import Footprint, measure_gpu
from sft.model.forward import without_cudnn
from sft.model.save import save_config_and_tokenizer
from sft.model.weights import weight_stream
from sft.run.folder import RunFolder
from sft.sampling.plan import plan_swap
from sft.settings import EngineSettings


@contextmanager
def sft(model, eval_suite, renderer, run):
    size = plan_swap("auto", Footprint.of(model, None, 2), [eval_suite.workload], measure_gpu(model.device), 0).engine
    spec = EngineSpec("random", torch.bfloat16, False, model.device, size.max_model_len, size)
    with open_engine(spec, EngineSettings(), ProcessLauncher(), run.shared_dir, run.logs, Distributed()) as engine:
        engine.start(partial(save_config_and_tokenizer, model, renderer))

        def answer(prompts, limit):
            engine.sleep()
            engine.wake("weights")
            engine.update_weights(weight_stream(model))
            engine.wake("kv_cache")
            return timed(generate)(prompts, limit)

        def generate(prompts, limit):
            greedy = SamplingParams(limit, tuple(renderer.stop_token_ids))
            results = engine.generate([Request(prompt, greedy) for prompt in prompts])
            return sum(len(completion.token_ids) for (completion,) in results)

        yield answer


@contextmanager
def vllm_in_process(model, eval_suite, renderer, run):
    """With the flags that sft would choose, and no detokenizing."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    import vllm

    size = plan_swap("auto", Footprint.of(model, None, 2), [eval_suite.workload], measure_gpu(model.device), 0).engine
    save_config_and_tokenizer(model, renderer, run.shared_dir / "model")
    engine = vllm.LLM(
        str(run.shared_dir / "model"),
        load_format="dummy",
        dtype="bfloat16",
        generation_config="vllm",
        enable_sleep_mode=True,
        compilation_config={"cudagraph_capture_sizes": list(GRAPH_SIZES)},
        max_model_len=size.max_model_len,
        max_num_seqs=size.max_num_seqs,
        max_num_batched_tokens=size.max_num_batched_tokens,
        kv_cache_memory_bytes=size.kv_cache_bytes,
        gpu_memory_utilization=size.gpu_memory_utilization,
    )
    # Its dummy weights are tiny, and a GPU multiplies those at another clock rate.
    engine.apply_model(lambda served: served.load_weights(model.named_parameters()))

    def answer(prompts, limit):
        engine.reset_prefix_cache()
        greedy = vllm.SamplingParams(temperature=0, max_tokens=limit, ignore_eos=True, detokenize=False)
        outputs = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
        return sum(len(output.outputs[0].token_ids) for output in outputs)

    yield timed(answer)


@contextmanager
def transformers_batches(model, eval_suite, renderer, run):
    """Sorted by length, in three batches, which is as few as fit into 80 GB."""

    def answer(prompts, limit):
        prompts = sorted(prompts, key=len)
        size = 440
        count = 0
        for start in range(0, len(prompts), size):
            batch = {"input_ids": prompts[start : start + size]}
            inputs = renderer.tokenizer.pad(batch, padding_side="left", return_tensors="pt").to("cuda")
            with without_cudnn():  # It would build a plan for every new length.
                tokens = model.generate(**inputs, max_new_tokens=limit, do_sample=False, pad_token_id=0)
            count += tokens.numel() - inputs["input_ids"].numel()
        return count

    yield timed(answer)


@contextmanager
def transformers_continuous(model, eval_suite, renderer, run):
    """Without the flash-attn package, every token meets the whole batch's cache, so it is timed on a small batch."""

    def answer(prompts, limit):
        greedy = GenerationConfig(max_new_tokens=limit, do_sample=False, eos_token_id=-1, pad_token_id=0)
        with without_cudnn():
            outputs = model.generate_batch(
                prompts[:128],
                greedy,
                ContinuousBatchingConfig(num_blocks=512, max_batch_tokens=4096),
                persistent_manager=True,
            )
        return sum(len(output.generated_tokens) for output in outputs.values())

    yield timed(answer)
    model.destroy_cached_continuous_batching_manager()


def timed(answer):
    def timed_answer(prompts, limit):
        start = time.perf_counter()
        return answer(prompts, limit), time.perf_counter() - start

    return timed_answer


WAYS = {way.__name__: way for way in (sft, vllm_in_process, transformers_batches, transformers_continuous)}


def measure(way, flags):
    _, test, renderer = load_gsm8k(flags)
    eval_suite, run = gsm8k_eval_suite(test, renderer), RunFolder(flags.scratch.absolute() / "run")
    with WAYS[way](random_model().eval(), eval_suite, renderer, run) as answer:
        prompts = [row.prompt for row in eval_suite.tokens]
        answer([prompt[::-1] for prompt in prompts[:256]], 4)
        tokens, seconds = answer(prompts, eval_suite.sets[0].params.max_tokens)
    return {"seconds": round(seconds, 2), "tokens": tokens, "tokens_a_second": round(tokens / seconds)}


def main():
    flags = parser(__doc__)
    flags.add_argument("--ways", nargs="+", default=list(WAYS), choices=list(WAYS))
    flags = flags.parse_args()
    if len(flags.ways) == 1:
        print(json.dumps(measure(flags.ways[0], flags)))
        return
    results = {}
    for way in flags.ways:
        output = subprocess.run(
            [sys.executable, *sys.argv, "--ways", way], stdout=subprocess.PIPE, text=True, check=True
        )
        results[way] = json.loads(next(line for line in output.stdout.splitlines() if line.startswith('{"seconds"')))
        print(way, results[way], file=sys.stderr)
    for result in results.values() if "vllm_in_process" in results else ():
        result["share_of_vllm"] = round(result["tokens_a_second"] / results["vllm_in_process"]["tokens_a_second"], 3)
    print(json.dumps({"gpu": torch.cuda.get_device_name(), **results}))


if __name__ == "__main__":
    main()
