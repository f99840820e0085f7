"""Which tokens Whisper may choose next: OpenAI's logit filters, for many rows at once."""

import math
from typing import Any, NamedTuple

import numpy as np

from runner.backends.base import Backend
from runner.backends.sampling import Bans, Vocabulary
from runner.engine.sampler import LogitProcessor, column
from runner.models.whisper.tokenizer import TIMESTAMPS, TIMESTAMPS_PER_SECOND, Tokenizer

MAX_INITIAL_TIMESTAMP = 1 * TIMESTAMPS_PER_SECOND


class _History(NamedTuple):
    """All that the rules need to know of each row's tokens so far. Each is (rows, 1)."""

    active: Any
    speech_until: Any  # a timestamp token before which more speech is known to follow
    time: Any  # the latest timestamp token; 0 before the first
    last_is_time: Any
    closed: Any  # the last token is a timestamp that follows text


class TimestampRules(LogitProcessor[float, _History]):
    """Tokens go: a timestamp, text, a later timestamp; then eot, or the same again.

    It also suppresses the tokens that are never spoken. Its setting is the second before which
    more speech is known to follow, or 0.
    """

    def __init__(self, backend: Backend, tokenizer: Tokenizer) -> None:
        self._backend, self._xp, self._begin = backend, backend.xp, tokenizer.timestamp_begin
        suppress = np.zeros(tokenizer.size, np.float32)
        suppress[tokenizer.suppressed] = suppress[self._begin + TIMESTAMPS :] = -np.inf
        self._vocabulary = Vocabulary(self._xp.array(suppress), tokenizer.eot, self._begin)

    def start(self, settings: float | None) -> _History:
        until = self._begin + math.ceil((settings or 0) * TIMESTAMPS_PER_SECOND)
        active, true, false = (column(x, bool) for x in (settings is not None, 1, 0))
        speech_until, time = (column(value, np.int32) for value in (until, 0))
        return _History(active, speech_until, time, last_is_time=true, closed=false)

    def apply(self, logits: Any, state: _History) -> Any:
        xp, begin, first = self._xp, self._begin, state.time == 0
        opened = state.last_is_time & ~state.closed & ~first
        # Time runs forwards, and stands still only from one segment's end to the next one's start.
        earliest = xp.where(state.closed, state.time, state.time + 1)
        latest = xp.where(first, begin + MAX_INITIAL_TIMESTAMP, begin + TIMESTAMPS)
        # Whisper ends on an opening timestamp when it takes that segment to run past the window.
        # In a window cut at a pause it does not, and to go on saves encoding the rest again.
        goes_on = (state.time > begin + MAX_INITIAL_TIMESTAMP) & (state.time < state.speech_until)
        text, markers = first | state.closed, first | (opened & goes_on)
        bans = Bans(state.active, text, markers, earliest, xp.where(opened, 0, latest))
        return self._backend.timestamp_rules(logits, self._vocabulary, bans)

    def advance(self, state: _History, ids: Any) -> _History:
        tokens = ids[:, None].astype(self._xp.int32)
        is_time = tokens >= self._begin
        time = self._xp.where(is_time, tokens, state.time)
        return state._replace(time=time, last_is_time=is_time, closed=is_time & ~state.last_is_time)


class _Mode(NamedTuple):
    """Each is (rows, 1), booleans."""

    active: Any
    first: Any


class TextOnlyRules(LogitProcessor[bool, _Mode]):
    """For a prompt that ends in <|notimestamps|>: spoken text, which may not be blank, then eot."""

    def __init__(self, xp: Any, tokenizer: Tokenizer) -> None:
        self._xp = xp
        later = np.zeros(tokenizer.size, np.float32)
        later[tokenizer.suppressed] = later[tokenizer.eot + 1 :] = -np.inf
        first = later.copy()
        first[[tokenizer.space, tokenizer.eot]] = -np.inf
        self._first, self._later = xp.array(first), xp.array(later)

    def start(self, settings: bool | None) -> _Mode:
        return _Mode(column(bool(settings), bool), column(1, bool))

    def apply(self, logits: Any, state: _Mode) -> Any:
        masks = self._xp.where(state.first, self._first, self._later)
        return self._xp.where(state.active, logits + masks, logits)

    def advance(self, state: _Mode, ids: Any) -> _Mode:
        return state._replace(first=state.first & False)
