"""The one retry policy, as each sampler applies it."""

from functools import partial

import pytest

from sft.data.chat.renderer import Renderer
from sft.distributed.context import Distributed
from sft.errors import EngineError, RequestRefused
from sft.model.footprint import Footprint
from sft.model.save import save_config_and_tokenizer
from sft.sampling.factory import make_sampler
from sft.sampling.offload import Offloader
from sft.sampling.plan import Workload, plan_swap
from sft.sampling.sampler import Timer
from tests.support import tiny
from tests.support.engines import expected, make_requests
from tests.support.fake_engine import FakeEngine

REQUESTS = make_requests([[5, 6], [7, 8, 9]], 3)
NO_KERNEL = EngineError("CUDA error: no kernel image is available for execution on the device")


def sampler_with(colocated, *failures):
    model, engine, renderer = tiny.model(), FakeEngine(), Renderer(tiny.tokenizer())
    engine.failures = list(failures)
    swap = plan_swap("park_all", Footprint.of(model, None, 4), [Workload(9, 512)], None, 0) if colocated else None
    engine.start(partial(save_config_and_tokenizer, model, renderer))
    if colocated:
        engine.sleep()
    return make_sampler(engine, model, renderer, swap, Offloader(model.device), lambda: None, Distributed()), engine


def sample(sampler, background=False):
    samples = sampler.submit(REQUESTS, Timer(), background).result()
    assert [one for completions in samples.completions for one in completions] == expected(tiny.model(), REQUESTS)


def starts(engine):
    return [call for call in engine.calls if call.startswith("start")]


@pytest.mark.parametrize(
    ("colocated", "failures", "started"),
    [(True, 1, ["start"] * 2), (True, 2, ["start", "start", "start cold"]), (False, 2, ["start"] * 3)],
)
def test_a_failed_engine_is_replaced_and_a_colocated_one_at_last_by_a_cold_one(colocated, failures, started, caplog):
    sampler, engine = sampler_with(colocated, *[EngineError("it crashed")] * failures)
    sample(sampler)
    assert (starts(engine), engine.cold) == (started, "start cold" in started)
    assert caplog.text.count("it crashed. Trying again") == failures


@pytest.mark.parametrize("colocated", [True, False])
def test_the_third_failure_is_raised_and_the_next_try_begins_afresh(colocated):
    sampler, engine = sampler_with(colocated, *map(EngineError, "abc"))
    with pytest.raises(EngineError, match="scored: c"):
        sample(sampler)
    assert tiny.same_weights(sampler.model.state_dict(), tiny.model().state_dict())
    sample(sampler)
    assert starts(engine)[3:] == ["start"]


@pytest.mark.parametrize(("colocated", "background"), [(True, False), (False, False), (False, True)])
def test_a_refused_request_is_not_sent_again_and_costs_no_restart(colocated, background):
    sampler, engine = sampler_with(colocated, RequestRefused("status 400"))
    with pytest.raises(RequestRefused):
        sample(sampler, background)
    sample(sampler, background)
    assert starts(engine) == ["start"]


def test_after_a_refusal_in_the_cold_swap_the_next_try_begins_afresh():
    sampler, engine = sampler_with(True, EngineError("a"), EngineError("b"), RequestRefused("status 400"))
    with pytest.raises(RequestRefused):
        sample(sampler)
    sample(sampler)
    assert starts(engine)[2:] == ["start cold", "start"]


def test_in_the_background_the_same_engine_is_asked_once_more_since_the_weights_have_moved_on():
    sampler, engine = sampler_with(False, EngineError("a"))
    sample(sampler, background=True)
    engine.failures = [EngineError("b"), EngineError("c")]
    with pytest.raises(EngineError, match="c"):
        sample(sampler, background=True)
    assert engine.calls == ["start", "stop"]


@pytest.mark.parametrize(("colocated", "background"), [(True, False), (False, False), (False, True)])
def test_a_lasting_fault_is_tried_again_only_once_the_model_has_been_answered(colocated, background):
    sampler, engine = sampler_with(colocated, NO_KERNEL)
    with pytest.raises(EngineError, match=r"cannot be scored: CUDA error.*Use a vLLM that is built for this GPU"):
        sample(sampler, background)
    assert (starts(engine), sampler.has_answered) == (["start"], False)
    sample(sampler, background)
    engine.failures = [NO_KERNEL]
    sample(sampler, background)
    assert sampler.has_answered and not engine.failures


def test_after_a_first_evaluation_that_failed_in_the_background_the_next_is_waited_for():
    sampler, engine = sampler_with(False, *map(EngineError, "abcde"))
    with pytest.raises(EngineError, match=r"^b$"):
        sample(sampler, background=True)
    with pytest.raises(EngineError, match="cannot be scored: e"):
        sampler.submit(REQUESTS, Timer(), background=True)
    assert len(starts(engine)) == 4
