"""Coroutines that wait on an engine. With them a window's work reads as plain code, while the
windows of many recordings share a batch. There is no event loop: they are polled between steps.
"""

import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, TypeVar, cast

Value = TypeVar("Value")


@types.coroutine
def until(condition: Callable[[], bool]) -> Generator[None, None, None]:
    while not condition():
        yield


class Future(Generic[Value]):
    """A value that one task leaves for a later one."""

    def __init__(self) -> None:
        self.done = False
        self._value: Value | None = None
        self._error: Exception | None = None

    @classmethod
    def of(cls, value: Value) -> "Future[Value]":
        future = cls()
        future.set(value)
        return future

    def set(self, value: Value) -> None:
        self._value, self.done = value, True

    def fail(self, error: Exception) -> None:
        self._error, self.done = error, True

    def result(self) -> Value:
        """It must be done."""
        if self._error:
            raise self._error
        return cast(Value, self._value)

    async def wait(self) -> Value:
        await until(lambda: self.done)
        return self.result()

    def poll(self) -> None:
        """Do whatever work is possible now."""

    def cancel(self) -> None:
        """Nobody wants the value any more."""


class Task(Future[Value]):
    """A coroutine's result."""

    def __init__(self, coroutine: Coroutine[Any, None, Value]) -> None:
        super().__init__()
        self._coroutine = coroutine
        self.poll()

    def poll(self) -> None:
        if self.done:
            return
        try:
            self._coroutine.send(None)
        except StopIteration as end:
            self.set(end.value)
        except Exception as error:
            self.fail(error)

    def cancel(self) -> None:
        self._coroutine.close()
