"""What a comparison runs: named cases, which share a model and some options."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Protocol

from runner.backends.base import Backend
from runner.diagnostics.compare.record import Record
from runner.diagnostics.compare.recorder import Recorder
from runner.diagnostics.compare.tape import Tape
from runner.diagnostics.targets import Target, setup_of
from runner.loading import prepare
from runner.weights.checkpoint import Checkpoint

WHOLE = "all"  # the one case of a baseline of version 1, whatever it holds
Json = dict[str, Any]


class Workload(Protocol):
    family: ClassVar[str]

    @property
    def model(self) -> str: ...

    def open(self) -> Checkpoint: ...

    def inputs(self) -> dict[str, Json]:
        """Each case's own, by its name. A baseline's case must have been made from the same."""

    def shared(self) -> Json:
        """The options of all the cases, which a baseline must have been made with."""

    def sources(self) -> dict[str, Json]:
        """By case, what else it takes to run it again. `path` and `load_state` are files."""

    def only(self, cases: Collection[str]) -> "Workload": ...

    def as_version_1(self) -> tuple["Workload", Json]:
        """All as the one case WHOLE; and its input, as such a baseline has it."""

    def run(self, checkpoint: Checkpoint, backend: Backend, recorder: Recorder) -> None: ...


def record(
    workload: Workload,
    cases: Collection[str],
    target: Target,
    threads: int | None,
    references: Mapping[str, Record],
    tape: Tape | None,
) -> dict[str, Record]:
    """Load the model on the target and run it. A failure of the backend is part of the records."""
    checkpoint, backend = prepare(workload.open, *target, threads)
    setup = setup_of(backend, workload.family)
    recorder = Recorder(backend, {case: Record(setup) for case in cases}, references, tape)
    with recorder.guard(*cases):
        workload.run(checkpoint, backend, recorder)
    recorder.finish()
    return recorder.records
