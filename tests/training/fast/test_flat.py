import pytest
import torch
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, LlamaConfig, MistralConfig, Qwen2Config, Qwen3Config
from trl import SFTConfig

from sft.training.fast.flat import why_not_flat
from sft.training.fast.passes import POSITIONS, TARGETS, TOKENS, PassCollator
from sft.training.fast.trainer import FastTrainer
from tests.support import tiny


def rows(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    tokens = [torch.randint(3, 300, (n,), generator=generator).tolist() for n in lengths]
    return [{"input_ids": ids, "labels": [-100] * (len(ids) // 2) + ids[len(ids) // 2 :]} for ids in tokens]


def arguments(folder, device="cpu", **more):
    return SFTConfig(str(folder), **{"use_cpu": device == "cpu", "bf16": False, "gradient_checkpointing": False} | more)


def step(trainer, batch):
    trainer.model.zero_grad()
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer.training_step(trainer.model, trainer.data_collator(batch))
    return loss.item(), {name: p.grad.clone() for name, p in trainer.model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", [LlamaConfig, MistralConfig, Qwen2Config, Qwen3Config])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_flat_passes_give_trls_loss_and_gradients(tmp_path, device, kind, lora):
    model = tiny.model(kind=kind, attention_dropout=0.0)
    if lora:
        model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    batches = [rows([9, 120, 2, 40]), rows([200, 100, 150], seed=1), rows([5, 30], seed=2)]
    trainer = FastTrainer(
        model,
        arguments(tmp_path, device),
        train_dataset=Dataset.from_list(batches[0]),
        processing_class=tiny.tokenizer(),
    )
    trainer.create_optimizer()
    plain = [step(trainer, batch) for batch in batches]
    for graphs in {False, device == "cuda"}:
        trainer.take_flat_steps(256, graphs)
        for batch, (loss, gradients) in zip(batches, plain, strict=True):
            flat_loss, flat_gradients = step(trainer, batch)
            assert flat_loss == pytest.approx(loss, rel=1e-4)
            torch.testing.assert_close(flat_gradients, gradients, atol=1e-4, rtol=1e-3)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(2, 32), min_size=1, max_size=9), st.sampled_from([1, 8]))
def test_passes_keep_to_the_budget_and_no_target_crosses_a_row(lengths, multiple):
    batch = rows(lengths)
    passes = PassCollator(32, multiple)(batch)["passes"].tensors
    assert all(lines.shape[1] <= 32 and lines.shape[1] % multiple == 0 for lines in passes)
    lines = torch.cat(passes, 1)
    assert lines[TOKENS][lines[TOKENS] > 0].tolist() == [token for row in batch for token in row["input_ids"]]
    assert lines[TARGETS][lines[TARGETS] >= 0].tolist() == [x for row in batch for x in row["labels"] if x >= 0]
    assert (lines[TARGETS][lines[POSITIONS].roll(-1) == 0] == -100).all()


@pytest.mark.parametrize(
    ("config", "options", "longest", "reason"),
    [
        (GPT2Config(), {}, 9, "gpt2"),
        (LlamaConfig(attention_dropout=0.1), {}, 9, "dropout"),
        (MistralConfig(sliding_window=8), {}, 9, "9 tokens"),
        (LlamaConfig(), {}, 3000, "3000 tokens"),
        (LlamaConfig(), {"loss_type": "dft"}, 9, "loss_type"),
        (LlamaConfig(), {"neftune_noise_alpha": 5}, 9, "neftune"),
    ],
)
def test_what_would_change_the_step_takes_the_plain_path(tmp_path, config, options, longest, reason):
    assert reason in why_not_flat(config, arguments(tmp_path, **options), longest)


@pytest.fixture
def steady_model(tmp_path):
    tiny.model(attention_dropout=0.0).save_pretrained(tmp_path / "steady")
    tiny.tokenizer().save_pretrained(tmp_path / "steady")
    return tmp_path / "steady"


def test_a_run_ends_with_the_same_weights_on_either_path_and_says_which_it_took(job, steady_model):
    recipe = {"model": steady_model, "trainer": {"optim": "sgd"}, "learning_rate": 0.1}
    runs = [job(name=str(fast), fast_step=fast, **recipe)["output_dir"] for fast in (True, False)]
    torch.testing.assert_close(*(tiny.saved_weights(run / "checkpoint-4") for run in runs), atol=1e-5, rtol=1e-4)
    assert "Step: rows end to end" in (runs[0] / "logs/train.log").read_text()
    assert "not the fast one, because --fast_step is off" in (runs[1] / "logs/train.log").read_text()


@pytest.mark.gpu
def test_graphs_parking_and_background_saves_leave_training_untouched(job, steady_model, monkeypatch):
    recipe = {"model": steady_model, "max_steps": 12, "swap": "park_optimizer", "vllm": "--enforce-eager"}
    evaluated = job(name="evaluated", eval_steps=4, **recipe)
    assert evaluated["unscored"] == []
    assert "CUDA graphs" in (evaluated["output_dir"] / "logs/train.log").read_text()
    monkeypatch.setattr("sft.training.trainer.EvaluatingTrainer.evaluate", lambda self, **_: {})
    plain = job(name="plain", trainer={"save_steps": 4}, keep_checkpoints=3, **recipe)
    for step in (evaluated["best_step"], 12):
        assert tiny.same_weights(
            *(tiny.saved_weights(r["output_dir"] / f"checkpoint-{step}") for r in (evaluated, plain))
        )
