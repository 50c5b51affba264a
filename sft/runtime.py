"""Ways to spend less time waiting in Python: background threads, and shorter garbage collections."""

import gc
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


def run_in_background(name: str, function: Callable[[], T]) -> "Future[T]":
    """In a thread of its own, which the interpreter waits for as it exits. It does not wait for `in_thread`'s."""
    thread = ThreadPoolExecutor(1, name)
    result = thread.submit(function)
    thread.shutdown(wait=False)
    return result


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Inside, garbage collections skip all that existed before. Going through the imports alone takes about a second.

    Garbage that existed stays too, so first collect any that is large.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
