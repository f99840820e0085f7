"""Ctrl-C and SIGTERM unwind the command, so that it cleans up, and end it with 130 or 143.

An exception from a signal handler can be lost, as in a destructor, and one inside an import can
leave an extension half made. So a signal stays pending, and a timer raises it until it is dealt
with.
"""

import os
import signal
import sys
import time
from types import FrameType

_SIGNALS = signal.SIGINT, signal.SIGTERM
_RETRY_S = 0.05
_GRACE_S = 10.0  # for cleaning up; then the process ends as it is
_ECHO_S = 1.0  # a wrapper may pass on a signal that the whole group got; a later one is impatience

_pending: tuple[int, float] | None = None  # the signal, and when it came


def install() -> None:
    for number in _SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as Ctrl-C is for a background job
            signal.signal(number, _receive)


def is_pending() -> bool:
    return _pending is not None


def dismiss_ctrl_c() -> None:
    """For a command that catches KeyboardInterrupt and goes on. Call it while handling that."""
    global _pending
    if _pending and _pending[0] == signal.SIGINT:
        signal.setitimer(signal.ITIMER_REAL, 0)
        _pending = None


def finish() -> None:
    """Nothing is left to clean up: a signal, pending or still to come, ends the process at once."""
    for number in _SIGNALS:
        if signal.getsignal(number) is _receive:
            signal.signal(number, lambda number, _: os._exit(128 + number))
    if _pending:
        os._exit(128 + _pending[0])


def _receive(number: int, frame: FrameType | None) -> None:
    global _pending
    if _pending is None or (_pending[0], number) == _SIGNALS:  # SIGTERM cannot be dismissed
        _pending = number, time.monotonic()
        signal.signal(signal.SIGALRM, _deliver)
        signal.setitimer(signal.ITIMER_REAL, _RETRY_S, _RETRY_S)
        sys.unraisablehook = lambda _: None
        _deliver(number, frame)
    elif time.monotonic() - _pending[1] > _ECHO_S:
        os._exit(128 + number)


def _deliver(_: int, frame: FrameType | None) -> None:
    if _pending is None:
        return
    number, since = _pending
    if time.monotonic() - since > _GRACE_S:
        os._exit(128 + number)
    if not (_is_importing(frame) or _is_unwinding()):
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def _is_importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def _is_unwinding() -> bool:
    """Whether the main thread is cleaning up after an interrupt, or closing a generator."""
    error = sys.exc_info()[1]
    while error and not isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit):
        error = error.__context__
    return error is not None
