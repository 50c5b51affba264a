import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma4TextConfig, Qwen3Config

from benchmarks.setting import QWEN3_4B
from sft.data.examples import Exam
from sft.errors import InputError
from sft.training.memory import GIB, Footprint, Gpu, plan_swap
from sft.training.step_plan import plan_step

EXAM = Exam(["id"] * 1319, [[0] * 100] * 1319, ["a"] * 1319, [110] * 1319, 800, 4096)


@pytest.fixture(scope="module")
def footprint():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(Qwen3Config(**QWEN3_4B), dtype=torch.bfloat16)
    return Footprint.of(model, "adamw_8bit", 2)


def plan(footprint, gib, wanted="auto"):
    return plan_swap(wanted, footprint, EXAM, Gpu(80 * GIB, int(gib * GIB)), footprint.training(1024, True))


def test_the_estimate_matches_what_a_4b_model_parked_on_a_gpu(footprint):
    assert footprint.weights + footprint.optimizer == pytest.approx(18.54e9, rel=0.005)


@pytest.mark.parametrize(
    ("gib", "mode"), [(79, "park_nothing"), (40, "park_optimizer"), (32, "park_all"), (28, "cold")]
)
def test_only_what_must_go_is_parked(footprint, gib, mode):
    chosen = plan(footprint, gib)
    staying = {"park_nothing": footprint.weights + footprint.optimizer, "park_optimizer": footprint.weights}
    assert chosen.mode == mode
    assert staying.get(mode, 0) + chosen.engine.gpu_share * 80 * GIB < gib * GIB
    assert chosen.engine.cache_bytes > footprint.cache_per_token * chosen.engine.longest


def test_the_flag_overrides_the_choice_and_what_cannot_fit_is_refused(footprint):
    assert plan(footprint, 79, "park_all").mode == "park_all"
    with pytest.raises(InputError, match="Use --swap park_all"):
        plan(footprint, 30, "park_nothing")


@pytest.mark.parametrize(
    ("gib", "wanted", "graphs"), [(79, "auto", True), (79, "park_all", False), (40, "auto", False)]
)
def test_graphs_are_kept_only_where_the_weights_stay_and_there_is_room(footprint, gib, wanted, graphs):
    chosen = plan_swap(wanted, footprint, EXAM, Gpu(80 * GIB, gib * GIB), 20 * GIB, graphs=18 * GIB)
    assert chosen.keeps_graphs == graphs


def test_a_step_gives_up_speed_only_as_memory_demands(footprint):
    def step(gib, lengths=(120, 190, 260, 500), obstacle=None):
        plan = plan_step(footprint, lengths, 4, Gpu(80 * GIB, gib * GIB), obstacle)
        assert plan.peak < gib * GIB
        return plan.flat_budget, plan.rows, plan.checkpointing

    assert [step(79), step(36), step(31)] == [(1792, 4, False), (512, 4, False), (None, 4, True)]
    assert step(79, [128 << 10], "it is long") == (None, 1, True)
    with pytest.raises(InputError, match="--lora or --qlora"):
        step(24)


def test_a_model_whose_layers_differ_has_a_footprint():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(Gemma4TextConfig())
    assert Footprint.of(model, "adamw_8bit", 2).cache_per_token > 0
