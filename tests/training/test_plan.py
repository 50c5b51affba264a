"""The memory plan, as tables."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, Qwen3Config

from benchmarks.setting import QWEN3_4B, QWEN3_14B
from sft.errors import InputError
from sft.model.footprint import COMPENSATED, GIB, Footprint, Gpu
from sft.model.lora import cast_adapter
from sft.model.new_adapter import add_adapter
from sft.sampling.plan import Workload, plan_swap
from sft.settings import RecipeSettings
from sft.training.plan import Hardware, PlanOptions, plan
from sft.training.step.check import suits_long_graphs
from tests.support.published import on_meta, published_config

GSM8K = Workload(longest=900, context=4096, sequences=1319, usual_length=336)
LENGTHS = (120, 190, 260, 500)


def llama(layers, hidden, mlp, heads):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp, "num_attention_heads": heads}
    return LlamaConfig(**sizes, num_key_value_heads=8, vocab_size=128256)


CONFIGS = {
    "3b": llama(28, 3072, 8192, 24),
    "4b": Qwen3Config(**QWEN3_4B),
    "14b": Qwen3Config(**QWEN3_14B),
    "32b": llama(64, 5120, 27648, 40),
    "70b": llama(80, 8192, 28672, 64),
}


@cache
def footprint(name, optim=COMPENSATED):
    """`name` is a size, and maybe `lora` or `qlora` after it."""
    size, _, adapter = name.partition(" ")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(CONFIGS[size], dtype=torch.bfloat16)
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")) if adapter else model
    if adapter == "qlora":
        cast_adapter(model, torch.bfloat16)
    return Footprint.of(model, optim, 2, quantized=adapter == "qlora")


def gpu(gib):
    """The trainer's CUDA context takes the rest."""
    return Gpu(80 * GIB, int((gib - 0.6) * GIB))


def on_one(name, gib, lengths=LENGTHS, workloads=(GSM8K,), ram=0, **options):
    options = PlanOptions(**{"batch_size": 4, "allow_graphs": False} | options)
    return plan(footprint(name), Hardware(gpu(gib), ram_per_snapshot=ram), lengths, workloads, options)


def on_many(name, world_size, tp_sizes=(1, 2, 4, 8), sharding=(False, True)):
    options = PlanOptions(batch_size=8, sharding=sharding, tensor_parallel_sizes=tp_sizes)
    hardware = Hardware(Gpu(79 * GIB, 77 * GIB), world_size=world_size)
    return plan(footprint(name), hardware, [120, 190, 500], [GSM8K], options)


def test_the_estimate_matches_what_a_4b_model_offloaded_from_a_gpu():
    model = footprint("4b", "adamw_8bit")
    assert model.weights + model.optimizer == pytest.approx(18.54e9, rel=0.005)


@cache
def published(name):
    return Footprint.of(on_meta(published_config(name)), None, 2)


def engine_plan(model, workload, gib=79):
    return plan_swap("auto", model, [workload], gpu(gib), model.weights)


