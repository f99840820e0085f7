"""The plain definitions of the operations on logits, for `xp`: NumPy on a CPU, MLX on a GPU."""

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


class Vocabulary(NamedTuple):
    """Whisper's tokens: text, then markers from `eot` on, then timestamps from `begin` on."""

    suppress: Any  # (vocabulary,): 0, or minus infinity for a token that is never chosen
    eot: int
    begin: int


class Bans(NamedTuple):
    """What each row of Whisper's logits may not choose. Each is (rows, 1)."""

    active: Any  # if not, the row is left alone
    text: Any
    markers: Any
    earliest: Any  # timestamp tokens outside these two are banned
    latest: Any


def timestamp_rules(xp: Any, logits: Any, vocabulary: Vocabulary, bans: Bans) -> Any:
    """Apply the bans. A timestamp is then due if all of them together outweigh any other token."""
    suppress, eot, begin = vocabulary
    ban, allow = xp.array(np.float32(-np.inf)), xp.array(np.float32(0))
    sections = slice(eot), slice(eot, begin), slice(begin, None)
    text, markers, times = (logits[:, each] + suppress[each] for each in sections)
    ids = xp.array(np.arange(begin, logits.shape[1], dtype=np.int32))
    times = times + xp.where((ids < bans.earliest) | (ids > bans.latest), ban, allow)
    markers = markers + xp.where(bans.markers, ban, allow)
    best_text = text.max(axis=-1, keepdims=True) + xp.where(bans.text, ban, allow)
    best = xp.maximum(best_text, markers.max(axis=-1, keepdims=True))
    due = xp.exp(times - best).sum(axis=-1, keepdims=True) > 1
    text = text + xp.where(due | bans.text, ban, allow)
    ruled = xp.concatenate([text, markers + xp.where(due, ban, allow), times], axis=-1)
    return xp.where(bans.active, ruled, logits)


def sample(xp: Any, logits: Any, options: Any) -> Any:
    """(rows,) int32 ids, from (rows, vocabulary) logits."""
    ids = logits.argmax(axis=-1).astype(xp.int32)
    if xp is np:
        return draw_rows(logits, options, ids)
    columns = Options(*xp.split(options, len(Options._fields), axis=1))
    ids = xp.where(columns.temperature[:, 0] > 0, _draw(xp, logits, columns), ids)
    return xp.where(columns.forced[:, 0] < 0, ids, columns.forced[:, 0].astype(xp.int32))


def draw_rows(logits: Any, options: Any, ids: Any) -> Any:
    """In NumPy: change the greedy `ids` where asked. A row at a time stays in the cache."""
    for index, row in enumerate(map(Options._make, options.tolist())):
        if row.forced >= 0:
            ids[index] = row.forced
        elif row.temperature:
            ids[index] = _draw(np, logits[index, None], row)[0]
    return ids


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
