"""Running a workload on each backend in turn, and holding each to the reference."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from runner.diagnostics.compare.baseline import Baseline
from runner.diagnostics.compare.fingerprints import weights_of
from runner.diagnostics.compare.record import Record
from runner.diagnostics.compare.recorder import Workload, record
from runner.diagnostics.compare.verdict import Tolerance, Verdict, default_tolerance, judge
from runner.diagnostics.isolation import isolated
from runner.diagnostics.targets import Target
from runner.errors import BackendError, UsageError


@dataclass(eq=False)
class Comparison:
    family: str
    model: str
    reference: Baseline | None  # None if every backend failed
    stored: bool  # whether the reference is from a file
    stand_in: bool = False  # whether it takes the place of one that failed
    verdicts: list[Verdict] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(verdict.passed for verdict in self.verdicts)


def compare(
    workload: Workload,
    targets: Sequence[Target],
    *,
    against: Baseline | None = None,
    tolerance: float | None = None,
    threads: int | None = None,
    starting: Callable[[Target], None] = lambda _: None,
) -> Comparison:
    """The reference is the baseline, or else the first of the targets that does not fail."""
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise UsageError(f"the tolerance must be a number of 0 or more, not {tolerance}")
    identity = workload.identity()
    if against:
        against.require(workload.family, identity)
    checkpoint = workload.open()
    weights = weights_of(checkpoint)
    result = Comparison(workload.family, workload.model, against, stored=against is not None)
    if against and against.weights.digest != weights.digest:
        result.notes.append(
            f"the weights ({weights.stored}) differ from the baseline's "
            f"({against.model}, {against.weights.stored}); compared anyway"
        )

    waiting = deque(targets)
    failed: list[tuple[Target, Record]] = []
    while waiting:
        target, reference = waiting.popleft(), result.reference
        starting(target)
        run = _run(workload, target, threads, reference.record if reference else None)
        if reference:
            precisions = (reference.record.setup["precision"], run.setup["precision"])
            usual = default_tolerance(precisions, (reference.weights, weights))
            allowed = usual if tolerance is None else Tolerance(tolerance, tolerance)
            result.verdicts.append(judge(run, reference.record, allowed))
        elif run.failure:
            failed.append((target, run))
        else:
            result.reference = Baseline(workload.family, workload.model, weights, identity, run)
            # Those that failed go again: with tokens to follow, the failure can be placed.
            waiting.extend(target for target, _ in failed)
    _account_for_failures(result, [run for _, run in failed])
    _note_gaps(result)
    return result


def _run(
    workload: Workload, target: Target, threads: int | None, reference: Record | None
) -> Record:
    try:
        return isolated(partial(record, workload, target, threads, reference))
    except BackendError as error:
        return Record(target._asdict(), failure=str(error))


def _account_for_failures(result: Comparison, failed: Sequence[Record]) -> None:
    if result.reference is None:
        result.verdicts += map(Verdict, failed)
    elif failed:
        result.stand_in = True
        result.notes.append(f"{failed[0].name} failed, so the next to finish is the reference")
        for first, again in zip(failed, result.verdicts[-len(failed) :], strict=True):
            again.record.failure = again.record.failure or first.failure  # once is a finding


def _note_gaps(result: Comparison) -> None:
    """A pass must not seem to say more than it does."""
    if result.reference is None:
        return
    reference = result.reference.record
    if not reference.modules:
        result.notes.append("the network never ran: the input has no speech, or no tokens")
    traced = (verdict.record.modules.keys() for verdict in result.verdicts)
    if odd := max((len(sites ^ reference.modules.keys()) for sites in traced if sites), default=0):
        result.notes.append(f"{odd} traced outputs are in one run only, and were not compared")
