"""A real vision-language model, taught on drawn pictures and answered by real vLLM."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import sft
from tests.support import drawings, tiny

QUESTION = "What colour is the shape?"
NAMES = {colour: f"{colour} paint" for colour in drawings.NAMES}
_DOWNLOAD = """
from huggingface_hub import snapshot_download
print(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", ignore_patterns=["onnx/*"]))
"""


@pytest.fixture
def smolvlm(tmp_path):
    """Its processor makes one tile of an image, where the original makes up to 17."""
    online = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    printed = subprocess.run([sys.executable, "-c", _DOWNLOAD], env=online, stdout=subprocess.PIPE).stdout
    if not printed:
        pytest.skip("SmolVLM-256M-Instruct is not in the cache and cannot be downloaded")
    one_tile = {"do_image_splitting": False, "size": {"longest_edge": 512}}
    (folder := tmp_path / "smolvlm").mkdir()
    for path in Path(printed.decode().strip()).iterdir():
        if path.name == "preprocessor_config.json":
            (folder / path.name).write_text(json.dumps(json.loads(path.read_text()) | one_tile))
        else:
            (folder / path.name).symlink_to(path)
    return folder


@pytest.mark.vllm
def test_smolvlm_learns_to_name_pictures(smolvlm, tmp_path):
    dataset = drawings.write_dataset(tmp_path, each=8, scored=2, question=QUESTION, names=NAMES)
    recipe = {"lora": 8, "learning_rate": 1e-3, "batch_size": 2, "max_steps": 12, "eval_steps": 12, "max_new_tokens": 8}
    recipe |= {"lora_target_modules": "all-linear"}
    engine = {"engine": "process", "vllm": "--enforce-eager"}
    run = sft.train_and_evaluate(smolvlm, dataset, None, "res", output_dir=tmp_path / "run", **recipe, **engine)
    first, last = (tiny.evaluation(run["output_dir"], step) for step in (0, 12))
    assert last["decoding"]["engine"] == "vllm"
    assert first["metrics"]["final"] == 0
    assert last["metrics"]["final"] == 1

    best = run["output_dir"] / "best"
    model, processor = AutoModelForImageTextToText.from_pretrained(best), AutoProcessor.from_pretrained(best)
    image = Image.open(drawings.draw(tmp_path / "new.png", "green", seed="new"))
    asked = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]}]
    inputs = processor.apply_chat_template(
        asked, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    with torch.no_grad():
        answer = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    assert processor.decode(answer) == " green paint<end_of_utterance>"
