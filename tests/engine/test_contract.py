"""What we rely on in vLLM. Every test runs on the mock, and under `make test-gpu` on the real one."""

import os
import re
import shutil
import threading
from contextlib import ExitStack, contextmanager
from importlib.metadata import version

import pytest
import torch

from sft.data.chat.renderer import Renderer
from sft.engine.transformers import TransformersEngine
from sft.engine.transport import checksum_of, send_files
from sft.engine.worker.checksum import Checksum
from sft.errors import EngineError, InputError, RequestRefused
from sft.model.weights import weight_stream
from sft.sampling.check import check_logits, raise_first
from tests.support import tiny
from tests.support.engines import expected, generate, make_requests, running
from tests.support.mock_control import MockControl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STOPS = Renderer(tiny.tokenizer()).stop_token_ids
PROMPTS = [[5, 6, 7], [9] * 40, [11], [20, 30]]
MAX_TOKENS = [6, 3, 6, 4]
REQUESTS = make_requests(PROMPTS, MAX_TOKENS, STOPS)
PROBE = REQUESTS[2]


@contextmanager
def memory_churn():
    """Take and free GPU memory, as a careless trainer might while vLLM starts."""
    done = threading.Event()

    def churn():
        while DEVICE == "cuda" and not done.wait(0.2):
            held = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
            done.wait(0.2)
            del held
            torch.cuda.empty_cache()

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.fixture(scope="module", params=["mock", pytest.param("real", marks=pytest.mark.vllm)])
def engine(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch, memory_churn():
            if request.param == "mock":
                patch.setenv("PATH", f"{MockControl(folder / 'mock').folder}{os.pathsep}{os.environ['PATH']}")
            assert shutil.which("vllm"), "these tests need a real `vllm` on PATH"
            started = stack.enter_context(running(folder))
        started.is_real_on_gpu = request.param == "real" and DEVICE == "cuda"
        # On a CPU it frees nothing. 0.36 keeps any block that has more than parameters in it, as a tiny model's has.
        started.drops_weights = request.param == "mock" or (DEVICE == "cuda" and version("vllm") < "0.33")
        yield started


def model(seed):
    return tiny.model(seed).to(DEVICE)


def check_probe(model, request, completion):
    raise_first(check_logits(model, request, [completion]))


def wake(engine):
    engine.wake("weights")
    engine.wake("kv_cache")


def test_answers_equal_those_of_transformers_for_each_new_set_of_weights(engine):
    answers = []
    for seed in (1, 2):
        assert engine.update_weights(weight_stream(model(seed), 40_000)) == checksum_of(weight_stream(model(seed)))
        answers.append(generate(engine, REQUESTS))
        assert answers[-1] == expected(model(seed), REQUESTS)
    assert answers[0] != answers[1]


def test_ipc_is_chosen_where_it_works_and_carries_the_same_weights(engine):
    try:
        reason = engine.server.try_ipc()
        assert engine.server.uses_ipc == engine.is_real_on_gpu, reason
        assert bool(reason) != engine.server.uses_ipc
        engine.update_weights(weight_stream(model(3), 40_000))
        assert generate(engine, REQUESTS) == expected(model(3), REQUESTS)
    finally:
        engine.server.uses_ipc = False


def test_a_long_shared_prefix_is_not_served_from_the_last_weights(engine):
    shared = [n % 200 + 5 for n in range(300)]
    requests = make_requests([[*shared, last] for last in (7, 8, 9)], 8, STOPS)
    for seed in (4, 5):
        engine.update_weights(weight_stream(model(seed)))
        assert generate(engine, requests) == expected(model(seed), requests)


def test_a_stop_token_ends_the_answer_and_is_returned(engine):
    engine.update_weights(weight_stream(model(1)))
    (free,) = generate(engine, make_requests([[5, 6, 7]], 2, STOPS))
    (stopped,) = generate(engine, make_requests([[5, 6, 7]], 2, [free.token_ids[0]]))
    assert (free.finish_reason, stopped.finish_reason, stopped.token_ids) == ("length", "stop", free.token_ids[:1])


def texts(answers):
    return [Renderer(tiny.tokenizer()).decode(answer.token_ids) for answer in answers]


@pytest.mark.parametrize("temperature", [1, 0.6])
def test_sampled_tokens_come_with_their_log_probabilities_after_the_temperature(engine, temperature):
    engine.update_weights(weight_stream(model(1)))
    requests = make_requests([[5, 6, 7]], 70, STOPS, temperature=temperature, seed=1, n=2, logprobs=True)
    for answer in [*generate(engine, requests), *expected(model(1), requests)]:
        tokens = torch.tensor([[5, 6, 7, *answer.token_ids]], device=DEVICE)
        logprobs = (model(1)(tokens).logits[0, 2:-1] / temperature).log_softmax(-1).gather(1, tokens[0, 3:, None])
        assert answer.logprobs == pytest.approx(logprobs[:, 0].tolist(), abs=0.01)


def test_a_seed_repeats_the_samples_and_no_two_prompts_or_samples_share_their_draws(engine):
    engine.update_weights(weight_stream(model(1)))
    requests = make_requests([[5, 6, 7]] * 3, 6, STOPS, temperature=1.5, seed=1, n=4)
    first = generate(engine, requests)
    assert len({tuple(answer.token_ids) for answer in first}) == len(first) == 12
    assert generate(engine, requests) == first
    assert generate(engine, make_requests([[5, 6, 7]] * 3, 6, STOPS, temperature=1.5, seed=2, n=4)) != first


def test_samples_come_back_beside_their_prompt_and_the_probe_last(engine):
    """A tiny top_p leaves only the greedy token."""
    engine.update_weights(weight_stream(model(1)))
    requests = [*make_requests(PROMPTS, MAX_TOKENS, STOPS, temperature=1, top_p=1e-4, n=2), PROBE]
    greedy = expected(model(1), REQUESTS)
    assert generate(engine, requests) == [*(answer for answer in greedy for _ in range(2)), greedy[2]]


def test_a_stop_string_ends_the_answer_where_transformers_ends_it(engine):
    engine.update_weights(weight_stream(model(1)))
    prompts = [[n] for n in range(5, 25)]
    free = make_requests(prompts, 12, STOPS)
    stops = sorted({match for text in texts(generate(engine, free)) for match in re.findall("[a-z]{2}", text)})[:3]
    requests = make_requests(prompts, 12, STOPS, stop=tuple(stops))
    answers = generate(engine, requests)
    assert answers == generate(TransformersEngine(model(1), tiny.tokenizer()), requests)
    assert any(answer.finish_reason == "stop" and answer.token_ids[-1] not in STOPS for answer in answers)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"choice": ["blue", "green"]}, "blue|green"),
        ({"regex": "[0-9]{3}-[ab]"}, "[0-9]{3}-[ab]"),
        ({"grammar": 'root ::= "yes" | "no"'}, "yes|no"),
        ({"json": {"enum": ["up", 7]}}, '"up"|7'),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_constrained_answers_fit_and_their_probe_passes_the_logits_check(engine, constraint, pattern):
    engine.update_weights(weight_stream(model(1)))
    requests = [*make_requests(PROMPTS, 12, STOPS, structured_outputs=constraint), *make_requests([[11]], 12, STOPS)]
    *answers, probe = generate(engine, requests)
    assert all(re.fullmatch(pattern, text) for text in texts(answers)), texts(answers)
    assert {answer.finish_reason for answer in answers} == {"stop"}
    check_probe(model(1), requests[-1], probe)
    with pytest.raises(EngineError, match="not one that this step's model would give"):
        check_probe(model(2), requests[-1], probe)


