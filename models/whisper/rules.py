"""Which tokens may come next: OpenAI's rules, for many rows at once.

Arrays are `xp`'s, NumPy's or MLX's, and none is read back, so a GPU never waits on a rule. Masks
are added rather than selected, so that a NaN anywhere reaches the chosen token's probability.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from runner.models.picking import pick_rows
from runner.models.whisper.vocabulary import TIMESTAMPS, TIMESTAMPS_PER_SECOND, Vocabulary

LATEST_FIRST_TIMESTAMP = 1 * TIMESTAMPS_PER_SECOND


class History(NamedTuple):
    """All that the rules need to know of each row's tokens so far. Each is (rows, 1)."""

    speech_until: Any  # a timestamp token before which more speech is known to follow
    time: Any  # the latest timestamp token
    last_is_time: Any
    closed: Any  # the last token is a timestamp that follows text


class Rules:
    """Tokens go: a timestamp, text, a later timestamp; then the end, or the same again."""

    def __init__(self, vocabulary: Vocabulary, xp: Any) -> None:
        self.xp = xp
        self.end, self.time_zero = vocabulary.end, vocabulary.time_zero
        never = np.zeros(vocabulary.size, np.float32)
        never[vocabulary.suppressed] = never[self.time_zero + TIMESTAMPS :] = -np.inf
        first = np.full(vocabulary.size, -np.inf, np.float32)
        first[self.time_zero : self.time_zero + LATEST_FIRST_TIMESTAMP + 1] = 0
        self._first = xp.array(first)
        self._never = [xp.array(part) for part in self._split(never)]
        self._time_ids = xp.array(np.arange(self.time_zero, vocabulary.size, dtype=np.int32))
        self._ban, self._allow = xp.array(np.float32(-np.inf)), xp.array(np.float32(0))

    def begin(self, speech_until: Sequence[float]) -> History:
        """Before the first token of rows that hold speech until these seconds; 0 if unknown."""
        steps = np.ceil(np.array(speech_until)[:, None] * TIMESTAMPS_PER_SECOND)
        until = self.xp.array(steps.astype(np.int32) + self.time_zero)
        return History(until, self.xp.zeros_like(until), until > 0, until < 0)

    def apply(self, logits: Any, history: History, first: bool = False) -> Any:
        """(rows, vocabulary) logits with what is ruled out at -inf."""
        if first:
            return logits + self._first
        xp = self.xp
        text, markers, times = (
            part + never for part, never in zip(self._split(logits), self._never, strict=True)
        )
        # Time runs forwards, and stands still only from one segment's end to the next one's start.
        earliest = xp.where(history.closed, history.time, history.time + 1)
        opened = history.last_is_time & ~history.closed
        times = times + self._mask((self._time_ids < earliest) | opened)
        # Whisper ends on an opening timestamp when it takes that segment to run past the window.
        # In a window cut at a pause it does not, and to go on saves hearing the rest again.
        later = history.time > self.time_zero + LATEST_FIRST_TIMESTAMP
        markers = markers + self._mask(opened & later & (history.time < history.speech_until))
        # A timestamp is due once all of them together outweigh any other token.
        best_text = text.max(axis=-1, keepdims=True) + self._mask(history.closed)
        best = xp.maximum(best_text, markers.max(axis=-1, keepdims=True))
        due = xp.exp(times - best).sum(axis=-1, keepdims=True) > 1
        parts = [text + self._mask(due | history.closed), markers + self._mask(due), times]
        return xp.concatenate(parts, axis=-1)

    def advance(self, history: History, tokens: Any) -> History:
        """The history after one more token a row."""
        tokens = tokens[:, None].astype(self.xp.int32)
        is_time = tokens >= self.time_zero
        time = self.xp.where(is_time, tokens, history.time)
        return History(history.speech_until, time, is_time, is_time & ~history.last_is_time)

    def select(self, history: History, rows: Sequence[int]) -> History:
        return History(*(pick_rows(self.xp, part, rows) for part in history))

    def _split(self, values: Any) -> tuple[Any, Any, Any]:
        end, zero = self.end, self.time_zero
        return values[..., :end], values[..., end:zero], values[..., zero:]

    def _mask(self, banned: Any) -> Any:
        return self.xp.where(banned, self._ban, self._allow)
