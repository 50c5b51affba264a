"""Rows stored in a temporary file, with hashes of their turns in memory for overlap checks."""

import hashlib
import logging
import os
import pickle
import tempfile
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from functools import reduce
from itertools import accumulate, chain
from operator import or_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sft.data.rows import ChatFeatures, Row, has_loss, normalized_turn_identity

logger = logging.getLogger(__name__)


class StoredRows(Sequence[Row]):
    def __init__(self, rows: Iterable[Row]) -> None:
        # Unpickling is safe: the file has no name, so only this process can write to it.
        self._file = _TempFile()
        self.features = ChatFeatures()
        byte_offsets, turn_offsets = array("q", [0]), array("q", [0])
        prompt_hashes, conversation_hashes = array("q"), array("q")
        for row in rows:
            byte_offsets.append(byte_offsets[-1] + self._file.handle.write(pickle.dumps(row)))
            for prompt_hash, conversation_hash in _hash_turns(row):
                prompt_hashes.append(prompt_hash)
                conversation_hashes.append(conversation_hash)
            turn_offsets.append(len(prompt_hashes))
            self.features |= ChatFeatures.from_rows([row])
        self._file.handle.flush()
        self._byte_offsets = np.asarray(byte_offsets)
        self._turn_offsets = np.asarray(turn_offsets)
        """Row i has the hashes from `_turn_offsets[i]` up to `_turn_offsets[i + 1]`."""
        self._prompt_hashes = np.asarray(prompt_hashes)
        self._conversation_hashes = np.asarray(conversation_hashes)
        self._indices = np.arange(len(byte_offsets) - 1)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(map(self._read, self._indices[index]))
        return self._read(self._indices[index])

    def __iter__(self) -> Iterator[Row]:
        return map(self._read, self._indices)

    def select(self, keep: NDArray[Any]) -> "StoredRows":
        """A view of the rows that a boolean mask or an array of indices selects."""
        view = copy(self)
        view._indices = self._indices[keep]
        return view

    def turn_hashes(self) -> NDArray[np.int64]:
        """The (prompt, conversation) hashes of every turn with loss in these rows, as an array of shape (turns, 2)."""
        is_selected = np.zeros(len(self._byte_offsets) - 1, bool)
        is_selected[self._indices] = True
        hashes = np.column_stack([self._prompt_hashes, self._conversation_hashes])
        return hashes[np.repeat(is_selected, np.diff(self._turn_offsets))]

    def _read(self, index: np.integer) -> Row:
        start, end = self._byte_offsets[index : index + 2]
        return pickle.loads(os.pread(self._file.handle.fileno(), end - start, start))


class ConcatenatedRows(Sequence[Row]):
    """The rows of several files, one after the other."""

    def __init__(self, parts: Sequence[StoredRows]) -> None:
        self.parts = parts
        self._starts = [0, *accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        position = range(len(self))[index]
        if isinstance(position, range):
            return [self[each] for each in position]
        part = bisect_right(self._starts, position) - 1
        return self.parts[part][position - self._starts[part]]

    def __iter__(self) -> Iterator[Row]:
        return chain.from_iterable(self.parts)

    @property
    def features(self) -> ChatFeatures:
        return reduce(or_, (part.features for part in self.parts))

    def turn_hashes(self) -> NDArray[np.int64]:
        return np.concatenate([part.turn_hashes() for part in self.parts])


class _TempFile:
    """A temporary file that is closed when the last view of its rows is garbage collected."""

    def __init__(self) -> None:
        self.handle = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.handle.close)


def _hash_turns(row: Row) -> list[tuple[int, int]]:
    """Two hashes for each turn with loss: of its prompt, and of the conversation through it without system turns."""
    prompt = hashlib.blake2b(ascii(row.tools).encode(), digest_size=8)
    conversation = prompt.copy()
    hashes = []
    for turn in row.turns:
        identity = normalized_turn_identity(turn)
        if turn["role"] != "system":
            conversation.update(identity)
        if row.is_text:  # It has no prompt, so it counts as its own.
            prompt.update(identity)
        if has_loss(turn):
            hashes.append(
                (int.from_bytes(prompt.digest(), signed=True), int.from_bytes(conversation.digest(), signed=True))
            )
        prompt.update(identity)
    return hashes


def last_turn_hashes(rows: Sequence[Row]) -> NDArray[np.int64]:
    """The (prompt, conversation) hashes of the turn that each row is scored on."""
    return np.array([_hash_turns(row)[-1] for row in rows], np.int64).reshape(-1, 2)


def warn_about_overlap(rows: Sequence[Row], split_name: str, other_hashes: NDArray[np.int64], use: str) -> None:
    """Warn if any of the rows' prompts also occur in `other_hashes`. `use` is such as "trained on".

    Letter case and spacing do not count. If the system prompts differ, the answers must match too, because a system
    prompt may hold the whole question.
    """
    hashes = last_turn_hashes(rows)
    same_prompt = np.isin(hashes[:, 0], other_hashes[:, 0])
    same_conversation = np.isin(hashes[:, 1], other_hashes[:, 1])
    overlap = np.flatnonzero(same_prompt | same_conversation)
    if len(overlap):
        other_system = len(overlap) - same_prompt.sum()
        note = f" ({other_system} of them under another system prompt)" if other_system else ""
        message = "%d of %d %s prompts are also %s%s, which flatters the score. The first: %s."
        logger.warning(message, len(overlap), len(rows), split_name, use, note, rows[int(overlap[0])].location)
