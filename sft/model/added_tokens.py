"""`--add_tokens`: new tokens in the tokenizer, and rows for them in the embeddings and the LM head."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import AddedToken, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from sft.errors import InputError


@dataclass(frozen=True)
class AddedTokens:
    ids: list[int]
    """The rows that an adapter trains: those of the named tokens, and all that the base model lacks."""
    pieces: dict[int, list[int]]
    """For each new row, the tokens that spelt its text before."""
    base_vocab_size: int
    base_tokenizer: PreTrainedTokenizerBase


def add_tokens(
    tokens: Sequence[str], base: PreTrainedTokenizerBase, config: PreTrainedConfig
) -> tuple[PreTrainedTokenizerBase, AddedTokens]:
    """A copy of the tokenizer that has `tokens`. The vocabulary in `config` grows if it has no spare rows."""
    text_config, tokenizer = config.get_text_config(), copy.deepcopy(base)
    spelt = {token: base.encode(token, add_special_tokens=False) for token in tokens}
    known = {token: ids[0] for token, ids in spelt.items() if len(ids) == 1 and base.decode(ids) == token}
    # They are not special, because decoding would drop a special token from an answer before it is scored.
    tokenizer.add_tokens([AddedToken(token, normalized=False, special=False) for token in tokens if token not in known])
    ids = {token: known.get(token, tokenizer.convert_tokens_to_ids(token)) for token in tokens}
    rows = text_config.vocab_size
    new_rows = range(rows, len(tokenizer))
    if new_rows and getattr(text_config, "hidden_size_per_layer_input", None):
        raise InputError("This model has embeddings in each layer, which --add_tokens cannot extend. Remove it.")
    text_config.vocab_size = rows + len(new_rows)
    pieces: dict[int, list[int]] = {row: [] for row in new_rows}
    pieces |= {row: [old for old in spelt[token] if old < rows] for token, row in ids.items() if row >= len(base)}
    return tokenizer, AddedTokens(sorted({*ids.values(), *new_rows}), pieces, rows, base)


@torch.no_grad()
def add_token_rows(model: PreTrainedModel, added: AddedTokens | None) -> None:
    """A new row starts as the mean of its pieces' rows, or of all rows. So every load gives the same model."""
    if not added or not added.pieces:
        return
    if max(added.pieces) >= added.base_vocab_size:
        model.resize_token_embeddings(max(added.pieces) + 1, mean_resizing=False)
    for table in {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}:
        for row, pieces in added.pieces.items():
            table[row] = table[pieces or slice(added.base_vocab_size)].mean(0, dtype=torch.float32)
