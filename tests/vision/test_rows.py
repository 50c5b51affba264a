"""From rows with images to tokens and batches."""

import base64
import io
import json
import shutil
from functools import partial

import pytest
import torch
from PIL import Image
from transformers import PaliGemmaConfig
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from sft import cli
from sft.data import dataset
from sft.data.dataset import get_multi_modal_prompt
from sft.data.tokens import IGNORE_INDEX
from sft.data.vision import ImageProcessor
from sft.errors import InputError
from sft.training.train import read_images
from tests.support import drawings, tiny, tiny_vision
from tests.support.jobs import prepare, prompts

ROW = {"prompt": "colour of", "image": "blue.png", "res": "sky"}
TEXT_ROW = {"prompt": "ping", "res": "yes"}
CHAT = {
    "messages": [
        {"role": "user", "content": "colour of <image>"},
        {"role": "assistant", "content": "sky"},
        {"role": "user", "content": "<image> and"},
        {"role": "assistant", "content": "coal"},
    ],
    "images": ["blue.png", "red.png"],
}


@pytest.fixture
def prepared(vision_model, tmp_path):
    drawings.draw(tmp_path / "blue.png", "blue")
    drawings.draw(tmp_path / "red.png", "red", size=(96, 32))

    def prepared(train, test=(ROW,), **flags):
        (tmp_path / "d.json").write_text(json.dumps({"train": train, "test": test}))
        usual = {"model": vision_model(), "dataset": tmp_path / "d.json", "output_dir": tmp_path / "run"}
        return prepare(**usual | flags, engine="transformers")

    return prepared


def trained(job):
    return [
        job.eval_suite.renderer.detokenize([t for t in labels if t != IGNORE_INDEX])
        for labels in job.training.dataset["labels"]
    ]


def batch_of(job):
    rows, pad = list(job.training.dataset), DataCollatorForLanguageModeling(0)
    return pad(rows) | read_images(job, pad, rows)


def multi_modal_prompt(job, sequence):
    return get_multi_modal_prompt(job.inputs.splits.training, job.eval_suite.renderer.image_processor, sequence)


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_tokens_match_the_processor_and_only_answers_have_loss(prepared, vision_model, tmp_path, family):
    job = prepared([CHAT], [CHAT], model=vision_model(family))
    (tokens,), (prompt,) = job.training.dataset["input_ids"], prompts(job.eval_suite)
    assert tokens[: len(prompt)] == prompt
    assert trained(job) == ["sky<|end|>coal<|end|>"]
    processor = job.eval_suite.renderer.image_processor.processor
    text = processor.apply_chat_template(
        job.eval_suite.renderer.template.format_messages(job.eval_suite.rows[0].turns)
    ).removesuffix("\n")
    images = [Image.open(tmp_path / name) for name in CHAT["images"]]
    theirs, ours = processor(text=[text], images=[images], return_tensors="pt"), batch_of(job)
    assert all(torch.equal(ours[name], tensor) for name, tensor in theirs.items())


def test_inspect_counts_an_images_tokens(vision_model, tmp_path, capsys):
    dataset = drawings.write_dataset(tmp_path, each=1, scored=1)
    assert cli.run(["inspect", "--model", str(vision_model("llava")), "--dataset", str(dataset)]) == 0
    assert "<image>[16 times]colour of the<|end|>\n<|start|>assistant\n[[sky<|end|>]]" in capsys.readouterr().out


def test_each_sequence_of_a_rewritten_conversation_has_its_own_images(prepared, tmp_path):
    rewriting = tiny_vision.template().replace("<|start|>", "<|start|>{{ '!' if loop.last }}", 1)
    (tmp_path / "t.jinja").write_text(rewriting)
    job = prepared([CHAT], chat_template=tmp_path / "t.jinja")
    assert [len(multi_modal_prompt(job, sequence).images) for sequence in job.training.dataset] == [1, 2]


def test_a_cut_row_keeps_whole_images_or_none(prepared):
    whole, seen = len(prepared([CHAT]).training.dataset["labels"][0]), set()
    text = {"messages": [{"role": "user", "content": "ping"}, {"role": "assistant", "content": "yes"}]}
    for limit in range(whole, 11, -3):
        job = prepared([CHAT, text], max_length=limit, bad_rows="cut")
        multi_modal = job.training.has_images and multi_modal_prompt(job, job.training.dataset[0])
        seen.add(len(multi_modal.images) if multi_modal else 0)
        if multi_modal:
            image_tokens = (
                batch_of(job)["input_ids"] == job.eval_suite.renderer.image_processor.processor.image_token_id
            ).sum()
            assert image_tokens == 4 * len(multi_modal.images)
    assert seen == {0, 1, 2}


def test_tools_rendered_as_text_keep_the_image_position(prepared):
    row = ROW | {"tools": [{"type": "function", "function": {"name": "look"}}]}
    multi_modal = prepared([row], [row]).eval_suite.requests[0].multi_modal
    assert '{"name": "look"}\n\n<image>colour of<|end|>' in multi_modal.text


