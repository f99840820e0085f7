"""A request that turns its tokens into text, and stops at the end of text or at a stop string."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runner.engine.request import FinishReason
from runner.engine.rwkv import HostState, RwkvRequest
from runner.engine.sampler import Sampling
from runner.models.rwkv.tokenizer import Tokenizer
from runner.text.options import MAX_HISTORY, TextOptions
from runner.text.stream import TextStream


@dataclass(frozen=True)
class Token:
    """A generated token, and the text that became certain with it, which may be empty."""

    id: int
    text: str


class History(NamedTuple):
    """What sampling needs to know of a text so far."""

    tokens: tuple[int, ...] = ()  # the last of them
    generated: int = 0  # how many of those, at the end, the model wrote
    position: int = 0  # tokens in all

    def after(self, tokens: Sequence[int], generated: bool) -> "History":
        if not tokens:
            return self
        kept = (*self.tokens, *tokens[-MAX_HISTORY:])[-MAX_HISTORY:]
        count = min(self.generated + len(tokens), MAX_HISTORY) if generated else 0
        return History(kept, count, self.position + len(tokens))


class TextRequest(RwkvRequest):
    """`history` is the text's up to the end of `prompt`. `opening` is a chat reply's."""

    def __init__(
        self,
        prompt: Sequence[int],
        start: HostState | None,
        sampling: Sampling,
        options: TextOptions,
        history: History,
        tokenizer: Tokenizer,
        opening: str | None = None,
    ) -> None:
        super().__init__(prompt, options.max_tokens, sampling, start)
        self.options, self.history = options, history
        self.prompt_tokens = 0  # of the user's own, for whoever counts them
        self.outputs: list[Token] = []  # their texts join to the whole text
        self.reached_eos = False
        self._tokenizer = tokenizer
        self._stream = TextStream(options.stop, opening)
        self._held: Token | None = None

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.outputs)

    def accept(self, token: int, logprob: float | None) -> None:
        if token == self._tokenizer.end_of_text and not self.options.ignore_eos:
            self.reached_eos = True
            self.finish("stop")
            return
        if self._held:
            self.outputs.append(self._held)
        output = Token(token, self._stream.push(self._tokenizer.piece(token)))
        # While text is held back, so is its token: if the text ends, that token carries the rest.
        self._held = output if self._stream.holding else None
        if not self._held:
            self.outputs.append(output)
        if self._stream.stopped:
            self.finish("stop")
        super().accept(token, logprob)

    def finish(self, reason: FinishReason, error: Exception | None = None) -> None:
        if last := self._held:
            self.outputs.append(Token(last.id, last.text + self._stream.push(b"", final=True)))
        self._held, self.prompt = None, ()  # a finished request may be kept for long
        super().finish(reason, error)
