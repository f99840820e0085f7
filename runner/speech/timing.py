"""Word timestamps by DTW, from where the decoder's cross-attention looks at each token."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.backends.host import blas_threads
from runner.backends.sampling import log_softmax_at
from runner.engine.base import require_finite
from runner.engine.whisper import EncodedWindow, WhisperRequest
from runner.models.whisper.languages import UNSPACED
from runner.models.whisper.tokenizer import TIMESTAMPS_PER_SECOND
from runner.speech.buffer import Floats
from runner.speech.context import Context
from runner.speech.drafts import Draft
from runner.speech.words import Alignment, with_words
from runner.weights.whisper import HEAD_SIZE

MEDIAN_WIDTH = 7  # audio positions


async def add_word_timestamps(
    context: Context, audio: EncodedWindow, drafts: Sequence[Draft], language: str, duration: float
) -> list[Draft]:
    """A window's drafts, each of which has some text, with their words."""
    tokenizer, task = context.model.tokenizer, context.options.task
    text = [token for draft in drafts for token in draft.tokens if token < tokenizer.eot]
    if not text:
        return list(drafts)
    alignment = await align(context, audio, tokenizer.sot_sequence(language, task), text, duration)
    spaced = task == "translate" or language not in UNSPACED
    return with_words(drafts, alignment, tokenizer.eot, spaced)


async def align(
    context: Context,
    audio: EncodedWindow,
    sot_sequence: Sequence[int],
    text: Sequence[int],
    duration: float,
) -> Alignment:
    """Force the text tokens, without timestamps, and trace them through the window's audio."""
    model, tokenizer = context.model, context.model.tokenizer
    request = WhisperRequest(audio, [*sot_sequence, tokenizer.no_timestamps, *text, tokenizer.eot])
    request.queries = []
    reported: list[Any] = []
    request.report_logits(range(len(sot_sequence), len(sot_sequence) + len(text)), reported.append)
    await context.run(request)

    assert audio.features is not None
    positions = max(round(duration * 100) // (100 // TIMESTAMPS_PER_SECOND), 1)
    total = np.zeros((len(request.prompt), positions), np.float32)
    with model.backend.active(), np.errstate(all="ignore"):
        logits = np.concatenate([np.asarray(part)[:, : tokenizer.eot] for part in reported])
        probabilities = np.exp(log_softmax_at(np, logits, np.array(text)[:, None]))[:, 0].tolist()
        for block, heads in model.alignment_heads.items():
            queries = np.concatenate([_by_head(chunk[block]) for chunk in request.queries])
            attention = model.network.decoder.blocks[block].cross_attn
            keys = _by_head(attention.key(audio.features[:, :positions]))
            with blas_threads(1):
                for head in heads:
                    total += _emphasis(queries[:, head] @ keys[:, head].T)
    require_finite([*probabilities, total.sum()])
    # A row attends to the token that it predicts, so the one before the text comes first.
    entries = dtw(-total[len(sot_sequence) : -1])
    return Alignment([entry / TIMESTAMPS_PER_SECOND for entry in entries], probabilities)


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


def dtw(costs: NDArray[np.floating]) -> list[int]:
    """Dynamic time warping (DTW): the column at which the cheapest path enters each row.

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
