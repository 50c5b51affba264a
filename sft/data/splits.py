"""Loading the training, evaluation and test rows, from the files that the flags name."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property

import numpy as np

from sft.data.bad_rows import BadRows
from sft.data.held_out import hold_out
from sft.data.loader import Loader, find_eval_split
from sft.data.records import SplitReader
from sft.data.rows import ChatFeatures, Row, fingerprint
from sft.data.store import ConcatenatedRows, StoredRows, last_turn_hashes, warn_about_overlap
from sft.errors import InputError
from sft.settings import DataSettings
from sft.settings.data import Source

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    training: Sequence[Row]
    """The rows of all training files, concatenated."""
    evaluation: Sequence[Row]
    """The rows of all evaluation sets, concatenated."""
    test: Sequence[Row] = ()
    bad_rows: BadRows = field(default_factory=BadRows)
    """The rows that were dropped."""
    date: datetime | None = None
    """What a chat template that prints the date is given. For a run it is when that began, and by default it is now."""
    legacy: bool = False
    """Whether they are of a run that sft 0.1.0 began."""

    @cached_property
    def training_fingerprint(self) -> str:
        return fingerprint(self.training, scored=False)

    @cached_property
    def fingerprint(self) -> str:
        fingerprints = [self.training_fingerprint, fingerprint(self.evaluation), fingerprint(self.test)]
        return hashlib.sha256(" ".join(fingerprints).encode()).hexdigest()

    @property
    def features(self) -> ChatFeatures:
        """Only the training rows decide on reasoning. Tools are rendered if any split has them."""
        scored = ChatFeatures.from_rows([*self.evaluation, *self.test])
        if not self.training:
            return scored
        trained = self.training.features if isinstance(self.training, ConcatenatedRows) else None
        return (trained or ChatFeatures.from_rows(self.training)) | ChatFeatures(tools=scored.tools)


FindHeldOut = Callable[[str, StoredRows], Container[int]]
"""From a training file's name and rows to the positions of those that are held out."""


def load_rows(
    settings: DataSettings, apply_policy: bool = True, legacy: bool = False, find_held_out: FindHeldOut | None = None
) -> Splits:
    """Without `apply_policy`, bad rows are left out whatever `--bad_rows` says, and the caller must report them.

    `legacy` reads and splits as sft 0.1.0 did.
    """
    loader, files, sources = Loader(legacy), settings.training_sources, settings.eval_sources
    readers = {name: loader.open_splits(source) for name, source in files.items()}
    train = {name: loader.load_training_rows(source, readers[name]) for name, source in files.items()}
    test = {}
    for name, source in settings.test_sources.items():
        same_file = [readers[file] for file in files if files[file].path == source.path]
        test[name] = _load_test_rows(loader, source, same_file)
    sets = {name: loader.load_eval_split(source, "evaluation rows") for name, source in sources.items()}
    origins = dict.fromkeys(sets, "from --eval_dataset")
    for name, source in ({} if sources else files).items():
        if split := find_eval_split(readers[name]):
            sets[name], origins[name] = (
                loader.load(source, readers[name][split], "evaluation rows"),
                f"the {split} split",
            )
    if apply_policy:
        loader.bad_rows.apply_policy(settings.bad_rows)
    for name in [name for name in files if not sources and name not in sets]:
        if find_held_out and not files[name].is_text:
            train[name], sets[name] = _split_at(train[name], find_held_out(name, train[name]), files[name].path)
        else:
            train[name], sets[name] = hold_out(train[name], settings.seed, legacy)
        origins[name] = f"held out with seed {settings.seed}"
    splits = Splits(
        training=(training := ConcatenatedRows(list(train.values()))),
        evaluation=_sample_sets(sets, sources or files, settings.seed),
        test=_sample_sets(test, settings.test_sources, settings.seed),
        bad_rows=loader.bad_rows,
        legacy=legacy,
    )
    _log_sizes(splits, sets, origins)
    trained = training.turn_hashes()
    warn_about_overlap(splits.evaluation, "evaluation", trained, "trained on")
    warn_about_overlap(splits.test, "test", trained, "trained on")
    warn_about_overlap(splits.test, "test", last_turn_hashes(splits.evaluation), "used to pick the best step")
    return splits


def load_eval_rows(settings: DataSettings) -> Splits:
    """The sets of `--eval_dataset`, with nothing to train on."""
    loader, sources = Loader(), settings.eval_sources
    sets = {name: loader.load_eval_split(source, "evaluation rows") for name, source in sources.items()}
    loader.bad_rows.apply_policy(settings.bad_rows)
    return Splits([], _sample_sets(sets, sources, settings.seed), bad_rows=loader.bad_rows)


def load_training_rows(source: Source, legacy: bool) -> StoredRows:
    """A file's training split, before any of it is held out. Bad rows are left out and not reported."""
    loader = Loader(legacy)
    return loader.load_training_rows(source, loader.open_splits(source))


def _load_test_rows(loader: Loader, source: Source, trained_on: Sequence[dict[str, SplitReader]]) -> StoredRows:
    """`trained_on` are this source's readers in `--dataset`. They lose their test split, so it picks no step."""
    if not trained_on:
        return loader.load_eval_split(source, "test rows")
    for readers in trained_on:
        readers.pop("test", None)
    if not (reader := loader.open_splits(source).get("test")):
        raise InputError(f"--test_dataset: {source.path} has no test split. Name other rows.")
    return loader.load(source, reader, "test rows")


def _split_at(rows: StoredRows, positions: Container[int], source: str) -> tuple[StoredRows, StoredRows]:
    is_held = np.array([row.position in positions for row in rows])
    if not is_held.any():
        raise InputError(f"None of the rows that were held out is left in {source}. Name other rows with --dataset.")
    return rows.select(~is_held), rows.select(is_held)


def _sample_sets(sets: Mapping[str, StoredRows], sources: Mapping[str, Source], seed: int) -> list[Row]:
    sampled = []
    for name, source in sources.items():
        chosen = np.random.RandomState(seed).permutation(len(sets[name]))[: source.eval_rows]
        sampled += label_with_set(sets[name].select(np.sort(chosen)), name)
    return sampled


def _log_sizes(splits: Splits, sets: Mapping[str, StoredRows], origins: Mapping[str, str]) -> None:
    kept = Counter(row.set for row in splits.evaluation)
    described = {
        name: f"sampled from {len(sets[name])}, {origins[name]}" if count < len(sets[name]) else origins[name]
        for name, count in kept.items()
    }
    origin = "; ".join(f"{name}: {kept[name]}, {text}" if len(kept) > 1 else text for name, text in described.items())
    tested = f"; {len(splits.test)} test rows" if splits.test else ""
    logger.info("%d training rows; %d evaluation rows (%s)%s.", len(splits.training), kept.total(), origin, tested)


def label_with_set(rows: Sequence[Row], name: str) -> list[Row]:
    """Label the rows with their set and make their ids unique. Answers are matched across steps by id."""
    named = []
    renamed = []
    used_ids = {row.id for row in rows}
    counts = Counter[str]()
    for row in rows:
        counts[row.id] += 1
        key = row.id
        if counts[row.id] > 1:
            key = f"{row.id}#{counts[row.id]}"
            while key in used_ids:
                key += "#"
            used_ids.add(key)
            renamed.append(f"{row.location} is now {key!r}")
        named.append(replace(row, id=key, set=name))
    if renamed:
        logger.warning("%d rows of the set %r repeat an id, and got a new one: %s.", len(renamed), name, renamed[0])
    return named
