"""A loaded RWKV model, which makes engines and the requests to give them."""

import os
import time
import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from runner.backends.base import Backend
from runner.engine.penalties import Frequency, FrequencyPenalty, Repetition, RepetitionPenalty
from runner.engine.rwkv import RwkvEngine, Snapshot
from runner.engine.sampler import MIN_TEMPERATURE, LogitProcessor, Sampling
from runner.errors import RunnerWarning, UsageError
from runner.loading import prepare
from runner.models.builder import Builder
from runner.models.rwkv.network import RwkvNetwork
from runner.models.rwkv.tokenizer import NeoxTokenizer, choose_tokenizer
from runner.text.chat import chat_style
from runner.text.options import TextOptions
from runner.text.request import History, TextRequest
from runner.text.state import RwkvState, check_state, signature_of
from runner.weights.checkpoint import Checkpoint
from runner.weights.rwkv import open_rwkv

Prompt = str | Sequence[int]


class RwkvModel:
    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        tokenizer: str | os.PathLike[str] | None = None,
        offline: bool = False,
    ) -> None:
        self.name, self.backend, self.load_s = checkpoint.name, backend, 0.0
        builder = Builder(checkpoint.tensors, backend)
        rows = builder.tensor("emb.weight", None, None).shape[0]
        self.tokenizer = choose_tokenizer(rows, tokenizer, checkpoint.tokenizer, offline)
        self.network = RwkvNetwork(builder)
        self._signature = signature_of(checkpoint.tensors, len(self.network.blocks))
        self._repetition = RepetitionPenalty(backend.xp, rows)
        self._frequency: FrequencyPenalty | None = None  # made on first use: it needs an encoder

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str],
        tokenizer: str | os.PathLike[str] | None = None,
        backend: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
        revision: str | None = None,
        offline: bool = False,
    ) -> "RwkvModel":
        began = time.perf_counter()
        checkpoint, opened = prepare(
            lambda: open_rwkv(os.fspath(model), revision, offline), backend, precision, threads
        )
        loaded = cls(checkpoint, opened, tokenizer, offline)
        loaded.load_s = time.perf_counter() - began
        return loaded

    def engine(self, capacity: int = 1) -> RwkvEngine:
        return RwkvEngine(self.network, capacity)

    def completion(
        self, prompt: Prompt, state: RwkvState | None = None, **options: Any
    ) -> TextRequest:
        """A request to continue a text or token ids."""
        chosen = TextOptions().updated(options)
        return self._request(self.token_ids(prompt), self.checked(state), chosen)

    def chat(
        self,
        messages: str | Sequence[Mapping[str, str]],
        system: str | None = None,
        think: bool = False,
        state: RwkvState | None = None,
        **options: Any,
    ) -> TextRequest:
        """A request for the next reply."""
        style = chat_style(self.network.version, self.tokenizer)
        chosen = style.preset.updated(options)
        if isinstance(self.tokenizer, NeoxTokenizer) and "raven" not in self.name.lower():
            text = "Pile models were not trained to chat; using Raven's template"
            warnings.warn(text, RunnerWarning, stacklevel=3)
        if not isinstance(messages, Sequence):
            raise UsageError("messages must be a text, or a list of messages")
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        if system:
            turns = [{"role": "system", "content": system}, *turns]
        state = self.checked(state)
        past = self.tokenizer.decode(state.tokens[-32:]) if state else ""
        prompt = self.tokenizer.encode(style.render(turns, think, past))
        return self._request(prompt, state, chosen, style.opening(think))

    def sampling(self, options: TextOptions, history: History) -> Sampling:
        """A draw depends on the seed and the place in the text alone.

        So a saved state goes on as the unbroken run would have.
        """
        processors: dict[LogitProcessor[Any, Any], Any] = {}
        if options.repeat_penalty != 1:
            recent = Repetition(options.repeat_penalty, options.repeat_last_n, history.tokens)
            processors[self._repetition] = recent
        if options.presence_penalty or options.frequency_penalty:
            if self._frequency is None:
                uncounted = self.tokenizer.unpenalised
                self._frequency = FrequencyPenalty(
                    self.backend.xp, self.network.vocabulary, uncounted
                )
            processors[self._frequency] = Frequency(
                options.presence_penalty,
                options.frequency_penalty,
                options.penalty_decay,
                history.tokens[len(history.tokens) - history.generated :],
            )
        if options.temperature < MIN_TEMPERATURE:
            return Sampling(processors=processors)
        bits = np.random.PCG64(options.seed)
        bits.advance(history.position)
        cuts = options.top_p, options.top_k, options.min_p
        return Sampling(options.temperature, *cuts, np.random.Generator(bits), processors)

    def state_at(self, request: TextRequest, snapshot: Snapshot) -> RwkvState:
        written = request.tokens[: snapshot.generated]
        tokens, generated, position = request.history.after(written, generated=True)
        return RwkvState(position, snapshot.state, tokens, generated, self.name, self._signature)

    def token_ids(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        rows = self.network.vocabulary
        for token in prompt:
            if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= token < rows:
                raise UsageError(f"a token id must be from 0 to {rows - 1}, not {token!r:.40}")
        return list(map(int, prompt))

    def checked(self, state: RwkvState | None) -> RwkvState | None:
        """The state, if this model made it."""
        if not isinstance(state, RwkvState | None):
            raise UsageError("state must be an RwkvState; `load_state` reads one from a file")
        if state is not None and state.signature is not self._signature:
            check_state(state, self.network, self._signature)
        return state

    def _request(
        self,
        prompt: list[int],
        state: RwkvState | None,
        options: TextOptions,
        opening: str | None = None,
    ) -> TextRequest:
        given = len(prompt)
        if state is None and not prompt:  # the network needs a token: begin as a document does
            ending = self.tokenizer.end_of_text
            prompt = self.tokenizer.encode("\n") if ending is None else [ending]
        history = (state.history if state else History()).after(prompt, generated=False)
        request = TextRequest(
            state.followed_by(prompt) if state else prompt,
            state.arrays if state else None,
            self.sampling(options, history),
            options,
            history,
            self.tokenizer,
            opening,
        )
        request.prompt_tokens = given
        return request
