"""Proving that a sibling shares the trainer's files, locks and sockets, all of which the engine depends on."""

import inspect
import secrets
import socket
from contextlib import closing

from sft.engine.docker import witness
from sft.engine.docker.container import Container
from sft.engine.docker.daemon import PATIENCE
from sft.engine.docker.layout import Layout
from sft.engine.inside import guard
from sft.engine.private import PrivateFolder
from sft.errors import EngineError, one_line


def obstacle(layout: Layout) -> str | None:
    """Why a container laid out like the engine's does not share the exchange folder, if it does not."""
    try:
        with closing(PrivateFolder(layout.exchange)) as private, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(private.shortcut / witness.SOCKET))
            listener.listen()
            return _ask(layout, private)
    except OSError as error:
        return one_line(error)
    except EngineError as error:
        return str(error)


def _ask(layout: Layout, private: PrivateFolder) -> str | None:
    question, answer, log = secrets.token_hex(), private.path / witness.ANSWER, private.path / "log"
    (private.path / witness.QUESTION).write_text(question)
    log.touch()
    command = ["-c", inspect.getsource(witness), str(layout.inside(private.path)), guard.LOCK]
    with closing(Container(*layout.options("proof", command, gpus=[]), log)) as container:
        if container.ended(PATIENCE) is None:
            return f"a trial container did not end in {PATIENCE} s"
    if answer.exists() and answer.read_text() == question:
        return None
    return next(reversed(log.read_text(errors="replace").splitlines()), "what it writes does not arrive here")
