"""A checkpoint in MXFP4 or FP8 is, once loaded, the unquantized checkpoint of the same values."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import save_file

from sft import cli
from sft.engine.hosting import _stage
from sft.errors import InputError
from sft.model.footprint import Footprint
from sft.model.info import load_model_info
from sft.model.load import load_model, meta_model
from sft.model.prompting import InferenceRenderers
from sft.model.weights import weight_stream
from sft.settings import ModelSettings, Settings, resolve
from sft.settings.inference import HostingSettings
from tests.support import tiny
from tests.support.families import family_model
from tests.support.quantized import FORMATS, save_quantized, set_quantization


def info_of(folder):
    return load_model_info(resolve(ModelSettings, {"model": str(folder)}))


def streamed(model):
    return {name: tensor for bucket in weight_stream(model) for name, tensor in bucket.items()}


def meta_model_of(folder):
    settings = resolve(Settings, {"model": str(folder), "dataset": "unread.json"})
    return meta_model(info_of(folder), settings, torch.bfloat16)


def is_plain(folder):
    names = tiny.saved_weights(folder)
    has_scales = any("scale" in name or name.endswith("_blocks") for name in names)
    return not has_scales and "quantization_config" not in (folder / "config.json").read_text()


@pytest.mark.parametrize(
    ("family", "format_name", "dtype"),
    [
        ("gpt_oss", "mxfp4", torch.float32),
        ("qwen3_moe", "fp8 blocks", torch.bfloat16),  # An expert has a block and a half of rows.
        ("qwen3_vl_moe", "fp8 blocks", torch.float32),  # Its experts are saved fused.
        ("mistral3", "fp8 per tensor", torch.float32),
        ("llama3", "fp8 of vllm", torch.float32),
        ("glm4_5", "compressed-tensors", torch.bfloat16),
        *(
            pytest.param(family, "fp8 blocks", torch.float32, marks=pytest.mark.slow)
            for family in ("qwen3", "qwen3_5", "qwen3_5_moe", "mixtral", "gemma4_moe", "nemotron_h", "llama4")
        ),
    ],
)
def test_it_loads_and_leaves_as_the_unquantized_checkpoint_of_its_values(tmp_path, caplog, family, format_name, dtype):
    quantized, plain = save_quantized(family_model(family), format_name, tmp_path)
    assert not is_plain(quantized)
    with caplog.at_level(logging.INFO, "sft"):
        model, expected = (load_model(info_of(folder), dtype, False) for folder in (quantized, plain))
    assert caplog.text.count(f"is saved in {'MXFP4' if format_name == 'mxfp4' else 'FP8'}, and is dequantized") == 1
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert tiny.same_weights(streamed(model), streamed(expected))
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert [type(module) for module in model.modules()] == [type(module) for module in expected.modules()]
    model.save_pretrained(tmp_path / "saved")
    assert tiny.saved_weights(tmp_path / "saved").keys() == tiny.saved_weights(plain).keys()
    assert "quantization_config" not in (tmp_path / "saved" / "config.json").read_text()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return save_quantized(tiny.model(), "fp8 blocks", tmp_path_factory.mktemp("fp8"))


def test_the_plan_counts_16_bit_weights(folders):
    quantized, plain = (Footprint.of(meta_model_of(folder), "adamw_torch", 2) for folder in folders)
    assert quantized == plain
    assert quantized.weights == 2 * tiny.model().num_parameters()


@pytest.mark.slow
def test_qlora_rounds_the_dequantized_weights(folders):
    model, expected = (load_model(info_of(folder), torch.float32, False, quantized=True) for folder in folders)
    assert model.is_loaded_in_4bit
    assert model.name_or_path == str(folders[0])
    assert tiny.same_weights(streamed(model), streamed(expected))


def test_a_scale_that_would_be_left_out_is_refused(folders, tmp_path):
    folder = shutil.copytree(folders[0], tmp_path / "model")
    tensors = {name.replace("scale_inv", "global_scale"): t.clone() for name, t in tiny.saved_weights(folder).items()}
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"layout that cannot be read .*weight_global_scale.*the original model"):
        load_model(info_of(folder), torch.float32, False)


_INT4 = {"group_0": {"weights": {"type": "int", "num_bits": 4}}}


@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "awq", "bits": 4},
        {"quant_method": "gptq", "bits": 4},
        {"load_in_4bit": True},
        {"quant_method": "compressed-tensors", "config_groups": _INT4},
        FORMATS["compressed-tensors"][1] | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
    ],
)
def test_other_formats_are_refused_before_the_weights_are_read(folders, tmp_path, quantization):
    folder = shutil.copytree(folders[1], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    set_quantization(folder, quantization)
    with pytest.raises(InputError, match=r"only MXFP4 and FP8 .* Name the original model; --qlora"):
        meta_model_of(folder)


def sft(*words):
    assert cli.run([str(word) for word in words]) == 0


def generate(model, folder, *flags):
    prompts, output = folder / "prompts.jsonl", folder / "answers.jsonl"
    prompts.write_text("".join(f'{{"prompt": "7 colour of {thing}"}}\n' for thing in tiny.COLOURS))
    output.unlink(missing_ok=True)
    sft("generate", "--model", model, "--dataset", prompts, "--output", output, "--max_new_tokens", 8, *flags)
    return [json.loads(line)["answer"] for line in output.read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "format_name", "flags"),
    [
        ("gpt_oss", "mxfp4", {}),
        ("gpt_oss", "mxfp4", {"lora": 4}),
        ("qwen3_moe", "fp8 blocks", {}),
        ("qwen3", "fp8 blocks", {"qlora": 4}),
        ("qwen3", "fp8 blocks", {"lora": 4, "yarn_factor": 2}),  # The run keeps its own copy of the base model.
    ],
)
def test_a_run_on_it_is_the_run_on_the_unquantized_checkpoint(job, tmp_path, family, format_name, flags):
    quantized, plain = save_quantized(family_model(family), format_name, tmp_path)
    expected = job(tiny.scripted(0, 1, 2), "expected", model=plain, **flags)
    with pytest.raises(KeyboardInterrupt):
        job(tiny.scripted(0, 1, KeyboardInterrupt()), model=quantized, **flags)
    result = job(tiny.scripted(2), model=quantized, **flags)
    run, best = result["output_dir"], tiny.saved_weights(expected["best_model"])
    assert result["best_step"] == 4
    assert is_plain(run / "best")
    assert tiny.same_weights(tiny.saved_weights(run / "best"), best)
    assert flags or is_plain(run / "checkpoint-4")

    shutil.rmtree(run / "best")
    sft("export", run / "checkpoint-4", "--format", "merged", "--output", tmp_path / "merged")
    assert is_plain(tmp_path / "merged")
    assert tiny.same_weights(tiny.saved_weights(tmp_path / "merged"), best)

    if "yarn_factor" not in flags:
        assert generate(run / "checkpoint-4", tmp_path) == tiny.evaluation(run, 4)["predictions"]


@pytest.mark.slow
def test_the_engine_of_a_run_or_of_eval_gets_it_dequantized(job, folders, mock_vllm, tmp_path):
    quantized, plain = folders
    configs = []

    def score(predictions, references):
        configs.extend(path.read_text() for path in (tmp_path / "run").glob(".*/model/config.json"))
        return {"final": 0.0}

    first = tiny.evaluation(job(score, model=quantized, engine="process", max_steps=2)["output_dir"], 0)
    assert configs
    assert not any("quantization_config" in config for config in configs)
    assert first["predictions"] == generate(plain, tmp_path) == generate(quantized, tmp_path)

    flags = ("--dataset", tmp_path / "colours.json", "--res_key", "res", "--max_new_tokens", 8)
    sft("eval", "--model", quantized, *flags, "--engine", "process", "--output", tmp_path / "eval.json")
    assert json.loads((tmp_path / "eval.json").read_text())["checksum"] == first["checksum"]


def test_the_vllm_of_generate_and_serve_gets_it_as_published(folders, tmp_path):
    settings = resolve(HostingSettings, {"model": str(folders[0])})
    info = load_model_info(settings)
    assert _stage(settings, info, InferenceRenderers(info).renderer(), tmp_path) == [folders[0] / "model.safetensors"]
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"] == FORMATS["fp8 blocks"][1]
