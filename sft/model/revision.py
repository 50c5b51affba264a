"""A model's revision, which tells whether it is the one that a run or a file of answers began with.

It is a Hub commit or a hash of a folder. An adapter's is `ADAPTER@BASE`. `--chat_template` adds `+HASH`.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from transformers.utils import cached_file

_FORMAT_1_FILES = ("*.safetensors", "*model*.bin", "*config.json", "*.jinja")
_MODEL_FILES = (
    *_FORMAT_1_FILES,
    *("*.index.json", "chat_template.json", "modeling*.py", "configuration*.py", "tokenization*.py"),
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model"),
    "*.tiktoken",
)
"""Not every file, since a model's folder may also hold notes, results and a trainer's state."""


@dataclass(frozen=True)
class Repo:
    """A local folder, or a Hub repository at one commit."""

    name: str
    commit: str | None = None

    @classmethod
    def pinned(cls, name: str, revision: str | None, file: str) -> Self:
        """`revision` is a branch, a tag or a commit, and does nothing for a folder. `file` is one that it holds."""
        if Path(name).is_dir():
            return cls(name)
        # The Hub's cache keeps a file in a folder named for its commit.
        return cls(name, Path(cached_file(name, file, revision=revision)).parent.name)

    def find(self, file: str) -> Path | None:
        path = cached_file(self.name, file, revision=self.commit, _raise_exceptions_for_missing_entries=False)
        return Path(path) if path else None

    def revision(self) -> str:
        """Every byte of a folder's weights counts, because training may leave any part of a file as it was."""
        if self.commit:
            return self.commit
        paths = self._files(_MODEL_FILES)
        with ThreadPoolExecutor() as threads:
            lines = [f"{path.name} {digest}" for path, digest in zip(paths, threads.map(_sha256, paths), strict=True)]
        return hashlib.sha256(ascii(lines).encode()).hexdigest()

    def format_1_revision(self) -> str:
        """As the first release recorded it, from each file's name, size and first megabyte."""
        if self.commit:
            return self.commit
        digest = hashlib.sha256()
        for path in self._files(_FORMAT_1_FILES):
            with path.open("rb") as file:
                digest.update(f"{path.name} {path.stat().st_size}".encode() + file.read(1 << 20))
        return digest.hexdigest()

    def has_revision(self, revision: str | None) -> bool:
        return revision == self.format_1_revision() or revision == self.revision()

    def _files(self, patterns: tuple[str, ...]) -> list[Path]:
        return sorted({path for pattern in patterns for path in Path(self.name).glob(pattern) if path.is_file()})


def split_revision(revision: str | None) -> tuple[str | None, str | None, str]:
    """Those of the adapter and of the weights under it, and the hash of `--chat_template` with its plus."""
    files, plus, template = (revision or "").partition("+")
    adapter, _, base = files.rpartition("@")
    return adapter or None, base or None, plus + template


def _sha256(path: Path) -> str:
    """In large blocks, because each waits for the GIL while another thread tokenizes."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            digest.update(block)
    return digest.hexdigest()
