"""Records one backend's run, a sequence at a time, beside the reference's if there is one.

A sequence is decoded three times: freely, as users run it, for its tokens and speed; forced to
the reference's tokens, for its logits; and so again under the tracer, for each module's output.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from runner.backends.base import Backend
from runner.diagnostics.compare import logits as summaries
from runner.diagnostics.compare.logits import STEP, Steps
from runner.diagnostics.compare.record import Divergence, Record, TokenSequence, digest
from runner.diagnostics.compare.sketch import Floats, Sketcher
from runner.diagnostics.compare.tape import Playback, Tape
from runner.diagnostics.compare.tolerances import same_arithmetic
from runner.diagnostics.compare.trace import STAGES, ModuleOutput, Site, Tracer
from runner.diagnostics.isolation import describe
from runner.errors import BackendError, InputError, ModelError, OutputError, UsageError

Result = TypeVar("Result")
OnLogits = Callable[[Any], None]  # takes a sequence's next (steps, vocabulary) logits
# Forces each sequence's tokens on the traced network if given True, or else on the usual one.
Force = Callable[[bool, Sequence[OnLogits]], None]

NOT_THE_BACKENDS = InputError, ModelError, OutputError, UsageError  # all would fail alike


@dataclass(eq=False)
class Followed:
    """A sequence that is about to be forced on the network."""

    case: str
    label: str
    sequence: TokenSequence
    expected: Steps | None  # the reference's, unless this is the reference
    own: list[int] | None  # what this backend chose, unless it failed
    # Picks from logits, after the tokens given. None among beams, where no one step decides.
    rule: Callable[[Sequence[int], Floats], int] | None = None
    closest_call: float = 0.0  # of that search
    divergence: int | None = field(init=False)  # the index of the first token that differs

    def __post_init__(self) -> None:
        pairs = zip_longest(self.sequence.tokens, self.own) if self.own is not None else ()
        self.divergence = next((index for index, (a, b) in enumerate(pairs) if a != b), None)


class Recorder:
    def __init__(
        self,
        backend: Backend,
        records: dict[str, Record],
        references: Mapping[str, Record],
        tape: Tape | None,
    ) -> None:
        self.records = records  # by case
        self.tracer = Tracer(backend, self.sketch)
        self._backend, self._references, self._tape = backend, references, tape
        self._sketchers = {case: defaultdict[Site, Sketcher](Sketcher) for case in records}

    def begin(self, vocabulary: int, spell: Callable[[list[int]], str]) -> None:
        self._spell = spell
        for record in self.records.values():
            record.vocabulary = vocabulary
        for reference in self._references.values():
            if reference.vocabulary != vocabulary:
                raise BackendError(
                    f"its vocabulary has {vocabulary} tokens, "
                    f"and the reference's {reference.vocabulary}"
                )

    @contextmanager
    def guard(self, *cases: str) -> Iterator[None]:
        """A failure is these cases', and the others go on."""
        try:
            yield
        except NOT_THE_BACKENDS:
            raise
        except Exception as error:
            for case in cases:
                self._sketchers.pop(case, None)
                self.records[case].failure = describe(error)
                self.records[case].failed_at = self.tracer.raised
            self.tracer.raised = self._tape = None

    def attempt(self, work: Callable[[], Result], *cases: str) -> Result | None:
        """None if it fails and there is a reference to go on with, which may yet show where."""
        try:
            return work()
        except Exception as error:
            if isinstance(error, NOT_THE_BACKENDS) or not self._references.keys() >= {*cases}:
                raise
            for case in cases:
                self.records[case].failure = self.records[case].failure or describe(error)
            return None

    def remaining(self, case: str) -> list[TokenSequence] | None:
        """The reference's sequences that have not been followed; None if there is none."""
        reference = self._references.get(case)
        return reference.sequences[len(self.records[case].sequences) :] if reference else None

    def follow(self, case: str, label: str, given: str, own: TokenSequence | None) -> Followed:
        """The next sequence to force: the reference's, whatever this backend chose."""
        sequences, reference = self.records[case].sequences, self._references.get(case)
        if reference is None:
            assert own is not None
            sequences.append(own)
            return Followed(case, label, own, None, own.tokens)
        theirs = next(iter(reference.sequences[len(sequences) : len(sequences) + 1]), None)
        if theirs is None or theirs.given != given:
            raise BackendError(
                f"{label} has other tokens than in the reference: the tokenizer differs"
            )
        sequences.append(replace(theirs))
        return Followed(case, label, sequences[-1], theirs.steps, own.tokens if own else None)

    def note_given(self, case: str, value: object) -> None:
        """Something beside the case's own input that its last bits depend on."""
        self.records[case].given = digest([self.records[case].given, value])

    def force(self, rows: Sequence[Followed], force: Force) -> None:
        """Teacher forcing: record each row's logits before each of its tokens."""
        self.tracer.begin_pass()
        with self.tracer.in_bulk():
            traced, at_divergence = _summarise(rows, partial(force, True))
        compiled = traced
        if self.tracer.compiles:
            compiled, at_divergence = _summarise(rows, partial(force, False))
        batch = digest([[row.sequence.given, row.sequence.tokens] for row in rows])
        for row, steps, plain in zip(rows, compiled, traced, strict=True):
            record, row.sequence.steps = self.records[row.case], steps
            if self._backend.device == mx.gpu:  # where a row's bits depend on its batch
                self.note_given(row.case, batch)
            record.compiled_errors += summaries.errors(steps, plain).tolist()
            if row.expected is not None:
                worst = summaries.errors(plain, row.expected).max(initial=record.traced_error)
                record.traced_error = float(worst)
            if row.divergence is not None:
                record.splits.append(self._split(row, row.divergence, at_divergence.get(row)))

    def probe(self, case: str, run_traced: Callable[[], None]) -> None:
        """Write or play the tape, for the first excerpt that is the same on every backend."""
        if self._references and case not in self._references:
            return
        tape, self._tape, record = self._tape, None, self.records[case]
        if tape is None or (tape.setup and same_arithmetic(tape.setup, record.setup)):
            return
        playback = Playback(tape, record.setup)
        self.tracer.observe = playback if tape.setup else tape.write
        self.tracer.begin_pass()
        try:
            run_traced()
        finally:
            self.tracer.observe = self.sketch
        record.alone = playback.errors()

    def sketch(self, site: Site, output: ModuleOutput) -> None:
        cases, values = output.cases, output.values
        own = values - output.added if np.ndim(output.added) else values
        parts = (
            [(cases[0], slice(None))]
            if len(set(cases)) == 1
            else zip(cases, range(len(values)), strict=True)
        )
        for case, rows in parts:
            self._sketchers[case][site].add(values[rows], own[rows])

    def finish(self) -> None:
        for case, sketchers in self._sketchers.items():
            record = self.records[case]
            if self.remaining(case):
                record.failure = "it found less to decode in the input than the reference did"
                continue
            # In the order of running, in which no module's error can reach an earlier one.
            sites = sorted(sketchers, key=lambda site: STAGES.index(site.stage))
            record.modules = {site: sketchers[site].sketch() for site in sites}
            broken = (site for site in sites if not np.isfinite(record.modules[site].scale))
            record.failed_at = next(broken, None)
            scales = (each.steps["scale"] for each in record.sequences)
            if record.failed_at or not all(np.isfinite(each).all() for each in scales):
                record.failure = "it gave numbers that are not finite (NaN or infinity)"

    def _split(self, row: Followed, index: int, logits: Floats | None) -> Divergence:
        assert row.own is not None and row.expected is not None
        wanted, found = row.sequence.tokens[index : index + 1], row.own[index : index + 1]
        errors = summaries.top_errors(row.sequence.steps, row.expected)
        if self._backend.dtype != mx.float32:  # its free run had other batches, so other bits
            errors = np.maximum(errors, summaries.NEAR_TIE / 4)
        margin, near_tie, explained = None, False, False
        if found and logits is not None:
            margin = summaries.margin(row.expected[index], wanted[0], found[0])
            near_tie = margin is not None and abs(margin) <= summaries.NEAR_TIE
        if row.rule is None:  # a beam's score is the sum of its steps'
            explained = row.closest_call <= 2 * errors.sum()
        elif found and logits is not None:
            rule, error = partial(row.rule, row.own[:index]), errors[index]
            explained = np.isfinite(error) and summaries.can_flip(
                logits, rule, wanted[0], found[0], 2 * error
            )
        ids = (next(iter(wanted), None), next(iter(found), None))
        texts = (self._spell(wanted), self._spell(found))
        return Divergence(
            row.label, index, *ids, *texts, margin, near_tie and bool(explained), bool(explained)
        )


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