def test_a_constraint_that_does_not_compile_is_bad_input_and_the_engine_lives_on(engine):
    engine.update_weights(weight_stream(model(1)))
    with pytest.raises(InputError, match="vLLM refuses the regex"):
        generate(engine, make_requests(PROMPTS, MAX_TOKENS, STOPS, structured_outputs={"regex": "(a"}))
    assert generate(engine, REQUESTS) == expected(model(1), REQUESTS)


def test_more_prompts_than_one_request_takes_come_back_in_order(engine):
    requests = make_requests([[n % 251 + 3, n % 7 + 3] for n in range(1100)], 1, STOPS)
    engine.update_weights(weight_stream(model(1)))
    pairs = zip(generate(engine, requests), expected(model(1), requests), strict=True)
    # On a GPU, a few of so many choices are ties that round the other way.
    assert sum(ours != theirs for ours, theirs in pairs) <= (11 if engine.is_real_on_gpu else 0)


def test_sleep_drops_the_weights_and_a_load_restores_them(engine):
    engine.update_weights(weight_stream(model(1)))
    engine.sleep()
    assert engine.server.client.request("GET", "/health").is_success
    wake(engine)
    if engine.drops_weights:
        assert generate(engine, REQUESTS) != expected(model(1), REQUESTS)
    engine.sleep()
    engine.wake("weights")
    engine.update_weights(weight_stream(model(2)))
    engine.wake("kv_cache")
    assert generate(engine, REQUESTS) == expected(model(2), REQUESTS)


