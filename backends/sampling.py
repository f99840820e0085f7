"""The plain definition of `Backend.sample`, for `xp`: NumPy on a CPU, and MLX on a GPU."""

from typing import Any, NamedTuple

import numpy as np

_BLOCK = 256  # weights that NumPy sums before it takes a running sum


class Options(NamedTuple):
    """The float32 columns of `sample`'s options. A row of zeros is valid."""

    temperature: Any  # 0 is greedy. Applied after the three cuts, as in BlinkDL's package.
    top_p: Any
    top_k: Any  # 0 is no limit
    min_p: Any  # as a share of the likeliest token's probability
    uniform: Any  # the random draw, from 0 to 1
    forced: Any  # the id to give whatever the logits, or -1


def sample(xp: Any, logits: Any, options: Any) -> Any:
    """(rows,) int32 ids, from (rows, vocabulary) logits."""
    ids = logits.argmax(axis=-1).astype(xp.int32)
    if xp is np:  # a row at a time, which then stays in the processor's cache
        for index, row in enumerate(map(Options._make, options.tolist())):
            if row.forced >= 0:
                ids[index] = row.forced
            elif row.temperature:
                ids[index] = _draw(np, logits[index, None], row)[0]
        return ids
    columns = Options(*xp.split(options, len(Options._fields), axis=1))
    ids = xp.where(columns.temperature[:, 0] > 0, _draw(xp, logits, columns), ids)
    return xp.where(columns.forced[:, 0] < 0, ids, columns.forced[:, 0].astype(xp.int32))


def log_softmax_at(xp: Any, logits: Any, tokens: Any) -> Any:
    """The log-probabilities of (rows, count) tokens under (rows, vocabulary) logits."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    total = xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True))
    return xp.take_along_axis(shifted, tokens.astype(xp.int32), axis=-1) - total


def _draw(xp: Any, logits: Any, options: Options) -> Any:
    """(rows,) ids. NumPy's options are the numbers of its one row."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    weights = probabilities = xp.exp(shifted)  # relative to the likeliest token's
    floor = options.min_p
    if xp is not np:
        floor = xp.maximum(floor, _cut(xp, probabilities, options))
    elif options.top_p < 1 or options.top_k:
        floor = xp.maximum(floor, _cut_unsorted(probabilities[0], options))
    if xp is not np or options.temperature != 1:
        weights = xp.exp(shifted / options.temperature)
    weights = weights * (probabilities >= floor)
    # In the order of ids, which rounding cannot change, unlike the order of probabilities.
    goal = options.uniform * weights.sum(axis=-1, keepdims=True)
    return _first_reaching(xp, weights, goal)[:, 0]


def _cut(xp: Any, probabilities: Any, options: Options) -> Any:
    """(rows, 1): the least probability that passes top-p and top-k."""
    width = probabilities.shape[-1]
    ordered = xp.sort(probabilities, axis=-1)[:, ::-1]
    share = xp.where(options.top_p < 1, options.top_p, 2)
    last = _first_reaching(xp, ordered, share * probabilities.sum(axis=-1, keepdims=True))
    limit = xp.where(options.top_k > 0, xp.minimum(options.top_k, width), width) - 1
    return xp.take_along_axis(ordered, xp.minimum(last, limit.astype(xp.int32)), axis=-1)


def _cut_unsorted(probabilities: Any, row: Options) -> Any:
    """`_cut` for one row on a CPU, where a full sort takes as long as a small model's step."""
    cut, total = np.float32(0), probabilities.sum()
    # Tokens below this cannot add up to the share that top-p drops.
    negligible = (1 - row.top_p) * total / len(probabilities) * 0.99
    likely = probabilities.compress(probabilities >= negligible)
    if 0 < row.top_k < len(likely):
        cut = np.partition(likely, -int(row.top_k))[-int(row.top_k)]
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
