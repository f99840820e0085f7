"""One sequence being generated: what the host knows of it."""

import time
from dataclasses import dataclass

from runner.models.rwkv.network import State
from runner.models.rwkv.options import MAX_HISTORY, Options
from runner.models.rwkv.sampling import RowSampler
from runner.models.rwkv.state import RwkvState
from runner.models.rwkv.text import TextStream
from runner.models.rwkv.tokenizer import Tokenizer


@dataclass(frozen=True)
class Token:
    """A generated token, and the text that became certain with it, which may be empty."""

    id: int
    text: str


class Row:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        start: RwkvState | None,
        options: Options,
        opening: str | None = None,
    ) -> None:
        self.options = options
        self.start = start
        self.prompt_tokens = len(prompt)
        if start is None and not prompt:  # the network needs a token: begin as a document does
            ending = tokenizer.end_of_text
            prompt = tokenizer.encode("\n") if ending is None else [ending]
        past = list(start._history) if start else []
        self.unread = past[-1:] + prompt  # what the network has to read before it writes
        self.history = (past + prompt[-MAX_HISTORY:])[-MAX_HISTORY:]
        self.position = (start.position if start else 0) + len(prompt)
        self.generated = start._generated if start and not prompt else 0
        self.sampler = RowSampler(options, self.history, self.generated, self.position)

        self.tokens: list[int] = []
        self.events: list[Token] = []  # their texts join to the whole text
        self.finish_reason: str | None = None
        self.error: Exception | None = None
        self.times: list[float] = []  # when it began, had read its prompt, and ended
        # With `keeps_state`: the network's state before the last token, and the tokens written.
        self.keeps_state = False
        self.mark: tuple[State, int] | None = None
        self._tokenizer = tokenizer
        self._stream = TextStream(options.stop, opening)
        self._delayed: Token | None = None

    @property
    def done(self) -> bool:
        return self.finish_reason is not None

    def accept(self, token: int, state: State) -> None:
        """Take the token that was sampled on reaching `state`."""
        if token == self._tokenizer.end_of_text and not self.options.ignore_eos:
            self.finish("stop")
            return
        self.tokens.append(token)
        self.remember(state)
        if self._delayed:
            self.events.append(self._delayed)
        event = Token(token, self._stream.push(self._tokenizer.piece(token)))
        # While text is held back, so is its token: if the row ends, that token carries the rest.
        self._delayed = event if self._stream.holding else None
        if not self._delayed:
            self.events.append(event)
        if self._stream.stopped:
            self.finish("stop")
        elif len(self.tokens) == self.options.max_tokens:
            self.finish("length")

    def remember(self, state: State) -> None:
        if self.keeps_state:
            self.mark = (state, len(self.tokens))

    def finish(self, reason: str, error: Exception | None = None) -> None:
        if self.done:
            return
        if last := self._delayed:
            self.events.append(Token(last.id, last.text + self._stream.push(b"", final=True)))
        self.times.append(time.perf_counter())
        self.unread, self.sampler.memory = [], None  # a finished row may be kept for long
        self.error, self.finish_reason = error, reason
