"""Records one backend's run, a sequence at a time, beside the reference's if there is one.

A sequence is decoded three times: freely, as users run it, for its tokens and speed; forced to
the reference's tokens, for its logits; and so again under the tracer, for each module's output.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np

from runner.backends.base import Backend
from runner.diagnostics.compare import logits as summaries
from runner.diagnostics.compare.logits import STEP, Steps
from runner.diagnostics.compare.record import Record, Split, TokenSequence
from runner.diagnostics.compare.sketch import Floats
from runner.diagnostics.compare.trace import Tracer
from runner.diagnostics.isolation import describe
from runner.diagnostics.targets import Target, setup_of
from runner.errors import BackendError, InputError, ModelError, UsageError
from runner.loading import prepare
from runner.weights.checkpoint import Checkpoint

Result = TypeVar("Result")
OnLogits = Callable[[Any], None]  # takes a sequence's next (steps, vocabulary) logits
# Forces each sequence's tokens on the traced network if given True, or else on the usual one.
Force = Callable[[bool, Sequence[OnLogits]], None]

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
class Followed:
    """A sequence that is about to be forced on the network."""

    label: str
    sequence: TokenSequence
    expected: Steps | None  # the reference's, unless this is the reference
    own: list[int] | None  # what this backend chose, unless it failed
    # Picks from logits, after the tokens given. None if no one step decides, as among beams.
    rule: Callable[[Sequence[int], Floats], int] | None = None
    divergence: int | None = field(init=False)  # the index of the first token that differs

    def __post_init__(self) -> None:
        pairs = zip_longest(self.sequence.tokens, self.own) if self.own is not None else ()
        self.divergence = next((index for index, (a, b) in enumerate(pairs) if a != b), None)


class Recorder:
    def __init__(self, backend: Backend, reference: Record | None) -> None:
        self.record = Record(setup_of(backend))
        self.tracer = Tracer(backend)
        self._reference = reference

    def begin(self, vocabulary: int, spell: Callable[[list[int]], str]) -> None:
        self._spell, self.record.vocabulary = spell, vocabulary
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

    def remaining(self) -> list[TokenSequence] | None:
        """The reference's sequences that have not been followed; None if this is the reference."""
        return self._reference.sequences[len(self.record.sequences) :] if self._reference else None

    def follow(self, label: str, given: str, own: TokenSequence | None) -> Followed:
        """The next sequence to force: the reference's, whatever this backend chose."""
        sequences = self.record.sequences
        if self._reference is None:
            assert own is not None
            sequences.append(own)
            return Followed(label, own, None, own.tokens)
        theirs = next(iter(self._reference.sequences[len(sequences) : len(sequences) + 1]), None)
        if theirs is None or theirs.given != given:
            raise BackendError(
                f"{label} has other tokens than in the reference: the tokenizer differs"
            )
        sequences.append(replace(theirs))
        return Followed(label, sequences[-1], theirs.steps, own.tokens if own else None)

    def force(self, rows: Sequence[Followed], force: Force) -> None:
        """Teacher forcing: record each row's logits before each of its tokens."""
        self.tracer.begin_pass()
        traced, at_divergence = _summarise(rows, partial(force, True))
        compiled = traced
        if self.tracer.compiles:
            compiled, at_divergence = _summarise(rows, partial(force, False))
        for row, steps, plain in zip(rows, compiled, traced, strict=True):
            row.sequence.steps = steps
            if row.expected is not None:
                worst = summaries.errors(plain, row.expected).max(initial=self.record.traced_error)
                self.record.traced_error = float(worst)
            if row.divergence is not None:
                self.record.splits.append(self._split(row, row.divergence, at_divergence.get(row)))

    def finish(self) -> None:
        record = self.record
        if self._reference and len(record.sequences) < len(self._reference.sequences):
            raise BackendError("it found less to decode in the input than the reference did")
        record.modules = self.tracer.sketches()
        broken = (site for site, sketch in record.modules.items() if not np.isfinite(sketch.scale))
        record.failed_at = next(broken, None)
        if record.failed_at or not all(
            np.isfinite(p.steps["scale"]).all() for p in record.sequences
        ):
            record.failure = "it gave numbers that are not finite (NaN or infinity)"

    def _split(self, row: Followed, index: int, logits: Floats | None) -> Split:
        assert row.own is not None and row.expected is not None
        wanted, found = row.sequence.tokens[index : index + 1], row.own[index : index + 1]
        margin, near_tie = None, row.rule is None
        if found and logits is not None:
            margin = summaries.margin(row.expected[index], wanted[0], found[0])
            if row.rule:
                rule = partial(row.rule, row.own[:index])
                near_tie = summaries.is_near_tie(logits, row.expected[index], rule, *wanted, *found)
        ids = (next(iter(wanted), None), next(iter(found), None))
        texts = (self._spell(wanted), self._spell(found))
        return Split(row.label, index, *ids, *texts, margin, near_tie)


def _summarise(
    rows: Sequence[Followed], force: Callable[[Sequence[OnLogits]], None]
) -> tuple[list[Steps], dict[Followed, Floats]]:
    """Each row's steps, and all the logits of its first divergence from the reference."""
    tables: dict[Followed, list[np.void]] = {row: [] for row in rows}
    at_divergence = {}

    def add(row: Followed, output: Any) -> None:
        for logits in np.asarray(output):
            index = len(tables[row])
            ids = None if row.expected is None else row.expected["ids"][index]
            tables[row].append(summaries.summarise(logits, ids))
            if index == row.divergence:
                at_divergence[row] = logits.copy()

    force([partial(add, row) for row in rows])
    return [np.array(steps, STEP) for steps in tables.values()], at_divergence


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
