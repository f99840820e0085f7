"""A loaded RWKV model, which makes engines and the requests to give them."""

import os
import re
import time
import warnings
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from runner.backends.base import Backend
from runner.engine import prefix
from runner.engine.penalties import (
    Frequency,
    FrequencyPenalty,
    LogitBias,
    Repetition,
    RepetitionPenalty,
)
from runner.engine.rwkv import RwkvEngine, RwkvRequest, Snapshot
from runner.engine.sampler import MIN_TEMPERATURE, LogitProcessor, Sampling
from runner.errors import RunnerWarning, UsageError
from runner.loading import prepare
from runner.models.builder import Builder
from runner.models.rwkv.network import RwkvNetwork
from runner.models.rwkv.tokenizer import NeoxTokenizer, tokenizer_for
from runner.text import scoring
from runner.text.chat import END_OF_TEXT, ChatPrompt, ChatStyle, Message, chat_style
from runner.text.options import TextOptions
from runner.text.reply import ReplyForm
from runner.text.request import History, TextRequest
from runner.text.state import RwkvState, check_state, signature_of
from runner.text.stream import TextStream
from runner.text.tools import Tools
from runner.weights.checkpoint import Checkpoint
from runner.weights.rwkv import open_rwkv

if TYPE_CHECKING:
    from runner.text.constraint import Constraint, Constraints
    from runner.text.grammar import Grammar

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
        self.tokenizer = tokenizer_for(checkpoint, rows, tokenizer, offline)
        self.network = RwkvNetwork(builder)
        self._settings = checkpoint.settings
        self._signature = signature_of(checkpoint.tensors, len(self.network.blocks))
        self._repetition = RepetitionPenalty(backend.xp, rows)
        self._bias = LogitBias(rows)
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

    @cached_property
    def style(self) -> ChatStyle:
        return chat_style(self.network.version, self.tokenizer, self._settings)

    def completion(
        self, prompt: Prompt, state: RwkvState | None = None, **options: Any
    ) -> TextRequest:
        """A request to continue a text or token ids."""
        chosen = TextOptions().updated(options)
        grammar = _grammar(chosen, None)
        constraint = self._constraints.start(grammar.compiled()) if grammar else None
        ids, stream = self._packed_ids(prompt), TextStream(chosen.stop)
        return self._request(ids, self.checked(state), chosen, stream, constraint)

    def chat(
        self,
        messages: str | Sequence[Message],
        system: str | None = None,
        think: bool = False,
        state: RwkvState | None = None,
        tools: Tools | None = None,
        **options: Any,
    ) -> TextRequest:
        """A request for the next reply, or for the rest of an assistant's message that is last."""
        state = self.checked(state)
        prompt, begun = self._chat_prompt(messages, system, think, state, tools)
        if begun and tools:
            if tools.required:
                raise UsageError(
                    "the assistant's begun message cannot also be a required tool call"
                )
            tools = None
        chosen = self.style.preset.updated(options)
        own = chosen.json_schema is not None or chosen.grammar is not None
        if own or (tools and tools.required):
            # The preset's penalties would count against closing quotes, and its stops cut text.
            plain = replace(self.style.preset, presence_penalty=0, frequency_penalty=0, stop=())
            chosen = plain.updated(options)
        constraint = None
        if grammar := _grammar(chosen, tools):
            prompt, constraint = self._constrain(
                prompt, grammar, begun, own or bool(tools and tools.required)
            )
        unshown = ">" if prompt.opening == "" and prompt.text.endswith("</think") else ""
        ids = self._chat_ids(prompt.text)
        stream = TextStream(chosen.stop, prompt.opening, unshown)
        request = self._request(ids, state, chosen, stream, constraint)
        calls: Any = "none" if tools is None else "fenced" if own or tools.required else "any"
        request.form = ReplyForm(prompt.reasoning, calls)
        if prompt.shared and len(ids) <= prefix.MAX_TOKENS:
            ends = list(accumulate(len(self.tokenizer.piece(token)) for token in ids))
            sizes = (len(prompt.text[:end].encode(errors="ignore")) for end in prompt.shared)
            # The last token before each place may join what follows it in another prompt.
            request.checkpoints = [bisect_right(ends, size) - 1 for size in sizes]
        return request

    def chat_history(
        self, messages: Sequence[Message], state: RwkvState | None, tools: Tools | None
    ) -> RwkvRequest:
        """A request that only reads a chat up to the end of its last reply, for a cache to keep."""
        prompt, _ = self._chat_prompt(messages, None, False, state, tools)
        ids = self._chat_ids(prompt.text)
        return self._request(ids, state, TextOptions(max_tokens=0), TextStream())

    def score(self, text: Prompt, state: RwkvState | None, logprobs: int | None) -> scoring.Score:
        top = TextOptions().updated({"logprobs": logprobs}).logprobs
        ids, state = self._packed_ids(text), self.checked(state)
        each = None if top is None else (self.tokenizer, top)
        return scoring.score(
            self.engine(), _after(state, ids), state.arrays if state else None, each
        )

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
        if options.logit_bias:
            self.token_ids(list(options.logit_bias))
            processors[self._bias] = options.logit_bias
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

    @cached_property
    def _constraints(self) -> "Constraints":
        from runner.text.constraint import Constraints

        return Constraints(self.tokenizer, self.network.vocabulary)

    def _packed_ids(self, prompt: Prompt) -> "array[int]":
        """A list would take eight bytes a token."""
        if isinstance(prompt, str):
            return self.tokenizer.encode_packed(prompt)
        return array("i", self.token_ids(prompt))

    def _chat_prompt(
        self,
        messages: str | Sequence[Message],
        system: str | None,
        think: bool,
        state: RwkvState | None,
        tools: Tools | None,
    ) -> tuple[ChatPrompt, str]:
        """The prompt, and the text of the assistant's message if that is last."""
        style = self.style
        untrained = isinstance(self.tokenizer, NeoxTokenizer) and not style.template
        if untrained and "raven" not in self.name.lower():
            text = "Pile models were not trained to chat; using Raven's template"
            warnings.warn(text, RunnerWarning, stacklevel=4)
        if not isinstance(messages, Sequence):
            raise UsageError("messages must be a text, or a list of messages")
        if not isinstance(think, bool | None):
            raise UsageError(f"think must be true or false, not {think!r:.40}")
        listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        if system:
            listed = [{"role": "system", "content": system}, *listed]
        turns = style.turns(listed, tools.listing() if tools else None)
        past = self.tokenizer.decode(state.tokens[-32:]) if state else ""
        begun = turns[-1]["content"] if turns[-1]["role"] == "assistant" else ""
        return style.prompt(turns, bool(think), past), begun

    def _chat_ids(self, text: str) -> "array[int]":
        first, *others = text.split(END_OF_TEXT)
        ids, ending = self.tokenizer.encode_packed(first), self.tokenizer.end_of_text
        for part in others:
            ids.extend([] if ending is None else [ending])
            ids += self.tokenizer.encode_packed(part)
        return ids

    def _constrain(
        self, prompt: ChatPrompt, grammar: "Grammar", begun: str, strict: bool
    ) -> tuple[ChatPrompt, "Constraint"]:
        """The prompt, ended where the grammar starts. Unless `strict`, that allows any text too."""
        lead = ""
        if prompt.opening == "" and prompt.text.endswith("</think"):
            prompt = prompt._replace(text=prompt.text + ">\n")
        elif prompt.opening == "" and prompt.text.endswith(":") and strict:
            lead = " "  # tokens join it to what follows, so the model writes it
        if grammar.own is not None and prompt.opening == "":  # its own spaces must all be shown
            prompt, lead = prompt._replace(text=prompt.text + lead, opening=None), ""
        answer = (
            "" if prompt.reasoning else re.sub(r"\A<think.*?</think>\s*", "", begun, flags=re.S)
        )
        return prompt, self._constraints.start(grammar.compiled(lead, prompt.reasoning), answer)

    def _request(
        self,
        prompt: "array[int]",
        state: RwkvState | None,
        options: TextOptions,
        stream: TextStream,
        constraint: "Constraint | None" = None,
    ) -> TextRequest:
        given = len(prompt)
        if not (prompt or (state and state.tokens)):
            # The network needs a token: begin as a document does.
            ending = self.tokenizer.end_of_text
            prompt.extend(self.tokenizer.encode("\n") if ending is None else [ending])
        history = (state.history if state else History()).after(prompt, generated=False)
        request = TextRequest(
            _after(state, prompt),
            state.arrays if state else None,
            self.sampling(options, history),
            options,
            history,
            self.tokenizer,
            stream,
            constraint,
        )
        request.prompt_tokens = given
        request.origin = state.identity if state else bytes(prefix.ORIGIN_BYTES)
        return request


def _after(state: RwkvState | None, ids: "array[int]") -> "array[int]":
    """The same ids, after the token that a state has yet to read."""
    if state and state.tokens:
        ids.insert(0, state.tokens[-1])
    return ids


def _grammar(options: TextOptions, tools: Tools | None) -> "Grammar | None":
    if options.json_schema is None and options.grammar is None and tools is None:
        return None
    from runner.text.grammar import Grammar, asked_for  # llguidance is slow to import

    own = asked_for(options)
    if tools is None:
        return own
    answer, rules = tools.rules(own.answer if own else None)
    return Grammar(answer, rules, own.own if own else None)
