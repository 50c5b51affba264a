"""Tokenizing rows, with loss on each assistant turn exactly once.

Each turn follows exactly the prompt that generation would get for it. Turns share a sequence as long as the template
leaves earlier turns unchanged. If it rewrites them, for example by dropping their reasoning, a new sequence starts.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from sft.data.bad_rows import TOO_LONG, BadRows, RowError
from sft.data.chat.renderer import Renderer, TurnTokens
from sft.data.rows import Row, has_loss
from sft.data.text import EVAL_WINDOW, TRAINING_WINDOW, windows
from sft.data.vision import MultiModalPrompt
from sft.errors import InputError

IGNORE_INDEX = -100
MAX_NEW_TOKENS = 8000
"""The upper bound on the default of `--max_new_tokens`."""

_MAX_BATCH_ROWS = 512
_MAX_BATCH_CHARS = 1_000_000


@dataclass
class TokenSequence:
    tokens: list[int]
    labels: list[int]
    multi_modal: MultiModalPrompt | None = None
    """The prompt of its last turn, which has all the sequence's images and is never truncated."""


@dataclass
class TokenizedRow:
    """A row's sequences, or its error. A row that has both was truncated."""

    sequences: list[TokenSequence] = field(default_factory=list)
    error: RowError | None = None

    def add(self, turn: TurnTokens, max_length: int) -> None:
        last = self.sequences[-1] if self.sequences else None
        if last is None or turn.prompt[: len(last.tokens)] != last.tokens:
            last = TokenSequence([], [])
            self.sequences.append(last)
        answer = turn.answer[: max_length - len(turn.prompt)]
        last.labels += [IGNORE_INDEX] * (len(turn.prompt) - len(last.tokens)) + answer
        last.tokens = turn.prompt + answer
        last.multi_modal = turn.multi_modal


def _make_batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Each is all conversations or all plain text."""
    batch: list[Row] = []
    size = 0
    for row in rows:
        if batch and row.is_text != batch[0].is_text:
            yield batch
            batch = []
            size = 0
        batch.append(row)
        size += sum(map(len, row.texts()))
        if len(batch) == _MAX_BATCH_ROWS or size >= _MAX_BATCH_CHARS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def render_last_turns(rows: Sequence[Row], renderer: Renderer) -> list[TurnTokens | RowError]:
    rendered = renderer.render_turns([(row, len(row.prompt)) for row in rows])
    return [renderer.find_control_token(row) or tokens for row, tokens in zip(rows, rendered, strict=True)]


def tokenize_rows(
    rows: Iterable[Row], renderer: Renderer, max_length: int, cut: bool, window: int = TRAINING_WINDOW
) -> Iterator[TokenizedRow]:
    """One result per row. With `cut`, a row that is too long is truncated, and so loses its end token.

    Plain text is never too long: it is split into sequences of `window` tokens, or of `max_length` if that is less.
    """
    for batch in _make_batches(rows):
        if batch[0].is_text:
            for tokens in renderer.encode_documents(batch):
                yield _split_document(tokens, min(window, max_length), renderer.bos_token_id)
        else:
            yield from _tokenize_batch(batch, renderer, max_length, cut)


def _split_document(tokens: list[int], length: int, bos: int | None) -> TokenizedRow:
    """As in TRL, the document's first token is labelled too, although nothing predicts it."""
    if length < 2:
        raise InputError("--max_length 1 leaves no token of plain text to predict. Raise it.")
    sequences = [TokenSequence(window, [IGNORE_INDEX, *window[1:]]) for window in windows(tokens, length, bos)]
    if sequences and bos is None:
        sequences[0].labels[0] = tokens[0]
    return TokenizedRow(sequences)


def _tokenize_batch(rows: list[Row], renderer: Renderer, max_length: int, cut: bool) -> list[TokenizedRow]:
    results = [TokenizedRow() for _ in rows]
    # Last turns are rendered first, so that a row that is rejected costs one rendering however many turns it has.
    last_turns = render_last_turns(rows, renderer)

    def add_turn(index: int, turn: TurnTokens | RowError) -> bool:
        """Returns whether the row's later turns should be added too."""
        if isinstance(turn, RowError):
            results[index] = TokenizedRow(error=turn)
            return False
        result = results[index]
        if _length(turn) <= max_length:
            result.add(turn, max_length)
            return True
        length = max(_length(turn), _length(last_turns[index]))
        result.error = RowError(TOO_LONG.format(max_length), rows[index].location, f"has {length}")
        if not cut:
            result.sequences.clear()
        elif len(turn.prompt) < max_length:
            result.add(turn, max_length)
        return False

    # For each unfinished row, the positions of the earlier turns with loss that are still to be rendered.
    pending: dict[int, deque[int]] = {}
    for index, (row, last) in enumerate(zip(rows, last_turns, strict=True)):
        if isinstance(last, RowError) or (_length(last) > max_length and not cut):
            add_turn(index, last)
        else:
            pending[index] = deque(position for position, turn in enumerate(row.prompt) if has_loss(turn))
    while pending:
        for index in [index for index, positions in pending.items() if not positions]:
            add_turn(index, last_turns[index])
            del pending[index]
        turns = renderer.render_turns([(rows[index], positions.popleft()) for index, positions in pending.items()])
        for index, turn in zip(list(pending), turns, strict=True):
            if not add_turn(index, turn):
                del pending[index]
    return results


def _length(turn: TurnTokens | RowError) -> int:
    return 0 if isinstance(turn, RowError) else len(turn.prompt) + len(turn.answer)


def render_eval_rows(
    rows: Sequence[Row], renderer: Renderer, context: int, cut: bool, split_name: str, bad_rows: BadRows
) -> list[tuple[Row, TurnTokens]]:
    """The rows that can be scored. References are never truncated: with `cut`, a row is kept if its prompt fits."""
    kept: list[tuple[Row, TurnTokens]] = []
    for batch in _make_batches(rows):
        if batch[0].is_text:
            kept += _render_documents(batch, renderer, min(EVAL_WINDOW, context))
            continue
        for row, tokens in zip(batch, render_last_turns(batch, renderer), strict=True):
            if isinstance(tokens, RowError):
                bad_rows.add(split_name, tokens)
                continue
            if _length(tokens) > context:
                keep = cut and len(tokens.prompt) < context
                detail = f"has {_length(tokens)}" + (", and keeps its whole reference" if keep else "")
                bad_rows.add(split_name, RowError(TOO_LONG.format(context), row.location, detail), truncated=keep)
                if not keep:
                    continue
            kept.append((row, tokens))
    return kept


def _render_documents(rows: Sequence[Row], renderer: Renderer, length: int) -> Iterator[tuple[Row, TurnTokens]]:
    """Each window is scored as a row of its own. Its first token stands for the prompt."""
    for row, tokens in zip(rows, renderer.encode_documents(rows), strict=True):
        parts = list(windows(tokens, length, renderer.bos_token_id))
        for number, window in enumerate(parts, 1):
            part = (
                row
                if len(parts) == 1
                else replace(row, id=f"{row.id}:{number}", answer=renderer.detokenize(window[1:]))
            )
            yield part, TurnTokens(window[:1], window[1:])
