"""When each token was spoken, from where the decoder's cross-attention looks while writing it."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.backends.host import blas_threads
from runner.models.softmax import log_softmax_at
from runner.models.whisper.hearing import Hearing
from runner.models.whisper.network import Decoder
from runner.models.whisper.search import require_finite
from runner.models.whisper.tape import Floats
from runner.models.whisper.vocabulary import TIMESTAMPS_PER_SECOND
from runner.weights.whisper import HEAD_SIZE

MEDIAN_WIDTH = 7  # audio positions

Heads = dict[int, list[int]]  # a block's index: its heads that follow the speech


class Alignment(NamedTuple):
    times: list[float]  # seconds at which each token starts, then at which the last one ends
    probabilities: list[float]


def alignment_heads(listed: Sequence[Sequence[int]] | None, decoder: Decoder) -> Heads:
    """The checkpoint's (block, head) pairs, or else every head of the later half of the blocks."""
    blocks, heads = len(decoder.blocks), decoder.width // HEAD_SIZE
    pairs = listed or list(product(range(blocks // 2, blocks), range(heads)))
    found: Heads = {}
    for block, head in pairs:
        found.setdefault(block, []).append(head)
    return found


def align(
    hearing: Hearing,
    window: int,
    heads: Heads,
    opening: Sequence[int],
    text: Sequence[int],
    duration: float,
) -> Alignment:
    """Read the text tokens again without timestamps, and trace them through the window's audio."""
    decoder, vocabulary = hearing.decoder, hearing.vocabulary
    positions = max(round(duration * 100) // (100 // TIMESTAMPS_PER_SECOND), 1)
    rows = hearing.rows([window])
    stream = rows.feed([[*opening, vocabulary.no_timestamps, *text, vocabulary.end]])
    total = np.zeros((rows.length, positions), np.float32)
    with decoder.backend.active(), np.errstate(all="ignore"):
        logits = np.asarray(decoder.logits(stream[:, len(opening) : -2]))[0, :, : vocabulary.end]
        chances = np.exp(log_softmax_at(np, logits, np.array(text)[:, None]))[:, 0].tolist()
        features = hearing.features[window : window + 1, :positions]
        for block, chosen in heads.items():
            queries = _by_head(rows.queries[block])
            keys = _by_head(decoder.blocks[block].cross_attn.key(features))
            with blas_threads(1):
                for head in chosen:
                    total += _emphasis(queries[:, head] @ keys[:, head].T)
    require_finite([*chances, total.sum()])
    # A row attends to the token that it predicts, so the one before the text comes first.
    entries = warp(-total[len(opening) : -1])
    return Alignment([entry / TIMESTAMPS_PER_SECOND for entry in entries], chances)


def _by_head(x: mx.array) -> Floats:
    return np.asarray(x.astype(mx.float32)).reshape(x.shape[1], -1, HEAD_SIZE)


def _emphasis(scores: Floats) -> Floats:
    """How much more each token attends to a position than the others do: (tokens, positions)."""
    weights = np.exp((scores - scores.max(axis=1, keepdims=True)) * HEAD_SIZE**-0.5)
    weights /= weights.sum(axis=1, keepdims=True)
    weights -= weights.mean(axis=0)
    return median_filter(weights / np.maximum(weights.std(axis=0), 1e-20))


def median_filter(values: Floats) -> Floats:
    """Along the rows, mirrored at their ends."""
    reach, length = MEDIAN_WIDTH // 2, values.shape[1]
    if length <= reach:
        return values
    padded = np.pad(values, [(0, 0), (reach, reach)], "reflect")
    shifts = [padded[:, shift : shift + length] for shift in range(MEDIAN_WIDTH)]
    # Bubble the largest out until it is the median: far quicker than a sort for each value.
    for _ in range(reach + 1):
        largest = shifts.pop()
        for at, shift in enumerate(shifts):
            shifts[at], largest = np.minimum(shift, largest), np.maximum(shift, largest)
    return largest


def warp(costs: NDArray[np.floating]) -> list[int]:
    """Dynamic time warping: the column at which the cheapest path enters each row.

    The path runs from the first cell to the last, stepping right, down or diagonally.
    """
    rows, columns = costs.shape
    through = np.cumsum(costs, axis=1, dtype=np.float64)
    # Entering a row at column k and leaving it at j costs entry[k] + through[j], so a running
    # minimum of `entry` settles a whole row at once.
    entry = costs - through
    entry[0, 1:] = np.inf
    best = np.full((rows, columns + 1), np.inf)  # to reach each cell, with a column on the left
    for row in range(rows):
        if row:
            entry[row] += np.minimum(best[row - 1, :-1], best[row - 1, 1:])
        best[row, 1:] = np.minimum.accumulate(entry[row]) + through[row]
    entries, column = [0] * rows, columns - 1
    for row in range(rows - 1, 0, -1):
        column = entries[row] = int(entry[row, : column + 1].argmin())
        column -= int(best[row - 1, column] < best[row - 1, column + 1])
    return entries