def test_a_hybrid_gets_a_state_for_each_sequence_or_fewer_sequences():
    model, block = published("qwen3.5-4b"), 8 * 528 * 4096  # A sequence takes three for states, and one for keys.
    roomy = engine_plan(model, Workload(200, 4096, 100, 100)).engine
    assert (roomy.max_num_seqs, roomy.kv_cache_bytes // block >= 400) == (100, True)
    for gib in (30, 40, 79):
        engine = engine_plan(model, GSM8K, gib).engine
        assert 64 < engine.max_num_seqs <= engine.kv_cache_bytes // block // 4


def test_a_window_bounds_what_long_rows_take():
    model, long = published("gemma3-4b"), Workload(65_536, 131_072, 16, 65_536)
    without_windows = 34 * 4096 * 65_536 * 16
    assert engine_plan(model, long).engine.kv_cache_bytes == pytest.approx(without_windows * 5 / 34, rel=0.1)


def test_a_sync_needs_room_for_copies_of_a_layers_experts():
    model = published("gpt-oss-20b")
    assert model.layer_experts == 32 * (3 * 2880 * 2880 + 3 * 2880) * 2
    assert not engine_plan(replace(model, layer_experts=0), GSM8K, 88).offload_before_sync
    assert engine_plan(model, GSM8K, 88).offload_before_sync


def test_the_largest_tensor_need_not_be_the_token_embeddings():
    assert published("gemma4-e2b").largest_tensor == 262_144 * 35 * 256 * 2


def test_a_step_needs_room_for_a_second_gradient_of_the_embeddings_of_each_layer():
    model = Footprint.of(on_meta(published_config("gemma4-e2b")), COMPENSATED, 2)
    assert model.table_gradients == model.largest_tensor
    for peak in (model.packed_step_peak, model.trl_step_peak):
        assert peak(128, True) > model.training_state + model.largest_tensor + GIB
    assert footprint("4b").table_gradients == published("gemma4-e2b").table_gradients == 0


def test_the_check_of_a_step_needs_room_for_one_layer_of_merged_experts():
    adapted = add_adapter(on_meta(published_config("gpt-oss-20b")), RecipeSettings(lora=2))
    model = Footprint.of(adapted, None, 2)
    assert 3 < (model.packed_step_peak(128, False) - model.training_state) / model.layer_experts < 4


def test_vllms_vision_encoder_takes_room_from_the_kv_cache():
    model = published("gemma3-4b")
    blind = replace(model, activations=replace(model.activations, encoder_per_token=0))
    with_encoder, without = (engine_plan(sizes, GSM8K, 64).engine.kv_cache_bytes for sizes in (model, blind))
    assert 2 * GIB < without - with_encoder < 6 * GIB


@pytest.mark.parametrize(
    ("name", "gib", "wanted", "mode", "offload_before_sync", "fp8"),
    [
        ("4b", 79, "auto", "park_nothing", False, False),
        ("4b", 79, "park_all", "park_all", False, False),
        ("4b", 40, "auto", "park_optimizer", False, False),
        ("4b", 32, "auto", "park_all", False, False),
        ("4b", 30, "auto", "cold", False, False),
        ("4b qlora", 16, "auto", "park_all", False, False),
        ("4b qlora", 12, "auto", "park_all", True, False),
        ("14b qlora", 40, "auto", "park_all", True, False),
        ("14b qlora", 24, "auto", "park_all", True, True),
        ("14b qlora", 20, "auto", "park_all", True, True),
    ],
)
def test_only_what_must_go_is_offloaded_and_fp8_comes_last(name, gib, wanted, mode, offload_before_sync, fp8):
    model, chosen = footprint(name), on_one(name, gib, swap=wanted)
    swap, engine = chosen.swap, chosen.swap.engine
    assert (swap.mode, swap.offload_before_sync, engine.fp8) == (mode, offload_before_sync, fp8)
    assert ("FP8" in str(swap)) == fp8
    staying = model.weights + model.optimizer - chosen.offloaded_bytes
    assert staying + engine.gpu_memory_utilization * 80 * GIB < gib * GIB
    assert engine.kv_cache_bytes > model.kv_cache.usual(engine.max_model_len)


@pytest.mark.parametrize(
    ("gib", "lengths", "why_not_packed", "max_tokens", "micro_batch_size", "activation_checkpointing"),
    [
        (79, LENGTHS, None, 1792, 4, False),
        (35, LENGTHS, None, 512, 4, False),
        (34, LENGTHS, None, 1792, 4, True),
        (79, [128 << 10], None, 128 << 10, 4, True),
        (79, LENGTHS, "dropout", None, 4, False),
        (36, LENGTHS, "dropout", None, 4, True),
        (79, [128 << 10], "dropout", None, 1, True),
    ],
)
def test_a_step_gives_up_speed_only_as_memory_demands(
    gib, lengths, why_not_packed, max_tokens, micro_batch_size, activation_checkpointing
):
    step = on_one("4b", gib, lengths, why_not_packed=why_not_packed).step
    assert (step.max_tokens, step.micro_batch_size) == (max_tokens, micro_batch_size)
    assert step.activation_checkpointing == activation_checkpointing
    assert step.peak < gib * GIB


@pytest.mark.parametrize(("gib", "wanted", "kept"), [(79, "auto", True), (79, "park_all", True), (36, "auto", False)])
def test_graphs_are_kept_where_there_is_room(gib, wanted, kept):
    peak = on_one("4b", gib).step.peak
    assert plan_swap(wanted, footprint("4b"), [GSM8K], gpu(gib), peak, graph_bytes=7 * GIB).keeps_graphs == kept


@pytest.mark.parametrize(
    ("engine", "gib", "graphs"),
    [("colocated", 79, True), ("remote", 79, True), ("remote", 40, False), ("transformers", 79, False)],
)
def test_graphs_need_room_for_a_weight_sync_beside_them(engine, gib, graphs):
    chosen = on_one("4b", gib, engine=engine, allow_graphs=True)
    assert (chosen.cuda_graphs, chosen.swap is not None) == (graphs, engine == "colocated")


@pytest.mark.parametrize(("ram", "adapter", "background"), [(20, False, True), (19, False, False), (20, True, False)])
def test_a_checkpoint_is_saved_in_the_background_if_ram_holds_a_copy(ram, adapter, background):
    chosen = on_one("4b", 79, ram=ram * GIB, adapter=adapter)
    assert (chosen.saves_in_background, chosen.pinned_bytes > 0) == (background, background)


def test_only_random_batches_that_fit_one_micro_batch_have_a_least_usual_length():
    def least(**options):
        return on_one("4b", 79, lengths=(90, 110), **options).step.least_usual_tokens

    assert least(batch_size=16) == 1600 - 2.5 * 4 * 10
    assert least(batch_size=16, random_batches=False) == least(batch_size=128) == 0


def test_the_engine_is_sized_for_the_largest_of_its_workloads():
    small, long = Workload(200, 4096, 10, 100), Workload(3000, 4096)
    alone, with_others = (on_one("4b", 79, workloads=all_).swap.engine for all_ in ([GSM8K], [small, GSM8K, long]))
    assert (alone.max_model_len, with_others.max_model_len) == (1024, 3072)
    assert alone.max_num_seqs == with_others.max_num_seqs == 1319


@pytest.mark.parametrize(
    ("name", "world_size", "tp_sizes", "sharded", "tp_size", "mode", "graphs"),
    [
        ("3b", 8, (1, 2, 4, 8), False, 1, "park_nothing", True),
        ("32b", 8, (1, 2, 4, 8), True, 2, "park_nothing", False),
        ("70b lora", 8, (1, 2, 4, 8), True, 4, "park_nothing", False),
        ("70b", 8, (1, 2, 4, 8), True, 8, "cold", False),
        ("70b", 64, (1, 2, 4, 8, 16, 32, 64), True, 4, "park_nothing", False),
        ("70b lora", 10, (1, 2), True, 2, "cold", False),
    ],
)
def test_a_model_is_sharded_and_its_engine_tensor_parallel_only_if_a_copy_does_not_fit(
    name, world_size, tp_sizes, sharded, tp_size, mode, graphs
):
    chosen = on_many(name, world_size, tp_sizes)
    engine = chosen.swap.engine
    assert (chosen.sharded, engine.tensor_parallel_size, chosen.swap.mode) == (sharded, tp_size, mode)
    assert (chosen.cuda_graphs, engine.fp8) == (graphs, False)


@pytest.mark.parametrize(
    ("make_plan", "message"),
    [
        (lambda: on_one("4b", 31, swap="park_nothing"), "Leave out --swap"),
        (lambda: on_one("14b qlora", 18), "smaller model, free the GPU, or use --engine transformers"),
        (lambda: on_one("4b", 16), "--lora or --qlora"),
        (lambda: on_many("70b", 2, (1, 2)), "add more with --gpus"),
        (lambda: on_many("32b", 8, sharding=(False,)), "Training needs about"),
    ],
)
def test_what_cannot_fit_is_refused_with_a_remedy(make_plan, message):
    with pytest.raises(InputError, match=message):
        make_plan()


@pytest.mark.parametrize(("gib", "in_ram"), [(32, (0, 0)), (28, (3, 5)), (24, (7, 9)), (22, (9, 11))])
def test_as_a_last_resort_some_of_the_optimizers_state_stays_in_ram(gib, in_ram):
    chosen = on_one("4b", gib, ram=100 * GIB)
    assert in_ram[0] <= chosen.optimizer_in_ram / GIB <= in_ram[1]
    assert chosen.footprint.optimizer + chosen.optimizer_in_ram == footprint("4b").optimizer
    assert chosen.swap.mode != "cold" and not chosen.swap.engine.fp8 and chosen.step.peak < (gib - 2) * GIB
    assert ("offloaded to RAM" in chosen.describe_step(COMPENSATED)) == (not chosen.saves_in_background) == (gib < 32)


def test_only_the_compensated_optimizer_can_keep_its_state_in_ram():
    with pytest.raises(InputError, match="--lora or --qlora"):
        plan(footprint("4b", "adamw_8bit"), Hardware(gpu(24)), LENGTHS, [GSM8K], PlanOptions(batch_size=4))


@pytest.mark.parametrize(
    ("name", "lengths", "options", "max_tokens", "cuda_graphs"),
    [
        ("4b lora", LENGTHS, {}, 4096, True),
        ("4b qlora", LENGTHS, {}, 4096, True),
        ("4b", LENGTHS, {}, 8192, False),
        ("14b qlora", LENGTHS, {}, 8192, False),
        ("4b lora", LENGTHS, {"allow_graphs": False}, 8192, False),
        ("4b lora", LENGTHS, {"engine": "transformers"}, 8192, False),
        ("4b lora", LENGTHS, {"suits_long_graphs": False}, 8192, False),
        ("4b lora", [200, 5000], {}, 8192, False),
    ],
)
def test_a_long_step_is_split_for_graphs_if_it_would_wait_for_its_launches(
    name, lengths, options, max_tokens, cuda_graphs
):
    options = PlanOptions(batch_size=32, adapter="lora" in name, **{"suits_long_graphs": True} | options)
    chosen = plan(footprint(name), Hardware(Gpu(140 * GIB, 139 * GIB)), lengths, [GSM8K], options)
    assert (chosen.step.max_tokens, chosen.cuda_graphs) == (max_tokens, cuda_graphs)


@pytest.mark.parametrize(("gib", "cuda_graphs"), [(80, True), (70, False)])
def test_it_is_not_split_if_the_graphs_would_take_kv_cache_that_vllm_needs(gib, cuda_graphs):
    options = PlanOptions(batch_size=32, adapter=True, suits_long_graphs=True)
    assert plan(footprint("4b lora"), Hardware(gpu(gib)), LENGTHS, [GSM8K], options).cuda_graphs == cuda_graphs


@pytest.mark.parametrize(
    ("config", "suits"),
    [
        ({"model_type": "qwen3"}, True),
        ({"model_type": "gemma3_text"}, True),
        ({"model_type": "gemma2"}, False),
        ({"model_type": "gemma4_text"}, False),
        ({"model_type": "mixtral"}, False),
        ({"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}, False),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_only_dense_models_with_flash_attention_are_sure_to_suit_long_graphs(config, suits):
    assert suits_long_graphs(on_meta(AutoConfig.for_model(**config, num_hidden_layers=2))) == suits


def test_qlora_has_graphs_too():
    assert on_one("4b qlora", 79, adapter=True, allow_graphs=True).cuda_graphs
