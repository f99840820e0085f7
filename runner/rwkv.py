"""Text generation with RWKV: a thin client of its engine."""

import math
import os
import reprlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from runner.engine.prefix import CachingEngine, PrefixCache
from runner.engine.rwkv import RwkvEngine
from runner.errors import UsageError
from runner.text.model import RwkvModel
from runner.text.options import DEFAULT_CACHE_MB, MAX_BATCH_SIZE, Keywords
from runner.text.request import TextRequest
from runner.text.scoring import Score
from runner.text.state import RwkvState, read_state
from runner.text.tokens import Token
from runner.text.tools import Tools
from runner.weights.names import DEFAULT_RWKV

if TYPE_CHECKING:
    from typing_extensions import Unpack

_LOOKAHEAD = 64  # batches' worth of finished generations that may wait for an earlier, longer one


def load_rwkv(
    model: str | os.PathLike[str] = DEFAULT_RWKV,
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    backend: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    revision: str | None = None,
    offline: bool = False,
    cache_mb: float = DEFAULT_CACHE_MB,
) -> "Rwkv":
    """Load a short name, a Hub repo id, `REPO:FILE`, or a local file or folder.

    `tokenizer` is "world", "neox", "bytes" or a file; by default the checkpoint decides.
    `cache_mb` bounds the states that chats and batches keep, so as not to read a text twice.
    """
    if not (isinstance(cache_mb, int | float) and 0 <= cache_mb < math.inf):
        raise UsageError(f"cache_mb must be a number of 0 or more, not {cache_mb!r:.40}")
    loaded = RwkvModel.load(model, tokenizer, backend, precision, threads, revision, offline)
    return Rwkv(loaded, cache_mb)


class _Ticket:
    """A request, and the engine that has it: its own, unless a batch took it first."""

    def __init__(self, request: TextRequest, own_engine: Callable[[], RwkvEngine]) -> None:
        self.request, self.own_engine = request, own_engine
        self.engine: RwkvEngine | None = None

    def submit(self, engine: RwkvEngine) -> RwkvEngine:
        if self.engine is not None:
            raise UsageError("this generation has already started")
        self.engine = engine
        engine.submit(self.request)
        return engine


