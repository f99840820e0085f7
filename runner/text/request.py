"""A request that turns its tokens into text, and stops at the end of text or at a stop string."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from runner.engine.base import require_finite
from runner.engine.request import FinishReason
from runner.engine.rwkv import HostState, RwkvRequest
from runner.engine.sampler import Sampling
from runner.errors import BackendError, UsageError
from runner.models.rwkv.tokenizer import Tokenizer
from runner.text.options import MAX_HISTORY, TextOptions
from runner.text.reply import Reply, ReplyForm
from runner.text.stream import TextStream
from runner.text.tokens import Token, scored

if TYPE_CHECKING:
    from runner.text.constraint import Constraint

_LAST_POSITION = 1 << 62  # a range's length must fit a machine word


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
    """`history` is the text's up to the end of `prompt`."""

    def __init__(
        self,
        prompt: Sequence[int],
        start: HostState | None,
        sampling: Sampling,
        options: TextOptions,
        history: History,
        tokenizer: Tokenizer,
        stream: TextStream,
        constraint: "Constraint | None" = None,
    ) -> None:
        if constraint:
            sampling = replace(sampling, mask=lambda: constraint.allowed)
        super().__init__(prompt, options.max_tokens, sampling, start)
        self.options, self.history = options, history
        self.form = ReplyForm()
        self.prompt_tokens = 0  # of the user's own, for whoever counts them
        self.outputs: list[Token] = []  # their texts join to the whole text
        self.ending: Token | None = None  # the token that ended it, and is no part of it
        self.prompt_logprobs: list[Token] = []  # after `score_prompt`: all but the first token
        self._tokenizer, self._stream, self._constraint = tokenizer, stream, constraint
        self._held: Token | None = None
        self._unscored = 0  # tokens of the prompt whose logits are yet to come
        self._logits: Any = None  # (vocabulary,) for the next token
        if options.logprobs is not None:
            self.report_logits(range(self.prefill_length, _LAST_POSITION), self._take_logits)

    def score_prompt(self) -> None:
        self._unscored = self.prefill_length
        self.report_logits(range(_LAST_POSITION), self._take_logits)

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.outputs)

    @property
    def reached_eos(self) -> bool:
        return self.ending is not None

    @property
    def cached_prompt_tokens(self) -> int:
        """Those of `prompt_tokens` that were not read again. A state's last token is not one."""
        return max(self.cached_tokens - (self.prefill_length + 1 - self.prompt_tokens), 0)

    def reply(self) -> Reply:
        """The text so far, in its parts."""
        reply = Reply(self.form)
        reply.push(self.text, self.done)
        return reply

    def accept(self, token: int, logprob: float | None) -> None:
        constraint = self._constraint
        if constraint:
            ends = constraint.ends_with(token)
        else:
            ends = token == self._tokenizer.end_of_text and not self.options.ignore_eos
        if ends:
            self.ending = self._output(token, "")
            self.finish("stop")
            return
        if self._held:
            self.outputs.append(self._held)
        output = self._output(token, self._stream.push(self._tokenizer.piece(token)))
        # While text is held back, so is its token: if the text ends, that token carries the rest.
        self._held = output if self._stream.holding else None
        if not self._held:
            self.outputs.append(output)
        if constraint:
            self._follow(constraint, token)
        elif self._stream.stopped:
            self.finish("stop")
        super().accept(token, logprob)

    def finish(self, reason: FinishReason, error: Exception | None = None) -> None:
        if last := self._held:
            self.outputs.append(replace(last, text=last.text + self._stream.push(b"", final=True)))
        # A finished request may be kept for long.
        self._held, self.prompt, self._constraint, self._logits = None, (), None, None
        self.sampling = replace(self.sampling, mask=None)
        try:
            require_finite(token.logprob or 0 for token in self.prompt_logprobs)
        except BackendError as failure:
            reason, error = "error", failure
        super().finish(reason, error)

    def _follow(self, constraint: "Constraint", token: int) -> None:
        try:
            constraint.advance(token)
        except UsageError as error:  # it has led to a dead end, or grown too costly to follow
            self.finish("error", error)
            return
        if self._stream.stopped:
            # The stop string is taken off, so only free text is still whole.
            whole = self.form.calls == "any" and constraint.satisfied and not constraint.exhausted
            self.finish("stop" if whole else "length")
        elif constraint.exhausted:
            self.finish("stop")

    def _take_logits(self, logits: Any) -> None:
        for row in np.asarray(logits):
            if self._unscored:
                target = self.prompt[-self._unscored]
                top = self.options.logprobs or 0
                self.prompt_logprobs.append(scored(row, target, self._tokenizer, top))
                self._unscored -= 1
            else:
                self._logits = row

    def _output(self, token: int, text: str) -> Token:
        if self.options.logprobs is None:
            return Token(token, text)
        return replace(
            scored(self._logits, token, self._tokenizer, self.options.logprobs), text=text
        )
