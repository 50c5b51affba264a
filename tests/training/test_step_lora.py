"""LoRA's layers in the padding-free step, also in 4 bits and compiled."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Qwen2Config
from transformers.models.qwen2.modeling_qwen2 import Qwen2MLP

from sft.model.load import nf4_config
from sft.training.step.graphs import CudaGraphStep
from sft.training.step.packed import PackedStep
from tests.support import tiny
from tests.support.steps import SFT, by_step, by_trl, distance, rows, stock_trainer

BATCHES = [rows([9, 120, 2, 40]), rows([200, 100, 150], seed=1)]


def adapted(model, rank=4, **options):
    options |= {"r": rank, "lora_alpha": 1.5 * rank, "target_modules": "all-linear", "init_lora_weights": False}
    return get_peft_model(model, LoraConfig(**options))


def with_biases():
    model = tiny.model(kind=Qwen2Config, attention_dropout=0.0)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model


@pytest.mark.parametrize(
    "options",
    [{"use_rslora": True}, {"use_dora": True}, {"rank_pattern": {"v_proj": 2}}, {"bias": "all"}, {"lora_bias": True}],
)
def test_each_kind_of_adapter_gets_pefts_gradients_also_after_it_has_changed(tmp_path, options):
    trainer = stock_trainer(adapted(with_biases(), **options), tmp_path, BATCHES[0])
    model, step = trainer.model, PackedStep(trainer.model, SFT.loss, 256)
    for batch in BATCHES:
        torch.testing.assert_close(by_step(step, model, batch), by_trl(trainer, batch), atol=1e-4, rtol=1e-3)
        trainer.optimizer.step()


def test_a_layer_compiles_as_one_graph_that_all_layers_lengths_and_ranks_share(tmp_path, monkeypatch):
    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend("aot_eager")
    forward = torch.compile(Qwen2MLP.forward, backend=counter, dynamic=True, fullgraph=True)
    for rank in (4, 10):
        trainer = stock_trainer(adapted(with_biases(), rank), tmp_path, BATCHES[0])
        step = PackedStep(trainer.model, SFT.loss, 256)
        layers = step.decoder._decoder.layers
        for layer in layers:
            monkeypatch.setattr(layer.mlp, "forward", lambda inputs, mlp=layer.mlp: forward(mlp, inputs))
        with torch._dynamo.config.patch(specialize_float=True):
            for batch in BATCHES:
                expected = by_trl(trainer, batch)
                torch.testing.assert_close(by_step(step, trainer.model, batch), expected, atol=1e-4, rtol=1e-3)
    assert len(layers) > 1 and counter.frame_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(6, 11), (64, 64), (1030, 2560)])
def test_4_bit_weights_are_dequantized_as_bitsandbytes_does(shape):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    from sft.training.step.dequantize import dequantize_4bit as ours

    weight = torch.randn(shape, device="cuda", dtype=torch.bfloat16, generator=torch.Generator("cuda").manual_seed(0))
    packed, state = quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    scales = state.absmax, state.state2.code, state.state2.absmax, state.offset
    assert torch.equal(ours(packed, state.code, *scales).view(shape), dequantize_4bit(packed, state))


@pytest.mark.gpu
def test_qlora_compiled_and_captured_gives_pefts_gradients(tmp_path):
    with_biases().save_pretrained(tmp_path / "base")
    options = {"dtype": torch.bfloat16, "device_map": "cuda:0", "quantization_config": nf4_config(torch.bfloat16)}
    model = adapted(AutoModelForCausalLM.from_pretrained(tmp_path / "base", **options))
    trainer = stock_trainer(model, tmp_path, BATCHES[0], "cuda")
    expected = [by_trl(trainer, batch) for batch in BATCHES]
    packed = [PackedStep(model, SFT.loss, 256, checkpointing) for checkpointing in (False, True)]
    for step in [*packed, CudaGraphStep(PackedStep(model, SFT.loss, 256), 4, 200)]:
        for batch, wanted in zip(BATCHES, expected, strict=True):
            assert distance(by_step(step, model, batch), wanted) < 0.1


def test_layers_that_usually_share_an_input_are_right_on_others_and_in_any_order():
    model = adapted(with_biases())
    decoder = PackedStep(model, SFT.loss, 256).decoder
    stock, ours = model.get_base_model().model.layers[0].self_attn, decoder._decoder.layers[0].self_attn
    first, second = torch.randn(2, 1, 5, model.config.hidden_size)
    with torch.no_grad(), decoder._lora.running():
        for name, inputs in [("v", first), ("v", first), ("q", first), ("k", second), ("q", first), ("k", first)]:
            torch.testing.assert_close(*(getattr(side, f"{name}_proj")(inputs) for side in (ours, stock)))
