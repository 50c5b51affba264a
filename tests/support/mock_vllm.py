"""`vllm serve` for tests: real HTTP, a real model, our real worker extension, and vLLM 0.26's bad habits.

tests/engine/test_contract.py holds it to the real one. Faults are switched on through MockControl.
"""

import argparse
import copy
import fcntl
import importlib
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import ThreadingUnixStreamServer
from types import SimpleNamespace
from urllib.parse import parse_qs, urlparse

import mock_plugins  # noqa: F401
import torch
from mock_model import FusedLlama
from mock_sampling import Sampler, refusal
from safetensors.torch import load_file
from tokenizers import Tokenizer

FOLDER = Path(os.environ["MOCK_FOLDER"])
BLOCK = 16
LOCK = threading.Lock()


def note(route, **details):
    with LOCK, (FOLDER / "journal").open("a") as journal:
        journal.write(json.dumps({"route": route, **details}) + "\n")


def fault(name):
    path = FOLDER / f"fault-{name}"
    with (FOLDER / "faults.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Replicas are processes, and share the count.
        left = int(path.read_text()) if path.exists() else 0
        if left:
            path.write_text(str(left - 1))
    return left > 0


def hang():
    threading.Event().wait()


class Engine:
    device = torch.device("cpu")
    vllm_config = SimpleNamespace(kv_transfer_config=None)

    def __init__(self, flags, rank=0):
        self.flags, self.rank = flags, rank
        size = getattr(flags, "tensor_parallel_size", 1)
        self.parallel_config = SimpleNamespace(world_size=size, data_parallel_size=1)
        config, self.vision = json.loads(Path(flags.model, "config.json").read_text()), None
        if "vision_config" in config:
            from mock_vision import VisionModel  # It imports transformers, which takes seconds.

            self.vision = VisionModel(flags.model)
        self.model = self.vision.model if self.vision else FusedLlama(config)
        self.tokenizer = Tokenizer.from_file(str(Path(flags.model, "tokenizer.json")))
        self.asleep = set()
        self.naps = 0
        self.awake = threading.Event()
        self.awake.set()
        self.prefix_cache = {}

    @property
    def model_config(self):
        flags = self.flags
        config = json.loads(Path(flags.model, "config.json").read_text()) | flags.hf_overrides
        return SimpleNamespace(
            hf_config=SimpleNamespace(to_json_string=lambda use_diff: json.dumps(config)),
            dtype=f"torch.{flags.dtype}",
            quantization=flags.quantization,
            max_model_len=flags.max_model_len,
            get_diff_sampling_param=lambda: {} if flags.generation_config == "vllm" else {"repetition_penalty": 1.1},
        )

    def get_model(self):
        return self.model

    def sleep(self, level):
        if self.asleep:  # Half awake, it stays as it is.
            return
        self.asleep = {"weights", "kv_cache"}
        self.naps += 1
        self.awake.clear()
        self.prefix_cache.clear()
        for weight in self.model.parameters() if level == 2 else ():
            weight.zero_()

    def pause(self):
        self.naps += 1
        self.awake.clear()

    def wake(self, tags):
        if set(tags) <= self.asleep and not fault("stay_asleep"):
            self.asleep -= set(tags or self.asleep)
        if not self.asleep:
            self.awake.set()

    def rpc(self, method, arguments, keywords):
        if method == "reload_weights":
            return (
                self.model.load_weights(load_file(Path(keywords["weights_path"], "model.safetensors")).items()) and {}
            )
        action = json.loads(arguments[0])["do"]
        if "weights" in self.asleep and action not in ("probe", "describe"):
            os._exit(1)  # Writing to unmapped GPU memory.
        if action == "take" and fault("ignore_weights"):
            return {}
        if action == "take" and fault("crash_in_weight_sync"):
            os._exit(1)
        if action == "take" and fault("out_of_memory"):
            return {"error": "OutOfMemoryError: CUDA out of memory"}
        if action == "finish" and fault("unloaded"):
            next(self.model.parameters()).data.fill_(torch.nan)
        if action == "take" and fault("unknown_weight"):
            return {"error": "KeyError: 'layers.0.mlp.experts.gate_up_proj'"}
        return getattr(self, method)(*arguments)

    def answer(self, prompt, limit, sampler, images=()):
        """Yields tokens, then the finish reason. A cached prefix keeps answering from the weights it met."""
        naps, tokens = self.naps, []
        model = self.model
        if len(prompt) > BLOCK:
            model = self.prefix_cache.setdefault(tuple(prompt[:BLOCK]), copy.deepcopy(model))
        while len(tokens) < limit:
            tokens.append(sampler.pick(model.next_logits(prompt + tokens, *images), tokens))
            if self.naps != naps:
                yield "abort"
                return
            yield tokens[-1]
            if sampler.stops(tokens):
                yield "stop"
                return
        yield "length"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, content=None, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def do_GET(self):
        route = urlparse(self.path).path
        if not self.has_key():
            self.reply({"error": "Unauthorized"}, 401)
        elif route == "/version":
            self.reply({"version": "0.26.0"})
        elif route == "/v1/models":
            self.reply({"data": [{"id": engine.flags.served_model_name, "parent": None}]})
        elif route == "/server_info" and os.environ.get("VLLM_SERVER_DEV_MODE") != "1":
            self.reply({"detail": "Not Found"}, 404)
        elif route == "/server_info" and fault("no_pip"):
            self.reply({"error": {"message": "Could not collect pip list output"}}, 500)
        elif route == "/server_info":
            self.reply({"vllm_config": {"parallel_config": {"worker_extension_cls": flags.worker_extension_cls}}})
        else:
            self.reply({"is_sleeping": not engine.awake.is_set()} if route == "/is_sleeping" else None)

    def has_key(self):
        key = getattr(engine.flags, "api_key", None)
        return not key or not self.path.startswith("/v1") or self.headers["Authorization"] == f"Bearer {key}"

    def do_POST(self):
        url = urlparse(self.path)
        query = parse_qs(url.query)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        note(url.path, query=query, body=body)
        if not self.has_key():
            return self.reply({"error": "Unauthorized"}, 401)
        if url.path == "/v1/completions":
            return self.complete(body)
        if url.path == "/v1/chat/completions":
            return self.chat(body)
        if os.environ.get("VLLM_SERVER_DEV_MODE") != "1":
            return self.reply(status=404)
        if url.path == "/collective_rpc":
            if body["method"] == "sft_call" and not flags.worker_extension_cls:
                return self.reply({"error": {"message": "Call to collective_rpc method failed"}}, 500)
            arguments = body["method"], body.get("args"), body.get("kwargs")
            # Workers on a link wait for one another. Otherwise they take turns, so that faults fall as planned.
            with ThreadPoolExecutor(len(workers) if '"link"' in str(arguments) else 1) as pool:
                results = list(pool.map(lambda worker: worker.rpc(*arguments), workers))
            return self.reply({"results": results[:1] if fault("one_reply") else results})
        if url.path == "/sleep":
            engine.sleep(int(query["level"][0]))
        elif url.path == "/pause":
            engine.pause()
        elif url.path == "/resume":
            engine.awake.set()
        elif url.path == "/wake_up":
            engine.wake(query.get("tags", []))
        elif url.path == "/reset_prefix_cache":
            if not (is_stuck := fault("stuck_prefix_cache")):
                engine.prefix_cache.clear()
            return self.reply({"success": not is_stuck})
        elif url.path == "/reset_encoder_cache":
            engine.vision.encoded.clear()
        else:
            return self.reply(status=404)
        return self.reply()

    def chat(self, body):
        if not engine.flags.trust_request_chat_template:
            return self.reply({"error": {"message": "Chat template is passed with request", "code": 400}}, 400)
        with LOCK:
            prompt, images = engine.vision.read(body)
        prompt = prompt[1:] if fault("other_image_tokens") else prompt
        return self.complete(body | {"prompt": [prompt]}, [images * (not fault("blind"))])

    def complete(self, body, images=()):
        prompts, limit = body["prompt"], body.get("max_tokens", 16)
        if len(prompts) > 1024 or max(map(len, prompts)) + limit > engine.flags.max_model_len:
            return self.reply({"error": {"message": "the request is too long"}}, 400)
        if body["model"] not in engine.flags.served_model_name:
            return self.reply({"error": {"message": f"The model `{body['model']}` does not exist."}}, 404)
        if getattr(engine.flags, "skip_tokenizer_init", False) and {"stop", "structured_outputs"} & body.keys():
            return self.reply({"error": {"message": "That requires a tokenizer.", "code": 400}}, 400)
        is_probe = len(prompts) == 1
        while not is_probe and (FOLDER / "held").exists():
            time.sleep(0.01)
        if not is_probe and fault("crash_after_probe"):
            os._exit(1)
        if not is_probe and fault("no_kernel"):
            print("torch.AcceleratorError: CUDA error: no kernel image is available for execution on the device")
            return self.reply({"error": {"message": "EngineCore encountered an issue"}}, 500)
        if reason := refusal(body):
            return self.reply({"error": {"message": reason, "code": 400}}, 400)
        if fault("status_500"):
            return self.reply({"error": {"message": "EngineCore encountered an issue"}}, 500)
        engine.awake.wait()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        samples = body.get("n", 1)
        prompts = [prompt for prompt in prompts for _ in range(samples)]
        indices = list(range(len(prompts)))
        if fault("reorder"):
            indices.reverse()
        if fault("short_reply"):
            indices.pop()
        garbage, crashes, hangs, errs, aborts = map(fault, ["garbage", "crash", "hang", "error_event", "abort"])
        for index, prompt in reversed(list(zip(indices, prompts, strict=False))):
            echo = {"prompt_token_ids": prompt}  # A chat has it beside the choices.
            choice = {"index": index, "token_ids": []}
            self.send({"choices": [choice], **echo} if images else {"choices": [choice | echo]})
            sampler = Sampler(body, index % samples, engine.tokenizer)
            pieces = [3] * limit + ["length"] if garbage else engine.answer(prompt, limit, sampler, images)
            for piece in pieces:
                if crashes:
                    os._exit(1)
                if hangs:
                    hang()
                if errs:
                    return self.send({"error": {"message": "Internal server error", "code": 500}})
                piece = "abort" if isinstance(piece, str) and aborts else piece
                ending = {"finish_reason": piece} if isinstance(piece, str) else {"token_ids": [piece]}
                if "logprobs" in body and "token_ids" in ending and not fault("no_logprob"):
                    ending["logprobs"] = {"token_logprobs": [sampler.logprob]}
                self.send({"choices": [{"index": index, "text": "\u2028", "stop_reason": sampler.matched, **ending}]})
        self.wfile.write(b"data: [DONE]\n\n")

    def send(self, chunk):
        self.wfile.write(f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--uds")
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("--api-key")
    parser.add_argument("--served-model-name")
    parser.add_argument("--worker-extension-cls", default="")
    parser.add_argument("--generation-config")
    parser.add_argument("--dtype")
    parser.add_argument("--quantization")
    parser.add_argument("--hf-overrides", type=json.loads, default={})
    parser.add_argument("--max-model-len", type=int, required=True)
    parser.add_argument("--trust-request-chat-template", action="store_true")
    parser.add_argument("--skip-tokenizer-init", action="store_true")
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    flags, _ = parser.parse_known_args()
    flags.served_model_name = flags.served_model_name or flags.model
    worker = subprocess.Popen(["sleep", "3600"])  # Like vLLM's worker, it does not watch its parent.
    note(
        "start",
        argv=sys.argv[1:],
        config=json.loads(Path(flags.model, "config.json").read_text()),
        pids=[os.getpid(), worker.pid],
    )
    if fault("die_at_start"):
        sys.exit("ValueError: Free memory on device is less than desired\nRuntimeError: Engine core failed")
    if fault("unknown_architecture"):
        sys.exit(
            "(APIServer pid=7) pydantic_core._pydantic_core.ValidationError: 1 validation error for ModelConfig\n"
            "(APIServer pid=7)   Value error, Model architectures ['Novel'] are not supported for now. "
            "Supported architectures: dict_keys(['AfmoeForCausalLM'])"
        )
    if fault("hang_at_start"):
        hang()
    module, _, name = flags.worker_extension_cls.rpartition(".")
    extended = type("Worker", (Engine, getattr(importlib.import_module(module), name)) if name else (Engine,), {})
    workers = [extended(flags, rank) for rank in range(flags.tensor_parallel_size)]  # Each holds the whole model.
    engine = workers[-1]  # The first meets the faults that are injected once.
    kind = ThreadingUnixStreamServer if flags.uds else ThreadingHTTPServer
    kind.request_queue_size = 128
    kind(flags.uds or (flags.host, flags.port), Handler).serve_forever()
