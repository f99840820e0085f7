"""From logits to token ids, for both models: logit processors, then a draw or the argmax.

It is written against `xp`, which is NumPy on a CPU and MLX on a GPU. Nothing here reads a device
array, so a GPU can go on to the next step.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from runner.engine.arrays import column, concatenate, log_softmax_at, pick_rows

MIN_TEMPERATURE = 1e-6  # anything lower is greedy
_BLOCK = 256  # weights that NumPy sums before it takes a running sum

Settings = TypeVar("Settings")
# A named tuple of `xp` arrays, each with the rows first.
State = TypeVar("State", bound=tuple[Any, ...])


class LogitProcessor(ABC, Generic[Settings, State]):
    """A rule that changes the logits of many rows at once. Each row's history is in a state."""

    order: ClassVar[int] = 0  # lower ones are applied first

    @abstractmethod
    def start(self, settings: Settings | None) -> State:
        """One row's state before its first token. With None, `apply` must leave that row alone."""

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

    @property
    def greedy(self) -> bool:
        return self.temperature < MIN_TEMPERATURE


class Sampled(NamedTuple):
    """One step's result, in `xp` arrays with the rows first."""

    ids: Any
    logprobs: Any | None  # under `logits`, if any row asked
    logits: Any  # after the processors
    checksums: Any  # not finite if one of the row's own logits is not


class Sampler:
    """Chooses the next token for a batch of rows, each in its own way."""

    def __init__(self, xp: Any) -> None:
        self.xp = xp
        self._rows: list[Sampling] = []
        self._states: dict[LogitProcessor[Any, Any], Any] = {}

    def __call__(self, logits: Any) -> Sampled:
        """From (rows, vocabulary) logits. Follow it with `advance`."""
        xp, rows = self.xp, self._rows
        with np.errstate(all="ignore"):
            checksums = logits.sum(axis=-1)
            for processor, state in self._states.items():
                logits = processor.apply(logits, state)
            if any(row.mask for row in rows):
                every = np.ones(logits.shape[-1], bool)
                allowed = np.stack([row.mask() if row.mask else every for row in rows])
                logits = xp.where(xp.array(allowed), logits, -xp.inf)
            ids = self._choose(logits)
            if any(row.forced for row in rows):
                forced = xp.array([next(row.forced) if row.forced else -1 for row in rows])
                ids = xp.where(forced < 0, ids, forced)
            wanted = any(row.logprobs for row in rows)
            logprobs = log_softmax_at(xp, logits, ids[:, None])[:, 0] if wanted else None
        return Sampled(ids, logprobs, logits, checksums)

    def advance(self, ids: Any) -> None:
        """Tell the processors each row's token."""
        self._states = {each: each.advance(state, ids) for each, state in self._states.items()}

    def keep(self, indices: Sequence[int]) -> None:
        """Go on with these rows, in this order. One may be named twice, as beams do."""
        self._rows = [self._rows[index] for index in indices]
        self._states = {
            processor: type(state)(*(pick_rows(self.xp, part, indices) for part in state))
            for processor, state in self._states.items()
            if any(processor in row.processors for row in self._rows)
        }

    def extend(self, rows: Sequence[Sampling]) -> None:
        """Add rows that have no tokens yet."""
        processors = dict.fromkeys(
            [*self._states, *(each for row in rows for each in row.processors)]
        )
        states = {}
        for processor in sorted(processors, key=lambda processor: processor.order):
            parts = [self._states[processor]] if processor in self._states else []
            new = rows if parts else [*self._rows, *rows]
            parts += [processor.start(row.processors.get(processor)) for row in new]
            columns = zip(*parts, strict=True)
            states[processor] = type(parts[0])(*(concatenate(self.xp, each) for each in columns))
        self._rows, self._states = [*self._rows, *rows], states

    def _choose(self, logits: Any) -> Any:
        xp, rows = self.xp, self._rows
        ids = logits.argmax(axis=-1)
        drawn = [index for index, row in enumerate(rows) if not row.greedy]
        if xp is np:  # a row at a time, which then stays in the processor's cache
            for index in drawn:
                ids[index] = _draw(np, logits[index, None], [rows[index]])[0]
        elif drawn:
            ids = xp.where(xp.array([row.greedy for row in rows]), ids, _draw(xp, logits, rows))
        return ids


