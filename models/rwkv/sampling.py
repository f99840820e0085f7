"""From logits to token ids, written once against `xp`: NumPy on a CPU, MLX on a GPU.

Nothing here reads a device array, so a GPU goes from one step to the next without waiting.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from runner.models.rwkv.options import Options

_BLOCK = 256
_NEVER = -1e9  # the step at which an unseen token was last seen


class Memory(NamedTuple):
    """What the penalties know of each token. Each is (rows, vocabulary), float32."""

    last_seen: Any  # the step; the first generated token's is 0, so the prompt's are negative
    counts: Any  # how often it was generated, decayed


class RowSampler:
    """What one row carries from batch to batch."""

    def __init__(
        self, options: Options, history: Sequence[int], generated: int, position: int
    ) -> None:
        """`history` ends with `generated` tokens of the reply, and with token `position` in all."""
        self.options = options
        self.history = history
        self.step = generated
        self.memory: Memory | None = None
        if not options.greedy:
            # A draw depends on the seed and the place in the text alone, so a saved state goes on
            # as the unbroken run would have.
            bits = np.random.PCG64(options.seed)
            bits.advance(position)
            self.uniform = np.random.Generator(bits).random

    def recall(self, xp: Any, countable: Any) -> Memory:
        """The memory so far; at first, that of the history."""
        if self.memory is not None:
            return self.memory
        last_seen = np.full(len(countable), _NEVER, np.float32)
        counts = np.zeros(len(countable), np.float32)
        for step, token in enumerate(self.history, self.step - len(self.history)):
            last_seen[token] = step
            if step >= 0:
                counts *= np.float32(self.options.penalty_decay)
                counts[token] += countable[token]
        return Memory(xp.array(last_seen[None]), xp.array(counts[None]))


class Sampler:
    """Chooses the next token for a fixed list of rows, each with its own options."""

    def __init__(self, xp: Any, rows: Sequence[RowSampler], countable: Any) -> None:
        """`countable` is (vocabulary,): 0 for tokens that the frequency penalty spares, else 1."""
        self.xp, self.rows = xp, rows
        self.drawn = [index for index, row in enumerate(rows) if not row.options.greedy]
        self.penalties = None
        if any(row.options.penalised for row in rows):
            self.penalties = Penalties(xp, rows, countable)

    def __call__(self, logits: Any) -> tuple[Any, Any]:
        """(rows,) ids from (rows, vocabulary) logits; and each row's sum, to check it is finite."""
        xp = self.xp
        with np.errstate(all="ignore"):
            sums = logits.sum(axis=-1)
            if self.penalties:
                logits = self.penalties.apply(logits)
            ids = logits.argmax(axis=-1)
            if self.drawn and xp is np:
                for index in self.drawn:
                    ids[index] = draw(np, logits[index, None], [self.rows[index]])[0]
            elif self.drawn:
                greedy = xp.array([row.options.greedy for row in self.rows])
                ids = xp.where(greedy, ids, draw(xp, logits, self.rows))
            if self.penalties:
                self.penalties.record(ids)
        for row in self.rows:
            row.step += 1
        return ids, sums

    @property
    def carried(self) -> list[Any]:
        """What the next call needs from this one."""
        return [*self.penalties.memory, self.penalties.step] if self.penalties else []

    def release(self, indices: Sequence[int]) -> None:
        """Hand these rows their memory, to take to another batch."""
        for index in indices:
            if self.penalties and (row := self.rows[index]).options.penalised:
                row.memory = Memory(*(part[index : index + 1] for part in self.penalties.memory))


