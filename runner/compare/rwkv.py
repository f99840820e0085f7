"""Comparing RWKV: each prompt is read in pieces, then the rows' tokens are fed a step at a time."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import mlx.core as mx
import numpy as np

from runner.backends.base import Backend
from runner.compare.fingerprints import file_digest
from runner.compare.record import Passage, digest
from runner.compare.recorder import Forward, Recorder
from runner.compare.sketch import Floats
from runner.generation import Generation
from runner.models.picking import pick_rows
from runner.models.rwkv.engine import starting_state
from runner.models.rwkv.network import RwkvNetwork, State
from runner.models.rwkv.options import Options
from runner.models.rwkv.row import Row
from runner.models.rwkv.sampling import RowSampler, Sampler
from runner.models.rwkv.scoring import MAX_PIECE
from runner.models.rwkv.state import RwkvState
from runner.rwkv import Rwkv
from runner.weights.checkpoint import Checkpoint
from runner.weights.rwkv import open_rwkv

DEFAULTS = {"max_tokens": 64, "temperature": 0.0, "seed": 0}
_HEAD_STRIDE = 8  # the head is traced on every eighth position of a prompt


class Prompt(NamedTuple):
    label: str
    text: str | list[int]
    given: dict[str, Any]  # options for `generate`, or for `chat`

    @property
    def options(self) -> dict[str, Any]:
        """Only those that were set, so that an option added later leaves old baselines good."""
        chosen = {k: v for k, v in self.given.items() if v not in (None, ()) and v is not False}
        return DEFAULTS | chosen


@dataclass(frozen=True)
class RwkvWorkload:
    family: ClassVar[str] = "rwkv"

    model: str
    prompts: Sequence[Prompt]
    batch_size: int = 1
    chat: bool = False
    score: bool = False
    load_state: str | None = None
    tokenizer: str | None = None
    revision: str | None = None
    offline: bool = False

    def __post_init__(self) -> None:
        for prompt in self.prompts:  # refused before a model is fetched
            sampling: Any = {
                k: v for k, v in prompt.options.items() if k not in ("system", "think")
            }
            Options().updated(sampling)

    def open(self) -> Checkpoint:
        return open_rwkv(self.model, self.revision, self.offline)

    def identity(self) -> dict[str, Any]:
        first, *others = self.prompts
        texts = [first.text, *([each.text, sorted(each.options.items())] for each in others)]
        modes = {
            "chat": self.chat,
            "score": self.score,
            "batch_size": others and self.batch_size,
            "load_state": self.load_state and file_digest(self.load_state),
        }
        return {"prompt": digest(texts), **first.options, **{k: v for k, v in modes.items() if v}}

    def run(self, checkpoint: Checkpoint, backend: Backend, recorder: Recorder) -> None:
        model = Rwkv(checkpoint, backend, self.tokenizer, self.offline)
        recorder.begin(model._network, model._network.vocabulary, model.decode)
        state = None if self.load_state is None else model.load_state(self.load_state)
        run = _Run(model, recorder, state)
        if self.score:
            for prompt in self.prompts:
                run.score(prompt)
        else:
            for first in range(0, len(self.prompts), self.batch_size):
                run.write(self.prompts[first : first + self.batch_size], self.chat)
        recorder.record.speed = {
            f"{stage}_tokens_per_s": tokens / seconds
            for stage, (tokens, seconds) in run.spent.items()
            if tokens
        }


class _Run:
    def __init__(self, model: Rwkv, recorder: Recorder, state: RwkvState | None) -> None:
        self.model, self.network, self.recorder, self.state = model, model._network, recorder, state
        self.spent = {"prefill": [0.0, 0.0], "decode": [0.0, 0.0]}  # tokens, and seconds

    def write(self, prompts: Sequence[Prompt], chat: bool) -> None:
        start: Any = self.model.chat if chat else self.model.generate
        generations = [start(each.text, state=self.state, **each.options) for each in prompts]
        unread = [list(generation._row.unread) for generation in generations]
        written = self.recorder.attempt(partial(self._generate, generations, unread))
        rows = []
        for index, (prompt, generation) in enumerate(zip(prompts, generations, strict=True)):
            given = digest(unread[index])
            own = Passage(given, written[index]) if written else None
            rows.append(self.recorder.follow(prompt.label, given, own))
            rows[-1].rule = partial(self._pick, generation._row)
        tokens = [row.passage.tokens for row in rows]
        self.recorder.force(rows, lambda _: self._feed(unread, tokens))

    def score(self, prompt: Prompt) -> None:
        """Nothing is chosen: the passage is the text itself, and every logit is from prefill."""
        began = time.perf_counter()
        if score := self.recorder.attempt(partial(self.model.score, prompt.text, state=self.state)):
            self._spend("prefill", score.scored_tokens, time.perf_counter() - began)
        ids = [*(self.state._history[-1:] if self.state else ()), *self.model._ids(prompt.text)]
        row = self.recorder.follow(prompt.label, digest(ids), Passage(digest(ids), ids[1:]))

        def forward(_: bool) -> Forward:
            state = starting_state(self.network, self.state)
            for features, _state in _pieces(self.network, ids[:-1], state, MAX_PIECE):
                for logits in np.asarray(self.network.logits(features, last_only=False))[0]:
                    yield [0], logits[None, None]

        self.recorder.force([row], forward)

    def _generate(self, generations: list[Generation], unread: list[list[int]]) -> list[list[int]]:
        written = [_tokens(each) for each in self.model.batch(generations, len(generations))]
        for stage, counts in (("prefill", [ids[1:] for ids in unread]), ("decode", written)):
            seconds = max(each.timings[f"{stage}_s"] for each in generations)
            self._spend(stage, sum(map(len, counts)), seconds)
        return written

    def _spend(self, stage: str, tokens: int, seconds: float) -> None:
        self.spent[stage][0] += tokens
        self.spent[stage][1] += seconds

    def _feed(self, unread: list[list[int]], tokens: list[list[int]]) -> Forward:
        """The calls that the engine makes, with the tokens settled beforehand."""
        network, tracer = self.network, self.recorder.tracer
        tracer.stage = "prefill"
        with network.backend.active():
            states = [self._read(ids[:-1]) for ids in unread]
            state: State = [mx.concatenate(list(parts)) for parts in zip(*states, strict=True)]
        tracer.stage = "decode"
        fed = [[ids[-1], *own] for ids, own in zip(unread, tokens, strict=True)]
        going = list(range(len(tokens)))
        for index in range(max(map(len, tokens))):
            kept = [at for at, row in enumerate(going) if index < len(tokens[row])]
            with network.backend.active():
                if len(kept) < len(going):
                    going = [going[at] for at in kept]
                    state = [pick_rows(mx, part, kept) for part in state]
                features, state = network(np.array([[fed[row][index]] for row in going]), state)
                logits = network.logits(features)
                mx.eval(logits, state)
            yield going, logits

    def _read(self, ids: list[int]) -> State:
        state = starting_state(self.network, self.state)
        for features, after in _pieces(self.network, ids, state):
            self.network.logits(features[:, ::_HEAD_STRIDE], last_only=False)
            state = after
        return state

    def _pick(self, row: Row, before: Sequence[int], logits: Floats) -> int:
        """What the sampler, on the host, picks once the row has written `before`."""
        count = len(before)
        resumed = RowSampler(
            row.options, [*row.history, *before], row.generated + count, row.position + count
        )
        countable = np.ones(len(logits), np.float32)
        countable[self.model._tokenizer.spared] = 0
        ids, _ = Sampler(np, [resumed], countable)(logits[None])
        return int(ids[0])


def _pieces(
    network: RwkvNetwork, ids: list[int], state: State, most: int = 1 << 30
) -> Iterator[tuple[mx.array, State]]:
    """The features and the state after each piece of a text."""
    piece = min(network.backend.prefill_chunk_size, most)
    for first in range(0, len(ids), piece):
        features, state = network(np.array([ids[first : first + piece]]), state)
        mx.eval(state)
        yield features, state


def _tokens(generation: Generation) -> list[int]:
    """With the end of text, if that is what ended it."""
    generation.read()
    row = generation._row
    end = row._tokenizer.end_of_text
    ended = row.finish_reason == "stop" and not row._stream.stopped
    return [*generation.tokens, end] if ended and end is not None else generation.tokens
