"""Every `TrainStep` gives the loss and gradients of stock TRL."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, MistralConfig, Qwen2Config, Qwen3Config

from sft.training.objectives import Example, Loss
from sft.training.step import TrlStep
from sft.training.step.graphs import CudaGraphStep, graph_inputs
from sft.training.step.loss import ChunkedHead
from sft.training.step.micro_batch import pack
from sft.training.step.packed import PackedStep
from tests.support import tiny
from tests.support.steps import SFT, by_step, by_trl, distance, rows, stock_trainer, with_gradients


def steady(kind=LlamaConfig, lora=False):
    model = tiny.model(kind=kind, attention_dropout=0.0)
    adapter = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(model, adapter) if lora else model


BATCHES = [rows([9, 120, 2, 40]), rows([200, 100, 150], seed=1), rows([5, 30], seed=2)]
KINDS = [LlamaConfig, MistralConfig, Qwen2Config, Qwen3Config]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_each_step_gives_trls_loss_and_gradients(tmp_path, monkeypatch, kind, lora):
    monkeypatch.setattr("sft.training.step.loss.LOGITS_CHUNK", 50)
    trainer = stock_trainer(steady(kind, lora), tmp_path, BATCHES[0])
    model, stock = trainer.model, [by_trl(trainer, batch) for batch in BATCHES]
    for step in (TrlStep(trainer), PackedStep(model, SFT.loss, 256), PackedStep(model, SFT.loss, 256, True)):
        for batch, expected in zip(BATCHES, stock, strict=True):
            torch.testing.assert_close(by_step(step, model, batch), expected, atol=1e-4, rtol=1e-3)


def test_the_packed_step_takes_any_weights_and_loss_and_trls_refuses_them(tmp_path, monkeypatch):
    class Squares(Loss):
        temperature = 2

        def __call__(self, logprobs, weights, sampled=None):
            return ((logprobs + sampled[:, 0]).square() * weights).sum()

    monkeypatch.setattr("sft.training.step.loss.LOGITS_CHUNK", 1)
    example = Example([5, 6, 7, 8], [9, 0, -2, 0.5], sampled=torch.arange(4.0)[:, None])
    trainer = stock_trainer(steady(), tmp_path, BATCHES[0])
    model, step = trainer.model, PackedStep(trainer.model, Squares(), 256)
    ours = with_gradients(model, step.forward_backward(step.collate([example]), example.num_targets))
    model.zero_grad()
    logprobs = (model(torch.tensor([example.input_ids])).logits[0] / 2).log_softmax(-1)
    torch.testing.assert_close(step.logprobs([example]), logprobs[[1, 2], [7, 8]])
    expected = (-2 * (logprobs[1, 7] + 2) ** 2 + 0.5 * (logprobs[2, 8] + 3) ** 2) / 2
    expected.backward()
    torch.testing.assert_close(ours, with_gradients(model, expected), atol=1e-4, rtol=1e-3)
    with pytest.raises(ValueError, match="only token weights of 0 and 1"):
        TrlStep(trainer).collate([example])


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_fused_kernels_and_graphs_are_as_close_to_fp32_as_trl_in_bf16(tmp_path, monkeypatch, kind, lora):
    monkeypatch.setattr("sft.training.step.attention._MIN_CUDNN_TOKENS", 200)
    model = steady(kind, lora).bfloat16().float()
    trainer = stock_trainer(model, tmp_path, BATCHES[0], "cuda")
    exact = [by_trl(trainer, batch) for batch in BATCHES]
    assert distance(by_step(PackedStep(model, SFT.loss, 256), model, BATCHES[0]), exact[0]) < 0.01
    trainer = stock_trainer(model.bfloat16(), tmp_path, BATCHES[0], "cuda")
    allowed = 1.5 * max(distance(by_trl(trainer, batch), wanted) for batch, wanted in zip(BATCHES, exact, strict=True))
    assert allowed < 0.2
    packed = [PackedStep(model, SFT.loss, 256, checkpointing) for checkpointing in (False, True)]
    for step in [*packed, CudaGraphStep(PackedStep(model, SFT.loss, 256), 4, 200)]:
        for batch, wanted in zip(BATCHES, exact, strict=True):
            assert distance(by_step(step, model, batch), wanted) < allowed


@pytest.mark.gpu
def test_padding_up_to_a_far_longer_graph_changes_no_gradient(tmp_path):
    batches = [rows([200, 60]), rows([200, 200, 110, 5], seed=1)]  # They get the graphs of 512 and 1,024 tokens.
    model = steady(Qwen3Config).bfloat16().float()
    trainer = stock_trainer(model, tmp_path, batches[0], "cuda")
    exact = [(batch, by_trl(trainer, batch)) for batch in batches]
    packed = PackedStep(model.bfloat16(), SFT.loss, 1024)
    unpadded = max(distance(by_step(packed, model, batch), wanted) for batch, wanted in exact)
    graphs = CudaGraphStep(packed, 4, 200, least_usual_tokens=1024)
    padded = max(distance(by_step(graphs, model, batch), wanted) for batch, wanted in exact)
    assert padded < 1.5 * unpadded < 0.2


def test_lengths_that_are_seldom_needed_get_few_graphs():
    assert list(map(len, graph_inputs(1792, 1440, 32, 120))) == [1792, 1664, 1536, 1024, 512, 256, 128]
    assert list(map(len, graph_inputs(640, 0, 32, 120))) == [640, 512, 384, 256, 128]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=8), st.integers(3, 16), st.integers(0, 2200))
def test_every_micro_batch_fits_a_graph_and_its_padding_carries_no_loss(lengths, multiples, least_usual):
    max_tokens, sequences = 128 * multiples, [Example([7] * length, [1.0] * length) for length in lengths]
    graphs = {len(one): one for one in graph_inputs(max_tokens, least_usual, len(lengths), max(lengths))}
    parts = pack(sequences, 1, max_tokens, graphs.keys())
    for part in parts:
        graph = graphs[len(part)]
        assert (part.position_ids == 0).sum() == part.max_sequences <= graph.max_sequences
        assert part.position_ids.max() < graph.max_seqlen
        assert torch.equal(part.attention_mask, part.input_ids == 7) and not part.weights[~part.attention_mask].any()
    assert sum(part.weights.sum() for part in parts) == sum(lengths) - len(lengths)


def test_a_last_chunk_of_one_token_is_not_compiled_again(monkeypatch):
    from torch._dynamo.testing import CompileCounter

    counter, model = CompileCounter(), steady()
    compile_and_count = partial(torch.compile, dynamic=True, backend=counter)
    monkeypatch.setattr("sft.training.step.loss.compile_for_any_length", compile_and_count)
    monkeypatch.setattr("sft.training.step.loss.LOGITS_CHUNK", 4)
    hidden, targets = torch.randn(5, model.config.hidden_size), torch.arange(5)
    compiled, eager = (ChunkedHead(model, SFT.loss, compiles).logprobs(hidden, targets) for compiles in (True, False))
    assert torch.equal(compiled, eager) and counter.frame_count == 1


@pytest.mark.parametrize("strategy", ["bfd", "wrapped"])
def test_packs_give_trls_loss_and_gradients(tmp_path, strategy):
    batch = rows([9, 20, 2, 40, 31, 17, 60])
    trainer = stock_trainer(steady(), tmp_path, batch, packing=True, packing_strategy=strategy, max_length=64)
    packs = list(trainer.train_dataset)
    assert len(packs) < len(batch)
    expected = by_trl(trainer, packs)
    for step in (TrlStep(trainer), PackedStep(trainer.model, SFT.loss, 128)):
        torch.testing.assert_close(by_step(step, trainer.model, packs), expected, atol=1e-4, rtol=1e-3)


def test_a_batch_that_runs_out_of_memory_is_split_and_then_recomputed(tmp_path, monkeypatch):
    trainer = stock_trainer(steady(), tmp_path, BATCHES[1])
    expected, fits = by_trl(trainer, BATCHES[1]), {False: 199, True: 200}

    def short_of_memory(step, micro_batch, run=PackedStep.run):
        result = run(step, micro_batch)  # A failed one leaves gradients behind.
        if len(micro_batch) > fits[step.decoder.activation_checkpointing]:
            raise torch.OutOfMemoryError
        return result

    monkeypatch.setattr(PackedStep, "run", short_of_memory)
    step = PackedStep(trainer.model, SFT.loss, 512)
    torch.testing.assert_close(by_step(step, trainer.model, BATCHES[1]), expected, atol=1e-4, rtol=1e-3)
    with pytest.raises(torch.OutOfMemoryError):
        by_step(step, trainer.model, rows([201]))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(2, 32), min_size=1, max_size=9), st.sampled_from([1, 8]))
def test_micro_batches_keep_to_their_limit_and_no_target_crosses_a_row(lengths, multiple):
    batch = rows(lengths)
    parts = pack(SFT.examples(batch, 0), 1, 32, range(0, 33, multiple))
    assert all(len(part) <= 32 and len(part) % multiple == 0 for part in parts)
    assert all((part.position_ids == 0).sum() == part.max_sequences for part in parts)
    tokens, positions, targets, weights = (torch.cat([part.tensors()[at] for part in parts]) for at in range(4))
    assert tokens[tokens > 0].tolist() == [token for row in batch for token in row["input_ids"]]
    assert targets[weights > 0].tolist() == [label for row in batch for label in row["labels"] if label >= 0]
    assert (weights[positions.roll(-1) == 0] == 0).all()


def test_a_run_ends_with_the_same_weights_on_either_path_and_says_which_it_took(job, steady_model):
    recipe = {"model": steady_model, "trainer": {"optim": "sgd"}, "learning_rate": 0.1}
    runs = [job(name=str(fast), fast_step=fast, **recipe)["output_dir"] for fast in (True, False)]
    torch.testing.assert_close(*(tiny.saved_weights(run / "checkpoint-4") for run in runs), atol=1e-5, rtol=1e-4)
    assert "Training: padding-free" in (runs[0] / "logs/train.log").read_text()
    assert "not padding-free, because --fast_step is off" in (runs[1] / "logs/train.log").read_text()


@pytest.mark.gpu
def test_graphs_offloading_and_background_saves_leave_training_untouched(job, steady_model, monkeypatch):
    recipe = {"model": steady_model, "max_steps": 12, "swap": "park_all", "vllm": "--enforce-eager"}
    evaluated = job(name="evaluated", eval_steps=4, **recipe)
    assert evaluated["unscored"] == []
    log = (evaluated["output_dir"] / "logs/train.log").read_text()
    assert "replayed as CUDA graphs. Optimizer: compensated" in log and "Trying again" not in log
    assert len({tiny.evaluation(evaluated["output_dir"], step)["checksum"] for step in (0, 4, 8, 12)}) == 4
    monkeypatch.setattr("sft.training.trainer.Trainer.evaluate", lambda self, **_: {})
    monkeypatch.setattr("sft.engine.vllm.VllmEngine.start", lambda self, write_config: None)
    plain = job(name="plain", trainer={"save_steps": 4}, keep_checkpoints=3, **recipe)
    for step in (evaluated["best_step"], 12):
        assert tiny.same_weights(
            *(tiny.saved_weights(r["output_dir"] / f"checkpoint-{step}") for r in (evaluated, plain))
        )