def _draw(xp: Any, logits: Any, rows: Sequence[Sampling]) -> Any:
    """(rows,) ids."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    weights = probabilities = xp.exp(shifted)  # relative to the likeliest token's
    floor = column(xp, [row.min_p for row in rows])
    if any(row.top_p < 1 or row.top_k for row in rows):
        if xp is np:
            floor = xp.maximum(floor, _cut_unsorted(probabilities[0], rows[0]))
        else:
            floor = xp.maximum(floor, _cut(xp, probabilities, rows))
    temperatures = [1 if row.greedy else row.temperature for row in rows]
    if any(temperature != 1 for temperature in temperatures):
        weights = xp.exp(shifted / column(xp, temperatures))
    weights = weights * (probabilities >= floor)
    uniforms = column(xp, [row.random.random() if row.random else 0 for row in rows])
    # In the order of ids, which rounding cannot change, unlike the order of probabilities.
    return _first_reaching(xp, weights, uniforms * weights.sum(axis=-1, keepdims=True))[:, 0]


def _cut(xp: Any, probabilities: Any, rows: Sequence[Sampling]) -> Any:
    """(rows, 1): the least probability that passes top-p and top-k."""
    width = probabilities.shape[-1]
    ordered = xp.sort(probabilities, axis=-1)[:, ::-1]
    share = column(xp, [row.top_p if row.top_p < 1 else 2 for row in rows])
    last = _first_reaching(xp, ordered, share * probabilities.sum(axis=-1, keepdims=True))
    limit = xp.array([[min(row.top_k or width, width) - 1] for row in rows])
    return xp.take_along_axis(ordered, xp.minimum(last, limit), axis=-1)


def _cut_unsorted(probabilities: Any, row: Sampling) -> Any:
    """`_cut` for a CPU, where sorting the vocabulary takes as long as a small model's step."""
    cut, total = np.float32(0), probabilities.sum()
    # Tokens below this cannot add up to the share that top-p drops.
    negligible = (1 - row.top_p) * total / len(probabilities) * 0.99
    likely = probabilities.compress(probabilities >= negligible)
    if 0 < row.top_k < len(likely):
        cut = np.partition(likely, -row.top_k)[-row.top_k]
    if row.top_p < 1 and len(likely):  # NaN leaves none
        # A positive float's leading bits put it in a bucket; only the one at the cut is sorted.
        buckets = (np.float32(1).view(np.int32) - likely.view(np.int32)) >> 17
        goal, sums = row.top_p * total, np.bincount(buckets, likely)[None]
        bucket = _first_reaching(np, sums, goal).item()
        edge = np.sort(likely[buckets == bucket])[None, ::-1]
        cut = max(cut, edge[0, _first_reaching(np, edge, goal - sums[:, :bucket].sum()).item()])
    return cut


def _first_reaching(xp: Any, weights: Any, goal: Any) -> Any:
    """(rows, 1): where the running sum reaches `goal`, or ends. Never at a weight of 0."""
    if xp is np and weights.shape[1] > _BLOCK:
        # NumPy's running sum is slow, and loses small terms. Its one row is searched by blocks.
        sums = np.add.reduceat(weights, np.arange(0, weights.shape[1], _BLOCK), axis=1)
        block = _first_reaching(np, sums, goal).item()
        inside = weights[:, block * _BLOCK : (block + 1) * _BLOCK]
        return block * _BLOCK + _first_reaching(np, inside, goal - sums[:, :block].sum())
    reached = xp.where(weights > 0, xp.cumsum(weights, axis=-1), -xp.inf)
    goal = xp.minimum(goal, reached.max(axis=-1, keepdims=True))
    return (reached >= goal).argmax(axis=-1, keepdims=True).astype(xp.int32)
