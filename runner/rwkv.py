"""Text generation with RWKV."""

import os
import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING

from runner.backends.base import Backend
from runner.errors import RunnerWarning, UsageError
from runner.generation import Generation
from runner.loading import prepare
from runner.models.builder import Builder
from runner.models.rwkv import scoring
from runner.models.rwkv.chat import chat_style
from runner.models.rwkv.engine import Engine
from runner.models.rwkv.network import RwkvNetwork
from runner.models.rwkv.options import Keywords, Options
from runner.models.rwkv.row import Row
from runner.models.rwkv.state import RwkvState, check_state, read_state, signature_of
from runner.models.rwkv.tokenizer import NeoxTokenizer, choose_tokenizer
from runner.weights.checkpoint import Checkpoint
from runner.weights.names import DEFAULT_RWKV
from runner.weights.rwkv import open_rwkv

if TYPE_CHECKING:
    from typing_extensions import Unpack

MAX_BATCH_SIZE = 1024
_LOOKAHEAD = 64  # batches' worth of finished rows that may wait for an earlier, longer one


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
    began = time.perf_counter()
    checkpoint, opened = prepare(
        lambda: open_rwkv(os.fspath(model), revision, offline), backend, precision, threads
    )
    loaded = Rwkv(checkpoint, opened, tokenizer, offline)
    loaded._load_s = time.perf_counter() - began
    return loaded


class Rwkv:
    """A model on a backend, from `load_rwkv`. Calls leave nothing behind in it."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        tokenizer: str | os.PathLike[str] | None = None,
        offline: bool = False,
    ) -> None:
        self.model: str = checkpoint.name
        self.backend: str = backend.name
        self.precision: str = backend.precision
        builder = Builder(checkpoint.tensors, backend)
        rows = builder.tensor("emb.weight", None, None).shape[0]
        self._tokenizer = choose_tokenizer(rows, tokenizer, checkpoint.tokenizer, offline)
        self._network = RwkvNetwork(builder)
        self._signature = signature_of(checkpoint.tensors, len(self._network.blocks))
        self._load_s = 0.0

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(self._ids(tokens))

    def generate(
        self,
        prompt: str | Sequence[int] = "",
        *,
        state: RwkvState | None = None,
        **options: "Unpack[Keywords]",
    ) -> Generation:
        """Continue a text or token ids, after `state` if one is given. Nothing runs until read."""
        chosen = Options().updated(options)
        return Generation(self, Row(self._tokenizer, self._ids(prompt), self._own(state), chosen))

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
        style = chat_style(self._network.version, self._tokenizer)
        chosen = style.preset.updated(options)
        if isinstance(self._tokenizer, NeoxTokenizer) and "raven" not in self.model.lower():
            text = "Pile models were not trained to chat; using Raven's template"
            warnings.warn(text, RunnerWarning, stacklevel=2)
        if not isinstance(messages, Sequence):
            raise UsageError("messages must be a text, or a list of messages")
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        if system:
            turns = [{"role": "system", "content": system}, *turns]
        start = self._own(state)
        past = self._tokenizer.decode(start._history[-32:]) if start else ""
        prompt = self.encode(style.render(turns, think, past))
        return Generation(self, Row(self._tokenizer, prompt, start, chosen, style.opening(think)))

    def batch(self, generations: Iterable[Generation], size: int = 16) -> Iterator[Generation]:
        """Run unstarted generations `size` at a time, and yield each, in order, once it has ended.

        Each gets the result it would get alone. One that failed raises when it is read.
        """
        if not 1 <= size <= MAX_BATCH_SIZE:
            raise UsageError(f"the batch size must be from 1 to {MAX_BATCH_SIZE}, not {size}")
        return self._run_batch(iter(generations), self._new_engine(size))

    def score(self, text: str | Sequence[int], *, state: RwkvState | None = None) -> scoring.Score:
        """How likely the text is: from its second token on, or all of it after a `state`."""
        return scoring.score(self._network, self._ids(text), self._own(state))

    def load_state(self, path: str | os.PathLike[str]) -> RwkvState:
        """A state that this model saved, on any backend and in any precision or layout."""
        state = read_state(path)
        check_state(state, self._network, self._signature)
        return state

    def _run_batch(self, source: Iterator[Generation], engine: Engine) -> Iterator[Generation]:
        started: deque[Generation] = deque()
        while True:
            room = min(engine.capacity - len(engine), _LOOKAHEAD * engine.capacity - len(started))
            for _, generation in zip(range(room), source, strict=False):
                if not isinstance(generation, Generation) or generation._model is not self:
                    raise UsageError(
                        "a batch takes generations, from its own model's generate or chat"
                    )
                generation._join(engine)
                started.append(generation)
            if not started:
                return
            engine.step()
            while started and started[0].finish_reason:
                yield started.popleft()

    def _new_engine(self, capacity: int) -> Engine:
        return Engine(self._network, self._tokenizer, capacity)

    def _ids(self, prompt: str | Sequence[int]) -> list[int]:
        if isinstance(prompt, str):
            return self.encode(prompt)
        rows = self._network.vocabulary
        for token in prompt:
            if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= token < rows:
                raise UsageError(f"a token id must be from 0 to {rows - 1}, not {token!r:.40}")
        return list(map(int, prompt))

    def _own(self, state: RwkvState | None) -> RwkvState | None:
        if not isinstance(state, RwkvState | None):
            raise UsageError("state must be an RwkvState; `load_state` reads one from a file")
        if state is not None and state._signature is not self._signature:
            check_state(state, self._network, self._signature)
        return state