class Generation:
    """Iterate over it for tokens, or call `read`. Its properties tell of the work so far."""

    def __init__(self, model: RwkvModel, ticket: _Ticket) -> None:
        self._model, self._ticket, self._request = model, ticket, ticket.request
        self._seen = 0

    def __repr__(self) -> str:
        status = self.finish_reason or ("unstarted" if self._ticket.engine is None else "running")
        return f"<Generation, {status}: {len(self.tokens)} tokens, {reprlib.repr(self.text)}>"

    def __enter__(self) -> "Generation":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Token]:
        return self

    def __next__(self) -> Token:
        request, engine = self._request, self._ticket.engine
        if engine is None:
            request.keeps_state = True
            engine = self._ticket.submit(self._ticket.own_engine())
        while self._seen == len(request.outputs) and not request.done:
            engine.step()
        if self._seen == len(request.outputs):
            raise request.error or StopIteration
        self._seen += 1
        return request.outputs[self._seen - 1]

    def read(self) -> str:
        """Run to the end, and return the whole text."""
        for _ in self:
            pass
        return self.text

    def close(self) -> None:
        """End here. The text and the state so far stay readable."""
        self._engine().cancel(self._request)

    @property
    def text(self) -> str:
        return self._request.text

    @property
    def reasoning(self) -> str:
        """What a chat reply's think block holds."""
        return self._request.reply().reasoning

    @property
    def content(self) -> str:
        """The text without its think block and its tool calls."""
        return self._request.reply().content

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """Each one's `name`, and its `arguments` as JSON text."""
        return self._request.reply().tool_calls

    @property
    def logprobs(self) -> list[Token]:
        """The generated tokens, if they were asked to have log-probabilities."""
        return [token for token in self._request.outputs if token.logprob is not None]

    @property
    def seed(self) -> int:
        return self._request.options.seed

    @property
    def tokens(self) -> list[int]:
        """The generated ids: with those of a stop string, without the end of text."""
        return [token.id for token in self._request.outputs]

    @property
    def prompt_tokens(self) -> int:
        return self._request.prompt_tokens

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens did not have to be read."""
        return self._request.cached_prompt_tokens

    @property
    def finish_reason(self) -> str | None:
        """None until it is one of stop, length, cancelled and error."""
        return self._request.finish_reason

    @property
    def timings(self) -> dict[str, float]:
        """Seconds to load the model, to prefill the prompt, and to decode the tokens."""
        times = self._request.times
        now = times[-1] if self._request.done else time.perf_counter()
        began, prefilled, ended = [*times, now, now, now][:3]
        spent = {"prefill_s": prefilled - began, "decode_s": ended - prefilled}
        return {"load_s": self._model.load_s, **spent}

    @property
    def state(self) -> RwkvState:
        """The place after the prompt and the tokens so far, to save or to go on from."""
        return self._model.state_at(self._request, self._engine().snapshot(self._request))

    def _engine(self) -> RwkvEngine:
        engine = self._ticket.engine
        return self._model.engine() if engine is None else engine


class Rwkv:
    """A model on a backend, from `load_rwkv`. No call changes the result of another."""

    def __init__(self, model: RwkvModel, cache_mb: float = DEFAULT_CACHE_MB) -> None:
        self.model: str = model.name
        self.backend: str = model.backend.name
        self.precision: str = model.backend.precision
        self._model = model
        self._tickets: WeakKeyDictionary[Generation, _Ticket] = WeakKeyDictionary()
        self._cache = PrefixCache(cache_mb)

    def __repr__(self) -> str:
        return f"<Rwkv {self.model} on {self.backend}, {self.precision}>"

    def encode(self, text: str) -> list[int]:
        return self._model.tokenizer.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._model.tokenizer.decode(self._model.token_ids(tokens))

    def generate(
        self,
        prompt: str | Sequence[int] = "",
        *,
        state: RwkvState | None = None,
        **options: "Unpack[Keywords]",
    ) -> Generation:
        """Continue a text or token ids, after `state` if one is given. Nothing runs until read."""
        return self._generation(
            self._model.completion(prompt, state, **options), self._model.engine
        )

    def chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        *,
        system: str | None = None,
        think: bool = False,
        state: RwkvState | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        **options: "Unpack[Keywords]",
    ) -> Generation:
        """Reply to a user's text, or to messages that each have a `role` and `content`.

        To go on with a conversation, pass all its messages, or else the last reply's `state` and
        the new message alone. `tools` and `tool_choice` are as OpenAI's.
        """
        usable = Tools.of(tools, tool_choice, parallel=True)
        request = self._model.chat(messages, system, think, state, usable, **options)
        cached = partial(self._caching_engine, 1, keeps_ends=True)
        return self._generation(
            request, self._model.engine if isinstance(messages, str) else cached
        )

    def batch(self, generations: Iterable[Generation], size: int = 16) -> Iterator[Generation]:
        """Run unstarted generations `size` at a time, and yield each, in order, once it has ended.

        Each gets the result it would get alone. One that failed raises when it is read.
        """
        if not 1 <= size <= MAX_BATCH_SIZE:
            raise UsageError(f"the batch size must be from 1 to {MAX_BATCH_SIZE}, not {size}")
        return self._run_batch(iter(generations), self._caching_engine(size, keeps_ends=False))

    def score(
        self,
        text: str | Sequence[int],
        *,
        state: RwkvState | None = None,
        logprobs: int | None = None,
    ) -> Score:
        """How likely the text is: from its second token on, or all of it after a saved `state`."""
        return self._model.score(text, state, logprobs)

    def load_state(self, path: str | os.PathLike[str]) -> RwkvState:
        """A state that this model saved, on any backend and in any precision; or a tuned one."""
        state = read_state(path)
        self._model.checked(state)
        return state

    def _caching_engine(self, capacity: int, keeps_ends: bool) -> RwkvEngine:
        if not self._cache.limit:
            return self._model.engine(capacity)
        return CachingEngine(self._model.network, capacity, self._cache, keeps_ends)

    def _generation(self, request: TextRequest, engine: Callable[[], RwkvEngine]) -> Generation:
        ticket = _Ticket(request, engine)
        generation = Generation(self._model, ticket)
        self._tickets[generation] = ticket
        return generation

    def _run_batch(self, source: Iterator[Generation], engine: RwkvEngine) -> Iterator[Generation]:
        started: deque[Generation] = deque()
        while True:
            room = min(engine.capacity - len(engine), _LOOKAHEAD * engine.capacity - len(started))
            for _, generation in zip(range(room), source, strict=False):
                if not isinstance(generation, Generation) or generation not in self._tickets:
                    raise UsageError(
                        "a batch takes generations, from its own model's generate or chat"
                    )
                self._tickets[generation].submit(engine)
                started.append(generation)
            if not started:
                return
            engine.step()
            while started and started[0].finish_reason:
                yield started.popleft()
