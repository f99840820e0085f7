"""Records one backend's run, passage by passage, beside the reference's if there is one.

A passage is decoded three times: freely, as users run it, for its tokens and speed; fed the
reference's tokens, for its logits; and so again under the tracer, for each module's output.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from typing import Any, ClassVar, Protocol, TypeVar

import mlx.core as mx
import numpy as np

from runner.backends.base import Backend
from runner.compare import logits as summaries
from runner.compare.logits import STEP, Steps
from runner.compare.record import Passage, Record, Split
from runner.compare.sketch import Floats
from runner.compare.trace import Tracer
from runner.errors import BackendError, InputError, ModelError, UsageError
from runner.isolation import describe
from runner.loading import prepare
from runner.models.layers import Layer
from runner.targets import Target, setup_of
from runner.weights.checkpoint import Checkpoint

Result = TypeVar("Result")
# For each step: which of the rows are still going, and their (rows, 1, vocabulary) logits.
Forward = Iterator[tuple[Sequence[int], mx.array | Floats]]

_NOT_THE_BACKENDS = (InputError, ModelError, UsageError)  # every backend would fail alike


class Workload(Protocol):
    """A model, an input and the options to run them with."""

    family: ClassVar[str]

    @property
    def model(self) -> str: ...

    def open(self) -> Checkpoint: ...

    def identity(self) -> dict[str, Any]:
        """The input and options as JSON, which a baseline must have been made with."""

    def run(self, checkpoint: Checkpoint, backend: Backend, recorder: "Recorder") -> None: ...


@dataclass(eq=False)
class Row:
    """A passage that is about to be fed to the network."""

    label: str
    passage: Passage
    expected: Steps | None  # the reference's, unless this is the reference
    own: list[int] | None  # what this backend chose, unless it failed
    # Picks from logits, after the tokens given. None if no one step decides, as among beams.
    rule: Callable[[Sequence[int], Floats], int] | None = None
    parting: int | None = field(init=False)  # the index of the first token that differs

    def __post_init__(self) -> None:
        pairs = zip_longest(self.passage.tokens, self.own) if self.own is not None else ()
        self.parting = next((index for index, (a, b) in enumerate(pairs) if a != b), None)


class Recorder:
    def __init__(self, backend: Backend, reference: Record | None) -> None:
        self.record = Record(setup_of(backend))
        self.tracer = Tracer(backend)
        self._reference = reference

    def begin(self, network: Layer, vocabulary: int, spell: Callable[[list[int]], str]) -> None:
        self._network, self._spell, self.record.vocabulary = network, spell, vocabulary
        if self._reference and self._reference.vocabulary != vocabulary:
            raise BackendError(
                f"its vocabulary has {vocabulary} tokens, "
                f"and the reference's {self._reference.vocabulary}"
            )

    def attempt(self, work: Callable[[], Result]) -> Result | None:
        """None if it fails and there is a reference to go on with, which may yet show where."""
        try:
            return work()
        except Exception as error:
            if self._reference is None or isinstance(error, _NOT_THE_BACKENDS):
                raise
            self.record.failure = self.record.failure or describe(error)
            return None

    def follow(self, label: str, given: str, own: Passage | None) -> Row:
        """The next passage to go on from: the reference's, whatever this backend chose."""
        passages = self.record.passages
        if self._reference is None:
            assert own is not None
            passages.append(own)
            return Row(label, own, None, own.tokens)
        theirs = next(iter(self._reference.passages[len(passages) : len(passages) + 1]), None)
        if theirs is None or theirs.given != given:
            raise BackendError(
                f"{label} reached the network otherwise than in the reference; "
                "the tokenizer or the cutting of the audio differs"
            )
        passages.append(replace(theirs))
        return Row(label, passages[-1], theirs.steps, own.tokens if own else None)

    def force(self, rows: Sequence[Row], forward: Callable[[bool], Forward]) -> None:
        """Feed the rows their tokens. `forward` is told whether it is being traced."""
        with self.tracer.tracing(self._network):
            traced, at_parting = _summarise(rows, forward(True))
        compiled = traced
        if self.tracer.compiles:
            compiled, at_parting = _summarise(rows, forward(False))
        for row, steps, plain in zip(rows, compiled, traced, strict=True):
            row.passage.steps = steps
            if row.expected is not None:
                worst = summaries.errors(plain, row.expected).max(initial=self.record.traced_error)
                self.record.traced_error = float(worst)
            if row.parting is not None:
                self.record.splits.append(self._split(row, row.parting, at_parting.get(row)))

    def finish(self) -> None:
        record = self.record
        if self._reference and len(record.passages) < len(self._reference.passages):
            raise BackendError("it found less to decode in the input than the reference did")
        record.modules = self.tracer.sketches()
        broken = (site for site, sketch in record.modules.items() if not np.isfinite(sketch.scale))
        record.failed_at = next(broken, None)
        if record.failed_at or not all(
            np.isfinite(p.steps["scale"]).all() for p in record.passages
        ):
            record.failure = "it gave numbers that are not finite (NaN or infinity)"

    def _split(self, row: Row, index: int, logits: Floats | None) -> Split:
        assert row.own is not None and row.expected is not None
        wanted, found = row.passage.tokens[index : index + 1], row.own[index : index + 1]
        margin, near_tie = None, row.rule is None
        if found and logits is not None:
            margin = summaries.margin(row.expected[index], wanted[0], found[0])
            if row.rule:
                rule = partial(row.rule, row.own[:index])
                near_tie = summaries.is_near_tie(logits, row.expected[index], rule, *wanted, *found)
        ids = (next(iter(wanted), None), next(iter(found), None))
        texts = (self._spell(wanted), self._spell(found))
        return Split(row.label, index, *ids, *texts, margin, near_tie)


def _summarise(rows: Sequence[Row], forward: Forward) -> tuple[list[Steps], dict[Row, Floats]]:
    """Each row's steps, and all the logits of the step where it parts from the reference."""
    tables = [np.zeros(len(row.passage.tokens), STEP) for row in rows]
    at_parting = {}
    for index, (going, output) in enumerate(forward):
        for at, logits in zip(going, np.asarray(output)[:, 0], strict=True):
            expected = rows[at].expected
            ids = None if expected is None else expected["ids"][index]
            tables[at][index] = summaries.summarise(logits, ids)
            if index == rows[at].parting:
                at_parting[rows[at]] = logits.copy()
    return tables, at_parting


def record(
    workload: Workload, target: Target, threads: int | None, reference: Record | None
) -> Record:
    """Load the model on the target and run it. A failure of the backend is part of the record."""
    checkpoint, backend = prepare(workload.open, *target, threads)
    recorder = Recorder(backend, reference)
    try:
        workload.run(checkpoint, backend, recorder)
        recorder.finish()
    except _NOT_THE_BACKENDS:
        raise
    except Exception as error:
        recorder.record.failure = describe(error)
        recorder.record.failed_at = recorder.tracer.raised
    return recorder.record
