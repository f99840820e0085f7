"""Comparing RWKV: the prompts are continued freely, then forced to the reference's tokens."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

from runner.backends.base import Backend
from runner.diagnostics.compare import RWKV_DEFAULTS
from runner.diagnostics.compare.fingerprints import file_digest
from runner.diagnostics.compare.record import TokenSequence, digest
from runner.diagnostics.compare.recorder import OnLogits, Recorder
from runner.diagnostics.compare.sketch import Floats
from runner.diagnostics.compare.workload import WHOLE, Json
from runner.engine.rwkv import RwkvEngine, RwkvRequest
from runner.engine.sampler import Sampler, Sampling
from runner.errors import InputError
from runner.text import scoring
from runner.text.model import RwkvModel
from runner.text.options import TextOptions
from runner.text.request import TextRequest
from runner.text.state import RwkvState, read_state
from runner.weights.checkpoint import Checkpoint
from runner.weights.rwkv import open_rwkv

_HEAD_STRIDE = 8  # the head is traced on every eighth position of a prompt
_PROBED_TOKENS = 64  # of a prompt, and of what follows it, on which each module is judged alone


class Prompt(NamedTuple):
    label: str  # its case's name
    text: str | list[int]
    given: dict[str, Any]  # options for `generate`, or for `chat`

    @classmethod
    def of(cls, label: str, stored: Json, given: dict[str, Any]) -> "Prompt":
        """From a baseline's input for it, and any options that are given again."""
        text, unknown = stored.get("prompt"), stored.keys() - given.keys() - {"prompt"}
        if unknown or not isinstance(text, str | list):
            raise InputError(f"the baseline's case {label!r} has no prompt, or an unknown option")
        return cls(label, text, {name: stored.get(name) for name in given} | _set(given))

    @property
    def options(self) -> dict[str, Any]:
        """Only those that were set, so that an option added later leaves old baselines good."""
        return RWKV_DEFAULTS | _set(self.given)


def _set(options: dict[str, Any]) -> dict[str, Any]:
    return {name: v for name, v in options.items() if v not in (None, ()) and v is not False}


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
    whole: bool = False

    def __post_init__(self) -> None:
        for prompt in self.prompts:  # refused before a model is fetched
            sampling = {k: v for k, v in prompt.options.items() if k not in ("system", "think")}
            TextOptions().updated(sampling)

    def open(self) -> Checkpoint:
        return open_rwkv(self.model, self.revision, self.offline)

    def inputs(self) -> dict[str, Json]:
        return {each.label: {"prompt": each.text, **each.options} for each in self.prompts}

    def shared(self) -> Json:
        state = self.load_state and file_digest(self.load_state)
        modes = {"chat": self.chat, "score": self.score, "load_state": state}
        return {name: value for name, value in modes.items() if value}

    def sources(self) -> dict[str, Json]:
        names = "batch_size", "load_state", "tokenizer", "revision"
        source = {name: value for name in names if (value := getattr(self, name))}
        return {each.label: source for each in self.prompts}

    def only(self, cases: Collection[str]) -> "RwkvWorkload":
        return replace(self, prompts=[each for each in self.prompts if each.label in cases])

    def as_version_1(self) -> tuple["RwkvWorkload", Json]:
        first, *others = self.prompts
        texts = [first.text, *([each.text, sorted(each.options.items())] for each in others)]
        size = {"batch_size": self.batch_size} if others else {}
        whole = {"prompt": digest(texts), **first.options, **self.shared(), **size}
        return replace(self, whole=True), whole

    def run(self, checkpoint: Checkpoint, backend: Backend, recorder: Recorder) -> None:
        model = RwkvModel(checkpoint, backend, self.tokenizer, self.offline)
        recorder.begin(model.network.vocabulary, model.tokenizer.decode)
        state = None if self.load_state is None else model.checked(read_state(self.load_state))
        run = _Run(model, recorder, state, self.batch_size)
        size = 1 if self.score else self.batch_size
        for first in range(0, len(self.prompts), size):
            prompts = self.prompts[first : first + size]
            cases = [WHOLE if self.whole else each.label for each in prompts]
            with recorder.guard(*cases):
                if self.score:
                    run.score(prompts[0], cases[0])
                else:
                    run.generate(prompts, cases, self.chat)
        spent = run.spent.items()
        speed = {
            f"{stage}_tokens_per_s": count / seconds for stage, (count, seconds) in spent if count
        }
        for record in recorder.records.values():
            record.speed = speed


