"""A continuation that is written as it is read."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from runner.errors import BackendError, UsageError
from runner.models.rwkv.engine import NOT_FINITE, Engine
from runner.models.rwkv.options import MAX_HISTORY
from runner.models.rwkv.row import Row, Token
from runner.models.rwkv.state import RwkvState

if TYPE_CHECKING:
    from runner.rwkv import Rwkv


class Generation:
    """Iterate over it for tokens, or call `read`. Its properties tell of the work so far."""

    def __init__(self, model: "Rwkv", row: Row) -> None:
        self._model = model
        self._row = row
        self._engine: Engine | None = None
        self._seen = 0

    def __iter__(self) -> Iterator[Token]:
        return self

    def __next__(self) -> Token:
        row = self._row
        if self._engine is None:
            row.keeps_state = True
            self._join(self._model._new_engine(1))
        while self._engine is not None and self._seen == len(row.events) and not row.done:
            self._engine.step()
        if self._seen == len(row.events):
            raise row.error or StopIteration
        self._seen += 1
        return row.events[self._seen - 1]

    def read(self) -> str:
        """Run to the end, and return the whole text."""
        for _ in self:
            pass
        return self.text

    def close(self) -> None:
        """End here. The text and the state so far stay readable."""
        self._row.finish("cancelled")

    @property
    def text(self) -> str:
        return "".join(token.text for token in self._row.events)

    @property
    def tokens(self) -> list[int]:
        """The generated ids: with those of a stop string, without the end of text."""
        return [token.id for token in self._row.events]

    @property
    def prompt_tokens(self) -> int:
        return self._row.prompt_tokens

    @property
    def finish_reason(self) -> str | None:
        """None until it is one of stop, length, cancelled and error."""
        return self._row.finish_reason

    @property
    def timings(self) -> dict[str, float]:
        """Seconds to load the model, to read the prompt, and to write the tokens."""
        row = self._row
        now = row.times[-1] if row.done else time.perf_counter()
        began, read, ended = [*row.times, now, now, now][:3]
        return {"load_s": self._model._load_s, "prefill_s": read - began, "decode_s": ended - read}

    @property
    def state(self) -> RwkvState:
        """The place after the prompt and the tokens so far, to save or to go on from."""
        row = self._row
        if row.mark is None:
            raise UsageError(
                "a generation has a state once it has read its prompt, outside a batch"
            )
        parts, count = row.mark
        with self._model._network.backend.active():
            arrays = tuple(np.array(part)[0] for part in parts)
        if not all(np.isfinite(array).all() for array in arrays):
            raise BackendError(NOT_FINITE)
        return RwkvState(
            arrays,
            tuple((row.history + row.tokens[:count])[-MAX_HISTORY:]),
            min(row.generated + count, MAX_HISTORY),
            self._model.model,
            self._model._signature,
            row.position + count,
        )

    def _join(self, engine: Engine) -> None:
        if self._engine is not None:
            raise UsageError("this generation has already started")
        self._engine = engine
        engine.add(self._row)
