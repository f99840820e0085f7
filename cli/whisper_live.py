"""Ending a live transcription without losing the phrase that is being spoken."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def signals_end_stdin() -> Iterator[None]:
    """The first Ctrl-C or SIGTERM ends standard input, and takes effect on leaving the context."""
    caught: list[int] = []

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def end(number: int, _: object) -> None:
        caught.append(number)
        restore()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # the interrupted read is tried again on this

    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    for number, handler in usual.items():
        if handler is not signal.SIG_IGN:
            signal.signal(number, end)
    try:
        yield
    finally:
        restore()
        if caught:
            signal.raise_signal(caught[0])
