"""Why a rank ended early, in a form that reaches the others."""

import json
import signal
from dataclasses import astuple, dataclass

from sft.errors import EngineError, InputError, Terminated, TrainingError, one_line

_KINDS = (InputError, EngineError, TrainingError, KeyboardInterrupt, Terminated)
_STATUS = {"InputError": 2, "KeyboardInterrupt": 128 + signal.SIGINT, "Terminated": 128 + signal.SIGTERM}


@dataclass(frozen=True)
class Ending:
    rank: int
    kind: str
    message: str

    @classmethod
    def of(cls, rank: int, error: BaseException) -> "Ending":
        if kind := next((kind for kind in _KINDS if isinstance(error, kind)), None):
            return cls(rank, kind.__name__, str(error))
        if isinstance(error, SystemExit) and error.code == _STATUS["Terminated"]:
            return cls(rank, "Terminated", "")
        return cls.lost(rank, f"failed ({one_line(error):.300})")

    @classmethod
    def lost(cls, rank: int, how: str) -> "Ending":
        return cls(rank, "TrainingError", f"Rank {rank} {how}, so all ranks stop. The same command resumes.")

    @classmethod
    def read(cls, data: bytes) -> "Ending":
        return cls(*json.loads(data))

    def __bytes__(self) -> bytes:
        return json.dumps(astuple(self)).encode()

    @property
    def status(self) -> int:
        return _STATUS.get(self.kind, 1)

    @property
    def is_failure(self) -> bool:
        return self.status < 128

    def error(self) -> BaseException:
        return next(kind for kind in _KINDS if kind.__name__ == self.kind)(self.message)
