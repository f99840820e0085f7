"""Who gets the batch's rows when there are too few. Owners take turns, and share them evenly."""

from collections import Counter, deque
from collections.abc import Hashable, Iterator, Mapping
from typing import Generic, TypeVar

from runner.engine.request import Request

TURN = 32  # steps for which an owner is sure of its only row

R = TypeVar("R", bound=Request)


class WaitingQueue(Generic[R]):
    """The requests that have no rows. Those of one owner keep their order."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, deque[R]] = {}  # none is empty; in the order of their turns

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __iter__(self) -> Iterator[R]:
        return (request for queue in self._queues.values() for request in queue)

    def append(self, request: R) -> None:
        self._queues.setdefault(request.owner, deque()).append(request)

    def put_back(self, request: R) -> None:
        """Before its owner's others."""
        self._queues.setdefault(request.owner, deque()).appendleft(request)

    def take(self, running: Mapping[R, int], capacity: int) -> tuple[list[R], list[R]]:
        """Those to start, and the running ones to pause for them.

        `running` has the steps that each has had so far. The owner with the fewest rows goes first.
        """
        running, held = dict(running), Counter[Hashable]()
        for request in running:
            held[request.owner] += request.rows
        free = capacity - held.total()
        starting: list[R] = []
        pausing: list[R] = []
        while self._queues:
            owner = min(self._queues, key=held.__getitem__)
            if not (request := self._queues[owner][0]).done:
                if request.rows > free:
                    if (other := _gives_way(owner, running, held)) is None:
                        break
                    pausing.append(other)
                    del running[other]
                    held[other.owner] -= 1
                    free += 1
                starting.append(request)
                held[owner] += request.rows
                free -= request.rows
            (queue := self._queues.pop(owner)).popleft()
            if queue:
                self._queues[owner] = queue
        return starting, pausing


def _gives_way(owner: Hashable, running: Mapping[R, int], held: Counter[Hashable]) -> R | None:
    """A request of an owner with two rows more; or, for an owner with none, one past its turn."""
    richest = max(running, key=lambda each: (held[each.owner], running[each]), default=None)
    if richest is None:
        return None
    uneven = held[richest.owner] >= held[owner] + 2
    return richest if uneven or (not held[owner] and running[richest] >= TURN) else None