class Penalties:
    """Leaves the logits of a row that asks for none exactly as they were."""

    def __init__(self, xp: Any, rows: Sequence[RowSampler], countable: Any) -> None:
        self.xp = xp
        blank = Memory(*[xp.zeros((1, len(countable)), xp.float32)] * 2)
        each = [row.recall(xp, countable) if row.options.penalised else blank for row in rows]
        self.memory = Memory(*(xp.concatenate(parts) for parts in zip(*each, strict=True)))
        self.countable = xp.array(countable)
        self.tokens = xp.arange(len(countable), dtype=xp.int32)
        self.step = _column(xp, [row.step for row in rows])
        self.presence, self.frequency, self.decay, self.repeat, self.window = (
            _column(xp, [getattr(row.options, name) for row in rows])
            for name in (
                "presence_penalty",
                "frequency_penalty",
                "penalty_decay",
                "repeat_penalty",
                "repeat_last_n",
            )
        )
        self.repeats = any(row.options.repeat_penalty != 1 for row in rows)

    def apply(self, logits: Any) -> Any:
        xp, (last_seen, counts) = self.xp, self.memory
        if self.repeats:
            scaled = xp.where(logits > 0, logits / self.repeat, logits * self.repeat)
            logits = xp.where(last_seen >= self.step - self.window, scaled, logits)
        return logits - ((last_seen >= 0) * self.presence + counts * self.frequency)

    def record(self, ids: Any) -> None:
        xp, (last_seen, counts) = self.xp, self.memory
        chosen = self.tokens == ids.astype(xp.int32)[:, None]
        self.memory = Memory(
            xp.where(chosen, self.step, last_seen), counts * self.decay + chosen * self.countable
        )
        self.step = self.step + 1


def draw(xp: Any, logits: Any, rows: Sequence[RowSampler]) -> Any:
    """(rows,) ids. NumPy takes one row at a time, which then stays in the processor's cache."""
    options = [row.options for row in rows]
    shifted = logits - logits.max(axis=-1, keepdims=True)
    weights = odds = xp.exp(shifted)  # against the likeliest token
    floor = _column(xp, [option.min_p for option in options])
    if any(option.top_p < 1 or option.top_k for option in options):
        cut = _cut_unsorted(odds[0], options[0]) if xp is np else _cut(xp, odds, options)
        floor = xp.maximum(floor, cut)
    heats = [1 if option.greedy else option.temperature for option in options]
    if any(heat != 1 for heat in heats):
        weights = xp.exp(shifted / _column(xp, heats))
    weights = weights * (odds >= floor)
    uniforms = _column(xp, [0 if row.options.greedy else row.uniform() for row in rows])
    # In the order of ids, which rounding cannot change, unlike the order of probabilities.
    return _first_reaching(xp, weights, uniforms * weights.sum(axis=-1, keepdims=True))[:, 0]


def _cut(xp: Any, odds: Any, options: Sequence[Options]) -> Any:
    """(rows, 1): the least odds that pass top-p and top-k."""
    width = odds.shape[-1]
    ordered = xp.sort(odds, axis=-1)[:, ::-1]
    share = _column(xp, [option.top_p if option.top_p < 1 else 2 for option in options])
    last = _first_reaching(xp, ordered, share * odds.sum(axis=-1, keepdims=True))
    limit = xp.array([[min(option.top_k or width, width) - 1] for option in options])
    return xp.take_along_axis(ordered, xp.minimum(last, limit), axis=-1)


def _cut_unsorted(odds: Any, options: Options) -> Any:
    """`_cut` for a CPU, where sorting the vocabulary takes as long as a small model's step."""
    cut, total = np.float32(0), odds.sum()
    # Tokens below this cannot add up to the share that top-p drops.
    odds = odds.compress(odds >= (1 - options.top_p) * total / len(odds) * 0.99)
    if 0 < options.top_k < len(odds):
        cut = np.partition(odds, -options.top_k)[-options.top_k]
    if options.top_p < 1 and len(odds):  # NaN leaves none
        # A positive float's leading bits put it in a bucket; only the one at the cut is sorted.
        buckets = (np.float32(1).view(np.int32) - odds.view(np.int32)) >> 17
        goal, sums = options.top_p * total, np.bincount(buckets, odds)[None]
        bucket = _first_reaching(np, sums, goal).item()
        edge = np.sort(odds[buckets == bucket])[None, ::-1]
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


def _column(xp: Any, values: Sequence[float]) -> Any:
    return xp.array(np.array(values, np.float32)[:, None])
