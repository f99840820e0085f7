"""Text generation with RWKV: a thin client of its engine."""

import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from runner.engine.rwkv import RwkvEngine
from runner.errors import UsageError
from runner.text import scoring
from runner.text.model import RwkvModel
from runner.text.options import Keywords
from runner.text.request import TextRequest, Token
from runner.text.state import RwkvState, read_state
from runner.weights.names import DEFAULT_RWKV

if TYPE_CHECKING:
    from typing_extensions import Unpack

MAX_BATCH_SIZE = 1024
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
) -> "Rwkv":
    """Load a short name, a Hub repo id, `REPO:FILE`, or a local file or folder.

    `tokenizer` is "world", "neox", "bytes" or a file; by default the checkpoint decides.
    """
    return Rwkv(RwkvModel.load(model, tokenizer, backend, precision, threads, revision, offline))


class _Ticket:
    """A request, and the engine that has it: its own, unless a batch took it first."""

    def __init__(self, request: TextRequest) -> None:
        self.request = request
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

    def __iter__(self) -> Iterator[Token]:
        return self

    def __next__(self) -> Token:
        request, engine = self._request, self._ticket.engine
        if engine is None:
            request.keeps_state = True
            engine = self._ticket.submit(self._model.engine())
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
    def tokens(self) -> list[int]:
        """The generated ids: with those of a stop string, without the end of text."""
        return [token.id for token in self._request.outputs]

    @property
    def prompt_tokens(self) -> int:
        return self._request.prompt_tokens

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
    """A model on a backend, from `load_rwkv`. Calls leave nothing behind in it."""

    def __init__(self, model: RwkvModel) -> None:
        self.model: str = model.name
        self.backend: str = model.backend.name
        self.precision: str = model.backend.precision
        self._model = model
        self._tickets: WeakKeyDictionary[Generation, _Ticket] = WeakKeyDictionary()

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
        return self._generation(self._model.completion(prompt, state, **options))

    def chat(
        self,
        messages: str | Sequence[Mapping[str, str]],
        *,
        system: str | None = None,
        think: bool = False,
        state: RwkvState | None = None,
        **options: "Unpack[Keywords]",
    ) -> Generation:
        """Reply to a user's text, or to messages that each have a `role` and `content`.

        To go on with a conversation, pass the last reply's `state` and the new message alone.
        """
        return self._generation(self._model.chat(messages, system, think, state, **options))

    def batch(self, generations: Iterable[Generation], size: int = 16) -> Iterator[Generation]:
        """Run unstarted generations `size` at a time, and yield each, in order, once it has ended.

        Each gets the result it would get alone. One that failed raises when it is read.
        """
        if not 1 <= size <= MAX_BATCH_SIZE:
            raise UsageError(f"the batch size must be from 1 to {MAX_BATCH_SIZE}, not {size}")
        return self._run_batch(iter(generations), self._model.engine(size))

    def score(self, text: str | Sequence[int], *, state: RwkvState | None = None) -> scoring.Score:
        """How likely the text is: from its second token on, or all of it after a `state`."""
        ids, engine = self._model.token_ids(text), self._model.engine()
        if state := self._model.checked(state):
            return scoring.score(engine, state.followed_by(ids), state.arrays)
        return scoring.score(engine, ids, None)

    def load_state(self, path: str | os.PathLike[str]) -> RwkvState:
        """A state that this model saved, on any backend and in any precision or layout."""
        state = read_state(path)
        self._model.checked(state)
        return state

    def _generation(self, request: TextRequest) -> Generation:
        ticket = _Ticket(request)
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
