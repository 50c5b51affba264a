"""Vision-language models of four families with random weights, saved as the Hub has them."""

import json

import torch
import transformers

from tests.support import tiny

_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
_TOWER |= {"image_size": 32, "patch_size": 8, "initializer_range": 0.1}
_CONTROLS = (
    *("<|start|>", "<|end|>", "<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"),
    *("<boi>", "<eoi>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"),
)
_MARKS = {"gemma3": "<boi>", "qwen2_vl": "<|vision_start|><|image_pad|><|vision_end|>"}
FAMILIES = ("idefics3", "llava", "gemma3", "qwen2_vl")


def template(mark="<image>"):
    parts = (
        "{% for part in message['content'] %}"
        f"{{{{ '{mark}' if part['type'] == 'image' else part['text'] }}}}{{% endfor %}}"
    )
    return tiny.TEMPLATE.replace("{{ message['content'] }}", parts)


def save(folder, family="idefics3"):
    """Only the processor has the chat template, as in many models."""
    named = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"} if family == "gemma3" else {}
    tokenizer = tiny.tokenizer(None, _CONTROLS, pad_token="<|eos|>", extra_special_tokens=named)
    config, images, processor = _parts(family, _TEXT | {"vocab_size": len(tokenizer)}, tokenizer.get_vocab())
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(family, **config))
    if family == "gemma3":  # It starts at zero, and would let nothing of an image through.
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    chat = {"chat_template": template(_MARKS.get(family, "<image>"))}
    for name, content in (("preprocessor_config", images), ("processor_config", processor), ("chat_template", chat)):
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def _parts(family, text, ids):
    """The model's config, the image processor's and the processor's."""
    config = {"text_config": text, "vision_config": _TOWER}
    edge, square = {"longest_edge": 32}, {"height": 32, "width": 32}
    if family == "idefics3":
        config |= {"text_config": text | {"model_type": "llama"}, "pad_token_id": 0}
        return (
            config | {"image_token_id": ids["<image>"], "scale_factor": 2},
            {"image_processor_type": "Idefics3ImageProcessor", "size": edge, "max_image_size": edge},
            {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        )
    if family == "llava":
        as_clip = {"num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
        return (
            config | {"image_token_index": ids["<image>"], "vision_feature_layer": -1},
            {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 32}, "crop_size": square},
            {"processor_class": "LlavaProcessor", "patch_size": 8} | as_clip,
        )
    if family == "gemma3":
        marks = {"image_token_index": ids["<image>"], "boi_token_index": ids["<boi>"], "eoi_token_index": ids["<eoi>"]}
        return (
            config | marks | {"text_config": text | {"head_dim": 32}, "mm_tokens_per_image": 4},
            {"image_processor_type": "Gemma3ImageProcessor", "size": square},
            {"processor_class": "Gemma3Processor", "image_seq_length": 4},
        )
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 6, 6]}
    return (
        {
            "text_config": text | {"rope_parameters": rope},
            "vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 1, "patch_size": 8},
            "image_token_id": ids["<|image_pad|>"],
            "video_token_id": ids["<|video_pad|>"],
            "vision_start_token_id": ids["<|vision_start|>"],
            "vision_end_token_id": ids["<|vision_end|>"],
        },
        {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 8, "min_pixels": 256, "max_pixels": 4096},
        {"processor_class": "Qwen2VLProcessor"},
    )
