"""Holding a backend's record to the reference's."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from runner.diagnostics.compare import logits
from runner.diagnostics.compare.fingerprints import Weights
from runner.diagnostics.compare.record import Record, Split
from runner.diagnostics.compare.trace import Site


class Tolerance(NamedTuple):
    """Relative errors. Whisper's late encoder blocks magnify rounding that the logits never see."""

    logits: float  # at any step
    modules: float  # in any one's output


# docs/regression.md has the measurements behind these; scripts/measure_tolerances.py takes them.
TOLERANCES = {
    "float32": Tolerance(1e-4, 2e-4),
    "float16": Tolerance(0.03, 0.06),
    "bfloat16": Tolerance(0.2, 0.5),
    "int8": Tolerance(0.3, 0.8),
    "int4": Tolerance(1.5, 1.8),
}
# Nats. int4's tolerance has room for logits that know nothing, but this has not.
MAX_MEAN_KL = 1.0


def default_tolerance(precisions: tuple[str, str], weights: tuple[Weights, Weights]) -> Tolerance:
    """That of the coarsest rounding that sets two runs apart, a conversion's included."""
    same = weights[0].digest == weights[1].digest
    if same and precisions == ("int4", "int4"):
        return TOLERANCES["int8"]  # the levels are the same; only inputs are rounded, to 8 bits
    converted = not same and weights[0].stored != weights[1].stored
    roundings = [*precisions, *(each.stored for each in weights if converted)]
    return max(TOLERANCES.get(name, TOLERANCES["float32"]) for name in roundings)


@dataclass(frozen=True, eq=False)
class Verdict:
    record: Record
    tolerance: Tolerance | None = None  # None if there was no reference to hold it to
    # The rest is missing if the run was cut short.
    tokens: int | None = None  # the reference's, all of which were fed to it
    logit_error: float | None = None  # at the worst step
    kl_mean: float | None = None
    kl_max: float | None = None
    modules: dict[Site, float] = field(default_factory=dict)  # errors, in the order of running

    def exceeds(self, module_error: float) -> bool:
        return self.tolerance is not None and module_error > self.tolerance.modules

    @property
    def logits_differ(self) -> bool:
        if self.tolerance is None or self.logit_error is None:
            return False
        return self.logit_error > self.tolerance.logits or (self.kl_mean or 0) > MAX_MEAN_KL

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
        if self.tolerance is None or self.logit_error is None:
            return False
        return self.record.traced_error <= self.tolerance.logits < self.logit_error

    @property
    def status(self) -> str:
        if self.record.failure:
            return "failed"
        split = self.split
        if self.culprit or self.logits_differ or (split and not split.near_tie):
            return "different"
        return "near-tie" if split else "same"

    @property
    def passed(self) -> bool:
        return self.status in ("same", "near-tie")


def judge(record: Record, reference: Record, tolerance: Tolerance) -> Verdict:
    if record.failure and not record.modules:
        return Verdict(record, tolerance)
    own, expected = (
        np.concatenate([np.zeros(0, logits.STEP), *(sequence.steps for sequence in each.sequences)])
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
