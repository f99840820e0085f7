"""From logits to token ids, for both models: logit processors, then a draw or the argmax.

All of it is one step of the backend's, written against `xp`: NumPy on a CPU and MLX on a GPU.
Nothing here reads a device array, so a GPU can replay it and go on to the next step.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from runner.backends.base import Backend
from runner.backends.sampling import Options
from runner.backends.step import Rows, gather_rows

MIN_TEMPERATURE = 1e-6  # anything lower is greedy
_UNIFORM, _FORCED = map(Options._fields.index, ("uniform", "forced"))

Settings = TypeVar("Settings")
# A named tuple of `xp` arrays, each with the rows first.
State = TypeVar("State", bound=tuple[Any, ...])


def column(value: float, dtype: type = np.float32) -> Any:
    """(1, 1): one row's number, for a processor's first state."""
    return np.full((1, 1), value, dtype)


class LogitProcessor(ABC, Generic[Settings, State]):
    """A rule that changes the logits of many rows at once. Each row's history is in a state.

    A GPU traces `apply` and `advance`, so they follow the rules of `Backend.compile`.
    """

    order: ClassVar[int] = 0  # lower ones are applied first

    @abstractmethod
    def start(self, settings: Settings | None) -> State:
        """One row's first state, in NumPy arrays. With None, `apply` must leave that row alone."""

    @abstractmethod
    def apply(self, logits: Any, state: State) -> Any:
        """New (rows, vocabulary) logits."""

    @abstractmethod
    def advance(self, state: State, ids: Any) -> State:
        """The state after (rows,) more tokens."""


@dataclass(frozen=True, eq=False)
class Sampling:
    """How one request's tokens are chosen. The default is greedy."""

    temperature: float = 0.0  # applied after the three cuts, as in BlinkDL's package
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit
    min_p: float = 0.0  # as a share of the likeliest token's probability
    random: np.random.Generator | None = None  # gives one number a token, unless greedy
    processors: Mapping[LogitProcessor[Any, Any], Any] = field(default_factory=dict)  # to settings
    forced: Iterator[int] | None = None  # teacher forcing: these tokens, whatever the logits
    logprobs: bool = False  # whether to give each chosen token's log-probability
    # Which tokens may come next, as (vocabulary,) NumPy booleans. Applied after the processors.
    mask: Callable[[], Any] | None = None
    states: Mapping[LogitProcessor[Any, Any], Any] = field(default_factory=dict)  # if it was paused

    @property
    def greedy(self) -> bool:
        return self.temperature < MIN_TEMPERATURE


class Sampled(NamedTuple):
    """One step's result, with the rows first. See `Backend.compile_step` for what they can do."""

    ids: Any
    logprobs: Any | None  # under `logits`, if any row asked
    logits: Any  # after the processors
    checksums: Any  # not finite if one of the row's own logits is not


@dataclass(frozen=True)
class _SamplingStep:
    """Tells the processors the last tokens, if there are any; then samples, if there are logits."""

    backend: Backend
    processors: tuple[LogitProcessor[Any, Any], ...]
    logprobs: bool

    def __call__(self, rows: Any, _: None) -> tuple[Any, None]:
        states, last_ids, logits, options, allowed = rows
        if last_ids is not None:
            pairs = zip(self.processors, states, strict=True)
            states = [processor.advance(state, last_ids) for processor, state in pairs]
        if logits is None:
            return (states, None), None
        with np.errstate(all="ignore"):
            checksums = logits.sum(axis=-1)
            for processor, state in zip(self.processors, states, strict=True):
                logits = processor.apply(logits, state)
            if allowed is not None:
                logits = self.backend.xp.where(allowed, logits, -np.inf)
            ids, logprobs = self.backend.sample(logits, options, self.logprobs)
        changed = logits if states or allowed is not None else None  # or a GPU would copy them
        return (states, Sampled(ids, logprobs, changed, checksums)), None


class Sampler:
    """Chooses the next token for a batch of rows, each in its own way."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._last_ids: Any = None  # which the processors have yet to be told
        self._regroup([], {})

    def __call__(self, logits: Any) -> Sampled:
        """From (rows, vocabulary) logits. Follow it with `advance`."""
        for index, row in self._varying:
            self._options[index, _UNIFORM] = row.random.random() if row.random else 0
            self._options[index, _FORCED] = next(row.forced) if row.forced else -1
        allowed = None
        if self._masked:
            every = np.ones(logits.shape[-1], bool)
            allowed = np.stack([row.mask() if row.mask else every for row in self._rows])
        sampled: Sampled = self._run(logits, self._options, allowed)
        return sampled._replace(logits=logits) if sampled.logits is None else sampled

    def advance(self, ids: Any) -> None:
        """Tell the processors each row's token."""
        self._catch_up()
        self._last_ids = ids if self._states else None

    def keep(self, indices: Sequence[int]) -> None:
        """Go on with these rows, in this order. One may be named twice, as beams do."""
        self._catch_up()
        rows = [self._rows[index] for index in indices]
        parts = {
            processor: [(state, indices)]
            for processor, state in self._states.items()
            if any(processor in row.processors for row in rows)
        }
        self._regroup(rows, parts)

    def extend(self, rows: Sequence[Sampling]) -> None:
        """Add rows that have no tokens yet."""
        self._catch_up()
        processors = dict.fromkeys(
            [*self._states, *(each for row in rows for each in row.processors)]
        )
        parts: dict[LogitProcessor[Any, Any], list[Rows]] = {}
        for processor in sorted(processors, key=lambda processor: processor.order):
            known = processor in self._states
            new = rows if known else [*self._rows, *rows]
            starts = [
                (row.states.get(processor) or processor.start(row.processors.get(processor)), [0])
                for row in new
            ]
            old = [(self._states[processor], range(len(self._rows)))] if known else []
            parts[processor] = [*old, (gather_rows(starts), range(len(new)))]
        self._regroup([*self._rows, *rows], parts)

    def paused(self, index: int, token: int) -> Sampling:
        """What `extend` needs for this row to go on later, after the token just sampled."""
        row, xp, states = self._rows[index], self._backend.xp, {}
        for processor in row.processors:
            state = self._states[processor]
            own = state._make(xp.array(np.array(part[index : index + 1])) for part in state)
            after = processor.advance(own, xp.array(np.array([token], np.int32)))
            states[processor] = state._make(map(np.array, after))
        return replace(row, states=states)

    def _regroup(
        self, rows: list[Sampling], parts: Mapping[LogitProcessor[Any, Any], Sequence[Rows]]
    ) -> None:
        function = _SamplingStep(self._backend, tuple(parts), any(row.logprobs for row in rows))
        self._rows, self._step = rows, self._backend.compile_step(function)
        self._states = {processor: self._step.gather(own) for processor, own in parts.items()}
        self._varying = [(index, row) for index, row in enumerate(rows) if row.random or row.forced]
        self._masked = any(row.mask for row in rows)
        self._options = np.array([_options(row) for row in rows], np.float32)

    def _run(self, logits: Any = None, options: Any = None, allowed: Any = None) -> Any:
        rows = [*self._states.values()], self._last_ids, logits, options, allowed
        (states, sampled), _ = self._step(rows)
        self._states, self._last_ids = dict(zip(self._states, states, strict=True)), None
        return sampled

    def _catch_up(self) -> None:
        if self._last_ids is not None:
            self._run()


def _options(row: Sampling) -> Options:
    temperature = 0 if row.greedy else row.temperature
    return Options(temperature, row.top_p, min(row.top_k, 2**24), row.min_p, 0, -1)