def test_cached_tokens_find_embedded_images_and_follow_the_processor(prepared, vision_model, tmp_path, monkeypatch):
    monkeypatch.setattr(
        dataset, "cached_assets_path", partial(dataset.cached_assets_path, assets_dir=tmp_path / "cache")
    )
    monkeypatch.setattr(dataset, "MIN_ROWS_TO_CACHE", 1)
    from_file = batch_of(prepared([ROW]))
    url = "data:image/png;base64," + base64.b64encode((tmp_path / "blue.png").read_bytes()).decode()
    (tmp_path / "blue.png").unlink()
    rows = [ROW | {"image": url}]
    assert torch.equal(batch_of(prepared(rows, rows))["pixel_values"], from_file["pixel_values"])
    other = shutil.copytree(vision_model(), tmp_path / "other")
    (other / "processor_config.json").write_text('{"processor_class": "Idefics3Processor", "image_seq_len": 5}')
    assert batch_of(prepared(rows, rows, model=other))["input_ids"].numel() == from_file["input_ids"].numel() + 1


@pytest.mark.parametrize("kind", ["turned", "transparent", "palette", "16 bits"])
def test_the_engine_is_sent_the_pixels_that_training_sees(prepared, tmp_path, kind):
    exif = Image.Exif()
    exif[274] = 6
    image, options, size, colour = {
        "turned": (Image.new("RGB", (8, 4), "red"), {"exif": exif}, (4, 8), (255, 0, 0)),
        "transparent": (Image.new("RGBA", (8, 4)), {}, (8, 4), (255, 255, 255)),
        "palette": (Image.new("P", (8, 4)), {"transparency": 0}, (8, 4), (255, 255, 255)),
        "16 bits": (Image.new("I;16", (8, 4), 257 * 100), {}, (8, 4), (100, 100, 100)),
    }[kind]
    image.save(tmp_path / "blue.png", **options)
    (image_ref,) = prepared([ROW]).eval_suite.requests[0].multi_modal.images
    sent = Image.open(io.BytesIO(base64.b64decode(image_ref.data_url().partition(",")[2])))
    assert [(one.size, one.getpixel((0, 0))) for one in (image_ref.pixels(), sent)] == [(size, colour)] * 2
    assert not sent.getexif()


def test_an_image_that_changes_during_the_run_ends_it(prepared, tmp_path):
    job = prepared([ROW])
    drawings.draw(tmp_path / "blue.png", "green")
    with pytest.raises(InputError, match=r"blue\.png has changed since the rows were read"):
        batch_of(job)


def test_an_image_that_the_processor_rejects_makes_a_bad_row(prepared, vision_model, tmp_path):
    Image.new("RGB", (900, 2)).save(tmp_path / "thin.png")
    rows, model = [ROW, ROW | {"image": "thin.png"}], vision_model("qwen2_vl")
    with pytest.raises(InputError, match=r"row 2 is refused by its processor .*aspect ratio"):
        prepared(rows, model=model)
    assert trained(prepared(rows, model=model, bad_rows="drop")) == ["sky<|end|>"]


def test_setups_that_would_drop_the_images_are_refused(prepared, vision_model, model_dir, tmp_path):
    with pytest.raises(InputError, match="row 2 has an image, and the model takes only text"):
        prepared([TEXT_ROW, ROW], model=model_dir, bad_rows="drop")
    with pytest.raises(InputError, match="--trainer sets packing"):
        prepared([ROW], trainer={"packing": True})
    with pytest.raises(InputError, match="row 1 holds '<image>'"):
        prepared([{"prompt": "<image>", "res": "sky"}])
    (tmp_path / "t.jinja").write_text(tiny.TEMPLATE)
    with pytest.raises(InputError, match="row 1 has 1 images, for which it prints 0 marks"):
        prepared([ROW], chat_template=tmp_path / "t.jinja")
    bare = shutil.copytree(vision_model(), tmp_path / "bare", ignore=shutil.ignore_patterns("*processor*"))
    with pytest.raises(InputError, match=r"The rows have images, and the processor of .* cannot be loaded"):
        prepared([ROW], model=bare)
    with pytest.raises(InputError, match="cannot give images to a paligemma model"):
        _ = ImageProcessor(str(bare), None, PaliGemmaConfig()).processor


def test_the_plan_is_for_the_row_with_the_most_image_tokens(prepared):
    two = ROW | {"image": ["blue.png", "blue.png"]}
    long_text = TEXT_ROW | {"prompt": "ping " * 60}
    none, one, most = (
        prepared([long_text, *rows]).footprint.activations.tower for rows in ([], [ROW], [ROW, two, ROW])
    )
    assert none.saved.linear == 0 < one.saved.linear
    assert most.saved.linear == pytest.approx(2 * one.saved.linear, rel=0.05)