class _Run:
    def __init__(
        self, model: RwkvModel, recorder: Recorder, state: RwkvState | None, batch_size: int
    ) -> None:
        self.spent = {"prefill": [0.0, 0.0], "decode": [0.0, 0.0]}  # tokens, and seconds
        self._model, self._recorder, self._state = model, recorder, state
        self._start = state.arrays if state else None
        traced = RwkvEngine(recorder.tracer.traced(model.network), batch_size, lockstep=True)
        self._engines = {True: traced, False: RwkvEngine(model.network, batch_size, lockstep=True)}
        self._cases: dict[RwkvRequest, str] = {}
        recorder.tracer.stage = lambda: traced.phase
        recorder.tracer.cases = lambda: [self._cases[request] for request in traced.batch]

    def generate(self, prompts: Sequence[Prompt], cases: Sequence[str], chat: bool) -> None:
        ask: Any = self._model.chat if chat else self._model.completion
        requests = [ask(each.text, state=self._state, **each.options) for each in prompts]
        inputs = [list(request.prompt) for request in requests]
        generated = self._recorder.attempt(partial(self._run_freely, requests, inputs), *cases)
        rows = []
        for index, (prompt, case, request) in enumerate(zip(prompts, cases, requests, strict=True)):
            given = digest(inputs[index])
            own = TokenSequence(given, generated[index]) if generated else None
            rows.append(self._recorder.follow(case, prompt.label, given, own))
            rows[-1].rule = partial(self._pick, request)
            self._recorder.records[case].text = request.text if generated else None

        def force(traced: bool, on_logits: Sequence[OnLogits]) -> None:
            tokens = (row.sequence.tokens for row in rows)
            self._run(traced, cases, [*map(self._forced, inputs, tokens, on_logits)])

        self._recorder.force(rows, force)
        self._probe(cases[0], inputs[0], rows[0].sequence.tokens)

    def score(self, prompt: Prompt, case: str) -> None:
        """Nothing is chosen: the sequence is the text itself, and every logit is from prefill."""
        ids = self._model.token_ids(prompt.text)
        ids = self._state.followed_by(ids) if self._state else ids
        began, given = time.perf_counter(), digest(ids)
        if self._recorder.attempt(
            partial(scoring.score, self._model.engine(), ids, self._start), case
        ):
            self._spend("prefill", len(ids) - 1, time.perf_counter() - began)
        row = self._recorder.follow(case, prompt.label, given, TokenSequence(given, ids[1:]))

        def force(traced: bool, on_logits: Sequence[OnLogits]) -> None:
            request = RwkvRequest(ids, 0, start=self._start)
            request.report_logits(range(len(ids) - 1), on_logits[0])
            self._run(traced, [case], [request])

        self._recorder.force([row], force)
        self._probe(case, ids, [])

    def _run(self, traced: bool, cases: Sequence[str], requests: Sequence[RwkvRequest]) -> None:
        self._cases = dict(zip(requests, cases, strict=True))
        self._engines[traced].run(*requests)

    def _probe(self, case: str, prompt: list[int], tokens: list[int]) -> None:
        request = self._forced(prompt[-_PROBED_TOKENS:], tokens[:_PROBED_TOKENS], lambda _: None)
        self._recorder.probe(case, partial(self._run, True, [case], [request]))

    def _run_freely(self, requests: list[TextRequest], inputs: list[list[int]]) -> list[list[int]]:
        """Each one's tokens, with the end of text if that is what ended it."""
        self._model.engine(len(requests)).run(*requests)
        ending = self._model.tokenizer.end_of_text or 0
        generated = [each.tokens + [ending] * each.reached_eos for each in requests]
        times = [request.times for request in requests]
        self._spend("prefill", sum(len(ids) - 1 for ids in inputs), max(b - a for a, b, _ in times))
        self._spend("decode", sum(map(len, generated)), max(c - b for _, b, c in times))
        return generated

    def _spend(self, stage: str, tokens: int, seconds: float) -> None:
        self.spent[stage][0] += tokens
        self.spent[stage][1] += seconds

    def _forced(self, prompt: list[int], tokens: list[int], on_logits: OnLogits) -> RwkvRequest:
        request = RwkvRequest(prompt, len(tokens), Sampling(forced=iter(tokens)), self._start)
        last = len(prompt) - 1
        positions = [*range(0, last, _HEAD_STRIDE), *range(last, last + len(tokens))]

        def after_prefill(logits: Any) -> None:
            """The prompt's are asked for only so that the head is traced on many rows."""
            if len(request.times) > 1:
                on_logits(logits)

        request.report_logits(positions, after_prefill)
        return request

    def _pick(self, request: TextRequest, before: Sequence[int], logits: Floats) -> int:
        """What the sampler picks once the request has generated `before`."""
        history = request.history.after(before, generated=True)
        backend = self._model.backend
        with backend.active():
            sampler = Sampler(backend)
            sampler.extend([self._model.sampling(request.options, history)])
            return int(sampler(backend.xp.array(logits[None])).ids.tolist()[0])
