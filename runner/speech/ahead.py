"""Running stages ahead of the model, in other threads."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from itertools import islice
from typing import TypeVar

DEPTH = 8  # items that a stage may be ahead by. The largest, a window, takes 3 MB.

Item = TypeVar("Item")
Result = TypeVar("Result")


def mapped(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """`map`, with that many calls under way in other threads, if any."""
    if not threads:
        yield from map(function, items)
        return
    begun = deque[threading.Thread](maxlen=2 * threads + 1)

    def run(item: Item, future: Future[Result]) -> None:
        try:
            future.set_result(function(item))
        except BaseException as error:  # or the future would be waited for in vain
            future.set_exception(error)

    # Not an executor's threads, which take no work once the program's main thread has ended.
    def started() -> Iterator[Future[Result]]:
        try:
            for item in items:
                future: Future[Result] = Future()
                begun.append(threading.Thread(target=run, args=[item, future], daemon=True))
                begun[-1].start()
                yield future
        except Exception as error:  # it comes after the items before it
            failed: Future[Result] = Future()
            failed.set_exception(error)
            yield failed

    futures = started()
    running = deque(islice(futures, threads))
    try:
        while running:
            running.extend(islice(futures, 1))
            yield running.popleft().result()
    finally:
        for thread in filter(threading.Thread.is_alive, begun):
            if thread is not threading.current_thread():  # as when a collection runs in it
                thread.join()


def ahead(items: Iterable[Item], threads: int) -> Generator[Item, None, None]:
    """The same items; if there are `threads`, made by one of their own."""
    if not threads:
        yield from items
        return
    with closing(ReadAhead(items)) as made:
        yield from made


class ReadAhead(Iterator[Item]):
    """The same items, of which up to DEPTH are made before they are asked for."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._made: deque[Item] = deque()
        self._ended = False
        self._error: Exception | None = None  # to raise once those are taken
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, args=[items], daemon=True)
        self._thread.start()

    @property
    def ready(self) -> bool:
        """Whether `next` would not wait."""
        return bool(self._made) or self._ended

    def __next__(self) -> Item:
        with self._changed:
            self._changed.wait_for(lambda: self.ready)
            if not self._made:
                raise self._error or StopIteration  # a stored one would keep the caller's frames
            self._changed.notify_all()
            return self._made.popleft()

    def close(self) -> None:
        """Once this returns, the source is no longer read. Close a chain from its first stage."""
        self._finish()
        if self._thread is not threading.current_thread():  # as when a collection runs in it
            self._thread.join()
        self._made.clear()

    def _run(self, items: Iterable[Item]) -> None:
        try:
            for item in items:
                with self._changed:
                    self._changed.wait_for(lambda: len(self._made) < DEPTH or self._ended)
                    if self._ended:
                        return
                    self._made.append(item)
                    self._changed.notify_all()
        except Exception as error:
            self._finish(error)
        self._finish()

    def _finish(self, error: Exception | None = None) -> None:
        with self._changed:
            if not self._ended:
                self._ended, self._error = True, error
            self._changed.notify_all()
