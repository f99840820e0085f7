"""Running a workload on each backend in turn, and holding each case to the reference's."""

import math
import tempfile
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from runner.backends import open_backend
from runner.diagnostics.compare.baseline import Baseline, Case
from runner.diagnostics.compare.fingerprints import Weights, weights_of
from runner.diagnostics.compare.record import Record
from runner.diagnostics.compare.tape import Tape
from runner.diagnostics.compare.tolerances import Tolerance, default_tolerance
from runner.diagnostics.compare.verdict import Verdict, judge
from runner.diagnostics.compare.workload import WHOLE, Workload, record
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
    runs: list[list[Verdict]] = field(default_factory=list)  # for each backend, one for each case
    notes: list[str] = field(default_factory=list)

    @property
    def verdicts(self) -> list[Verdict]:
        return [verdict for run in self.runs for verdict in run]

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
    if against and against.version == 1:
        workload, whole = workload.as_version_1()
        inputs, shared = {WHOLE: whole}, {}
    else:
        inputs, shared = workload.inputs(), workload.shared()
    matched = against and against.matching(workload.family, shared, inputs)
    checkpoint = workload.open()
    weights = weights_of(checkpoint)
    result = Comparison(workload.family, workload.model, matched, stored=against is not None)
    rounds = checkpoint.bits or any(open_backend(*each).precision != "float32" for each in targets)

    waiting = deque(targets)
    failed: list[tuple[Target, dict[str, Record]]] = []
    with tempfile.TemporaryDirectory(prefix="runner-") as scratch:
        tape = None
        while waiting:
            target, reference = waiting.popleft(), result.reference
            starting(target)
            if not (tape and tape.setup):  # the first sound run writes it, for those after it
                tape = Tape(tempfile.mkdtemp(dir=scratch)) if rounds and waiting else None
            cases = reference.cases if reference else {}
            run = _run(workload, inputs, target, threads, cases, tape)
            if reference:
                known = against.cases if against else {}
                result.runs.append(
                    [_verdict(*each, cases, known, weights, tolerance) for each in run.items()]
                )
                sound = all(each.passed or each.unknown for each in result.runs[-1])
            elif sound := not any(each.failure for each in run.values()):
                sources = workload.sources()
                made = {
                    name: Case(inputs[name], sources[name], workload.model, weights, own)
                    for name, own in run.items()
                }
                result.reference = Baseline(workload.family, shared, made)
                # Those that failed go again: with tokens to follow, the failure can be placed.
                waiting.extend(target for target, _ in failed)
            else:
                failed.append((target, run))
            if sound and tape and not tape.setup:
                tape = Tape(tape.folder, next(iter(run.values())).setup)
    _account_for_failures(result, [run for _, run in failed])
    _add_notes(result, against, weights)
    return result


def _run(
    workload: Workload,
    names: Mapping[str, object],
    target: Target,
    threads: int | None,
    cases: Mapping[str, Case],
    tape: Tape | None,
) -> dict[str, Record]:
    references = {name: case.record for name, case in cases.items()}
    try:
        return isolated(partial(record, workload, list(names), target, threads, references, tape))
    except BackendError as error:
        return {name: Record(target._asdict(), failure=str(error)) for name in names}


def _verdict(
    name: str,
    own: Record,
    cases: Mapping[str, Case],
    known: Mapping[str, Case],
    weights: Weights,
    tolerance: float | None,
) -> Verdict:
    """`known` are all of a baseline's cases, and `cases` those with this run's inputs."""
    if (case := cases.get(name)) is None:
        return Verdict(name, own, unknown="changed" if name in known else "new")
    if tolerance is not None:
        return judge(name, own, case.record, Tolerance(tolerance, tolerance), tolerance)
    allowed = default_tolerance((case.record, own), (case.weights, weights))
    pooled = "products" in case.record.setup  # version 1 goes by the worst
    return judge(name, own, case.record, allowed, pooled=pooled)


def _account_for_failures(result: Comparison, failed: Sequence[dict[str, Record]]) -> None:
    if result.reference is None:
        result.runs += ([Verdict(*each) for each in run.items()] for run in failed)
    elif failed:
        result.stand_in = True
        name = next(iter(failed[0].values())).name
        result.notes.append(f"{name} failed, so the next to finish is the reference")
        for first, again in zip(failed, result.runs[-len(failed) :], strict=True):
            for verdict in again:  # once is a finding
                verdict.record.failure = verdict.record.failure or first[verdict.case].failure


def _add_notes(result: Comparison, against: Baseline | None, weights: Weights) -> None:
    """A pass must not seem to say more than it does."""
    cases, note = result.reference.cases if result.reference else {}, result.notes.append
    if other := next((c for c in cases.values() if c.weights.digest != weights.digest), None):
        note(
            f"the weights ({weights.stored}) differ from the baseline's "
            f"({other.model}, {other.weights.stored}); compared anyway"
        )
    if against:
        changed = {each.case for each in result.verdicts if each.unknown == "changed"}
        run = {*cases.values(), *map(against.cases.get, changed)}
        if left := [name for name, case in against.cases.items() if case not in run]:
            note(f"{len(left)} of the baseline's {len(against.cases)} cases were not run")
    if idle := [name for name, case in cases.items() if not case.record.modules]:
        which = f" for {', '.join(idle)}" if len(cases) > 1 else ""
        note(f"the network never ran{which}: the input has no speech, or no tokens")
    pairs = ((each.record.modules, each.reference) for each in result.verdicts)
    odd = [len(own.keys() ^ theirs.modules.keys()) for own, theirs in pairs if own and theirs]
    if any(odd):
        note(f"{max(odd)} traced outputs are in one run only, and were not compared")
