"""Holding a text to a grammar, a token at a time."""

from contextlib import suppress
from functools import lru_cache
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from runner.errors import InputError, UsageError
from runner.models.rwkv.tokenizer import Tokenizer
from runner.text.grammar import LIMITS, refusal


class Constraint:
    """One text's place in a grammar. `allowed` has a boolean for each token that might be next."""

    allowed: NDArray[np.bool_]

    def __init__(self, matcher: LLMatcher, end_of_text: int | None) -> None:
        self._matcher, self._end_of_text = matcher, end_of_text
        self._look_ahead()

    @property
    def satisfied(self) -> bool:
        """Whether the text may end here."""
        return self._matcher.is_accepting()

    @property
    def exhausted(self) -> bool:
        """Whether the text must end here."""
        return self._matcher.is_stopped()

    def ends_with(self, token: int) -> bool:
        """Whether choosing this token means that the text is over, without it."""
        return not self._continuing[token]

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._look_ahead()

    def _look_ahead(self) -> None:
        # The grammar's own end token is the one past the vocabulary.
        self.allowed = self._continuing = (
            np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[:-1] > 0
        )
        if self._matcher.is_error():
            raise refusal("the grammar", self._matcher.get_error())
        if self.satisfied:
            # With no end-of-text token, any that the grammar has no use for stands for one.
            ending = slice(None) if self._end_of_text is None else self._end_of_text
            self.allowed = self._continuing.copy()
            self.allowed[ending] = True


class _Vocabulary:
    """A tokenizer as llguidance wants one."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, rows: int) -> None:
        self._tokenizer = tokenizer
        self.tokens = [*map(tokenizer.piece, range(rows)), b""]
        self.eos_token_id, self.special_token_ids = rows, [rows]
        self._single = {
            piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1
        }

    def __call__(self, data: bytes) -> list[int]:
        """Text that the grammar forces. A BPE may normalise it or see special tokens in it."""
        with suppress(InputError):
            ids = self._tokenizer.encode(data.decode())
            if b"".join(self.tokens[token] for token in ids) == data:
                return ids
        # A byte that has no token is a dead end, which the matcher reports when it gets there.
        return [self._single[byte] for byte in takewhile(self._single.__contains__, data)]


class Constraints:
    """Makes constraints for one model. The latest grammars are compiled only once."""

    def __init__(self, tokenizer: Tokenizer, rows: int) -> None:
        self._end_of_text = tokenizer.end_of_text
        self._vocabulary = _Vocabulary(tokenizer, rows)
        indexed = LLTokenizer(TokenizerWrapper(self._vocabulary))
        self._compile = lru_cache(8)(
            lambda grammar: LLMatcher(indexed, grammar, log_level=0, limits=LIMITS)
        )

    def start(self, grammar: str, begun: str = "") -> Constraint:
        """`begun` is the part of the text that is already in the prompt."""
        matcher = self._compile(grammar).deep_copy()
        if begun and not matcher.is_error():
            matcher.consume_tokens(self._vocabulary(begun.encode()))
            if matcher.is_error():
                raise UsageError("the assistant's begun message does not fit the schema or grammar")
        return Constraint(matcher, self._end_of_text)
