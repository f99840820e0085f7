"""One piece of work for an engine, and what it has given so far."""

import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

from runner.engine.sampler import Sampling

FinishReason = Literal["stop", "length", "cancelled", "error"]
GREEDY = Sampling()


class Request:
    """Prefill a prompt, then decode up to `max_tokens`. Subclasses say when to stop sooner."""

    rows = 1  # of the decoding batch; more than one only in a beam search

    def __init__(self, prompt: Sequence[int], max_tokens: int, sampling: Sampling = GREEDY) -> None:
        self.prompt = prompt
        self.max_tokens = max_tokens
        self.sampling = sampling
        # Owners share the batch evenly, so one may be paused for another. That is for RWKV alone.
        self.owner: Hashable = None
        # The last token is the first input to the decoding batch, so a row that joins it needs no
        # other treatment than a row that stays.
        self.prefill_length = len(prompt) - 1
        self.cached_tokens = 0  # of the prompt, that its starting state has already taken in
        self.logit_positions: Sequence[int] = ()
        self.on_logits: Callable[[Any], None] = lambda _: None

        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.times: list[float] = []  # when its prefill began, when that ended, and when it did

    def report_logits(self, positions: Sequence[int], on_logits: Callable[[Any], None]) -> None:
        """Ask for the logits that follow these rising positions, counted from the prompt's start.

        They come in order, as (count, vocabulary) `xp` arrays that no processor has changed.
        """
        self.logit_positions, self.on_logits = positions, on_logits

    @property
    def done(self) -> bool:
        return self.finish_reason is not None

    def accept(self, token: int, logprob: float | None) -> None:
        """Take the next token."""
        self.tokens.append(token)
        if len(self.tokens) == self.max_tokens:
            self.finish("length")

    def search(self, xp: Any, logits: Any) -> list[tuple[int, int]]:
        """With several rows, this takes `accept`'s place: each row's parent row and next token."""
        raise NotImplementedError

    def finish(self, reason: FinishReason, error: Exception | None = None) -> None:
        if not self.done:
            self.times.append(time.perf_counter())
            self.error, self.finish_reason = error, reason
