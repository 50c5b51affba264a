"""Real models and tokenizers, small enough to train in a test."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message['role'] }}\n{{ message['content'] }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
COLOURS = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black"}
_WORDS = "user assistant system ping colour of the four and a half yes Lima".split()  # noqa: SIM905


def tokenizer(template=TEMPLATE, controls=("<|start|>", "<|end|>"), **special):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    words = [*_WORDS, *COLOURS, *COLOURS.values()]
    core.train_from_iterator(
        [*words, " ".join(words), "\n\n", "\n\n\n"],
        trainers.BpeTrainer(
            special_tokens=["<|eos|>", *controls],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        ),
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **{"eos_token": "<|eos|>"} | special)


def model(seed=0, kind=LlamaConfig, **changes):
    shape = {
        "vocab_size": len(tokenizer()),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "max_position_embeddings": 512,
        "initializer_range": 0.1,
        "attention_dropout": 0.1,  # So that a disturbed random state changes the weights.
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "eos_token_id": 0,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(kind(**shape | changes)).eval()


def write_dataset(path):
    def rows(numbers):
        return [{"prompt": f"{n} colour of {thing}", "res": c} for n in numbers for thing, c in COLOURS.items()]

    path.write_text(json.dumps({"train": rows(range(6)), "test": rows([7])}))
    return path


def saved_weights(folder):
    weights = {name: t for path in Path(folder).glob("*.safetensors") for name, t in load_file(path).items()}
    assert weights, f"no weights in {folder}"
    return weights


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def evaluation(folder, step):
    return json.loads((Path(folder) / "eval_steps" / f"eval_{step}.json").read_text())


def scripted(*scores):
    """A score function that passes its trial, then returns or raises each of `scores` in turn."""
    remaining = [1.0, *scores]

    def score(predictions, references):
        value = remaining.pop(0)
        if isinstance(value, BaseException):
            raise value
        return {"final": value}

    return score
