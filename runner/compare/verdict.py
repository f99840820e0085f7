"""Holding a backend's record to the reference's."""

from dataclasses import dataclass, field

import numpy as np

from runner.compare import logits
from runner.compare.fingerprints import Weights
from runner.compare.record import Record, Split
from runner.compare.trace import Site

# The relative error allowed in any module's output and in any step's logits. docs/regression.md
# has the measurements behind them, and scripts/measure_tolerances.py takes them again.
TOLERANCES = {
    "float32": 1e-4,
    "float16": 0.03,
    "bfloat16": 0.2,
    "int8": 0.3,
    "int4": 1.5,
}
SAME_QUANTISED = 0.3  # both runs have the very same int8 or int4 weights


def default_tolerance(precisions: tuple[str, str], weights: tuple[Weights, Weights]) -> float:
    """That of the coarsest rounding that sets two runs apart, a conversion's included."""
    same = weights[0].digest == weights[1].digest
    if same and precisions in (("int8", "int8"), ("int4", "int4")):
        return SAME_QUANTISED
    converted = not same and weights[0].stored != weights[1].stored
    roundings = [*precisions, *(each.stored for each in weights if converted)]
    return max(TOLERANCES.get(name, TOLERANCES["float32"]) for name in roundings)


@dataclass(frozen=True, eq=False)
class Verdict:
    record: Record
    tolerance: float | None = None  # None if there was no reference to hold it to
    # The rest is missing if the run was cut short.
    tokens: int | None = None  # the reference's, all of which were fed to it
    logit_error: float | None = None  # at the worst step
    kl_mean: float | None = None
    kl_max: float | None = None
    modules: dict[Site, float] = field(default_factory=dict)  # errors, in the order of running

    def exceeds(self, error: float | None) -> bool:
        return error is not None and self.tolerance is not None and error > self.tolerance

    @property
    def culprit(self) -> Site | None:
        """The first module whose output leaves tolerance, or that failed."""
        over = (site for site, error in self.modules.items() if self.exceeds(error))
        return next(over, self.record.failed_at)

    @property
    def split(self) -> Split | None:
        """The first differing token; but one that no near-tie explains comes before the rest."""
        return min(self.record.splits, key=lambda split: split.near_tie, default=None)

    @property
    def compiled_only(self) -> bool:
        """Whether the logits are wrong as users run them, yet right an operation at a time."""
        return self.exceeds(self.logit_error) and not self.exceeds(self.record.traced_error)

    @property
    def status(self) -> str:
        if self.record.failure:
            return "failed"
        split = self.split
        if self.culprit or self.exceeds(self.logit_error) or (split and not split.near_tie):
            return "different"
        return "near-tie" if split else "same"

    @property
    def passed(self) -> bool:
        return self.status in ("same", "near-tie")


def judge(record: Record, reference: Record, tolerance: float) -> Verdict:
    if record.failure and not record.modules:
        return Verdict(record, tolerance)
    own, expected = (
        np.concatenate([np.zeros(0, logits.STEP), *(passage.steps for passage in each.passages)])
        for each in (record, reference)
    )
    divergences = logits.divergences(own, expected)
    return Verdict(
        record,
        tolerance,
        tokens=len(own),
        logit_error=float(logits.errors(own, expected).max(initial=0)),
        kl_mean=float(divergences.sum() / max(len(own), 1)),
        kl_max=float(divergences.max(initial=0)),
        modules={
            site: sketch.error(reference.modules[site])
            for site, sketch in record.modules.items()
            if site in reference.modules
        },
    )