def test_a_wrong_tag_wakes_nothing_and_says_nothing(engine):
    engine.sleep()
    engine.server.client.request("POST", "/wake_up", params={"tags": "cache"})
    assert engine.server.client.request("GET", "/is_sleeping").json() == {"is_sleeping": True}
    wake(engine)


def test_sleep_aborts_a_running_answer_which_is_then_no_answer(engine):
    parrot = tiny.model(initializer_range=0.002).to(DEVICE)  # Repeats its prompt's last token without end.
    engine.update_weights(weight_stream(parrot))
    with pytest.raises(EngineError, match="finish reason abort"):
        # It goes to sleep as soon as the shorter answer is in.
        generate(engine, make_requests([[5], [6]], [100, 500], STOPS), on_completion=engine.sleep)
    wake(engine)


def test_a_request_past_the_length_limit_gives_no_answer(engine):
    """Some versions of vLLM refuse it, and others cut the answer short."""
    with pytest.raises(EngineError):
        generate(engine, make_requests([[5] * 510], 50, []))


def test_a_prompt_longer_than_the_context_is_refused_and_the_others_can_go_on(engine):
    engine.update_weights(weight_stream(model(1)))
    requests = make_requests([[5] * 600, [11]], 6, STOPS)
    with pytest.raises(RequestRefused):
        generate(engine, requests)
    refused = []
    results = list(engine.generate(requests, on_refusal=lambda request, error: refused.append(request.number)))
    assert (results, refused) == ([[], expected(model(1), requests[1:])], [1])


@pytest.mark.parametrize("missing", ["model.norm.weight", "model.layers.1.mlp.down_proj.weight"])
def test_a_missing_tensor_is_named(engine, missing):
    (bucket,) = weight_stream(model(1))
    del bucket[missing]
    with pytest.raises(EngineError, match=missing.split(".")[-2]):
        engine.update_weights([bucket])


def test_a_missing_part_of_a_fused_parameter_is_noticed(engine):
    (bucket,) = weight_stream(model(1))
    del bucket["model.layers.0.self_attn.k_proj.weight"]
    with pytest.raises(EngineError, match="self_attn"):
        engine.update_weights([bucket])


def test_other_weights_than_those_sent_fail_the_checksum(engine):
    sent = Checksum()
    for name, tensor in next(weight_stream(model(1))).items():
        sent.add(name, tensor)
    with pytest.raises(EngineError, match="other weights"):
        engine.server.client.load_weights(send_files(weight_stream(model(2)), engine.server.spec.shared_dir), sent)


def test_a_tensor_that_matches_no_parameter_is_an_error(engine):
    """Last, because an engine whose load broke off is good only for stopping."""
    (bucket,) = weight_stream(model(1))
    with pytest.raises(EngineError, match="could not take"):
        engine.update_weights([bucket | {"stray.lora_A.weight": torch.ones(2, device=DEVICE)}])
