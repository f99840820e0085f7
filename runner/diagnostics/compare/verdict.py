"""Holding a backend's record of one case to the reference's."""

import statistics
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from runner.diagnostics.compare import logits, tolerances
from runner.diagnostics.compare.record import Divergence, Record
from runner.diagnostics.compare.tolerances import FLOAT32_TOLERANCE, TOLERANCES, Tolerance
from runner.diagnostics.compare.trace import Site

# From the best to the worst.
PASSING = ("same", "near-tie", "rounding")
STATUSES = (*PASSING, "new", "changed", "different", "failed")


@dataclass(frozen=True, eq=False)
class Verdict:
    case: str
    record: Record
    reference: Record | None = None
    unknown: str | None = None  # "new" or "changed", if the baseline has no such case
    tolerance: Tolerance | None = None
    tolerance_alone: float | None = None  # in place of each module's own
    # The rest is missing if the run was cut short.
    tokens: int | None = None  # the reference's, all of which were fed to it
    logit_error: float | None = None  # at the worst step, or `pooled`
    kl_mean: float | None = None
    kl_max: float | None = None
    modules: dict[Site, float] = field(default_factory=dict)  # errors, in the order of running
    rescaled: dict[Site, float] = field(default_factory=dict)  # those far from their size, by ratio

    def exceeds(self, site: Site) -> bool:
        return self.exceeds_alone(site) or self.exceeds_in_turn(site) or site in self.rescaled

    def exceeds_alone(self, site: Site) -> bool:
        error, gain, allowed = self.record.alone.get(site, (0, 1, 0))
        allowed = allowed if self.tolerance_alone is None else self.tolerance_alone
        return max(error, abs(gain - 1) / tolerances.GAIN_SHARE) > allowed

    def exceeds_in_turn(self, site: Site) -> bool:
        if self.tolerance is None:
            return False
        allowed = self.tolerance.modules
        if site.operation.split()[0] in ("embed", "spectrogram"):
            allowed = min(allowed, tolerances.FIRST_MODULES)
        return self.modules[site] > allowed

    @property
    def logits_differ(self) -> bool:
        if self.tolerance is None or self.logit_error is None:
            return False
        divergence = (self.kl_mean or 0) * ((self.tokens or 0) >= tolerances.LEAST_KL_TOKENS)
        return self.logit_error > self.tolerance.logits or divergence > tolerances.MAX_MEAN_KL

    @cached_property
    def culprit(self) -> Site | None:
        """The first module whose output leaves tolerance, or that failed."""
        return next(filter(self.exceeds, self.modules), self.record.failed_at)

    @property
    def split(self) -> Divergence | None:
        """The first differing token of those that are hardest to explain."""
        return min(self.record.splits, key=lambda s: (s.explained, s.near_tie), default=None)

    @property
    def compiled_only(self) -> bool:
        """Whether the logits are wrong as users run them, yet right an operation at a time."""
        if self.tolerance is None or self.logit_error is None:
            return False
        record = self.record
        allowed = TOLERANCES[record.setup["products"]].logits
        apart = logits.pooled(np.array(record.compiled_errors)) > allowed
        return apart or record.traced_error <= self.tolerance.logits < self.logit_error

    @property
    def text_differs(self) -> bool:
        expected = self.reference and self.reference.text
        return expected is not None and self.record.text not in (None, expected)

    @property
    def text_unexplained(self) -> bool:
        """Whether the same tokens, with nothing left to chance, gave another text."""
        drew = self.record.drew or bool(self.reference and self.reference.drew)
        return self.text_differs and self._is_sharp and not (self.record.splits or drew)

    @property
    def word_shift(self) -> float | None:
        """Seconds by which the same words' times have moved, if that is too many."""
        own, expected = self.record.word_times, self.reference and self.reference.word_times
        if self.text_differs or not own or not expected or len(own) != len(expected):
            return None
        shift = statistics.median(abs(a - b) for a, b in zip(own, expected, strict=True))
        allowed = tolerances.SHARP_WORD_SHIFT_S if self._is_sharp else tolerances.WORD_SHIFT_S
        return shift if shift > allowed else None

    @property
    def _is_sharp(self) -> bool:
        return self.tolerance == FLOAT32_TOLERANCE

    @property
    def status(self) -> str:
        if self.record.failure:
            return "failed"
        if self.unknown:
            return self.unknown
        split = self.split
        findings = self.culprit, self.logits_differ, self.compiled_only, self.word_shift
        if any(findings) or self.text_unexplained or (split and not split.explained):
            return "different"
        if split:
            return "near-tie" if split.near_tie else "rounding"
        return "rounding" if self.text_differs else "same"

    @property
    def passed(self) -> bool:
        return self.status in PASSING


def judge(
    case: str,
    record: Record,
    reference: Record,
    tolerance: Tolerance,
    alone: float | None = None,
    pooled: bool = False,
) -> Verdict:
    if record.failure and not record.modules:
        return Verdict(case, record, reference, tolerance=tolerance)
    own, expected = (
        np.concatenate([np.zeros(0, logits.STEP), *(sequence.steps for sequence in each.sequences)])
        for each in (record, reference)
    )
    errors, divergences = logits.errors(own, expected), logits.divergences(own, expected)
    pairs = {
        s: (k, reference.modules[s]) for s, k in record.modules.items() if s in reference.modules
    }
    ratios = {site: ours.rescaling(theirs) for site, (ours, theirs) in pairs.items()}
    most = tolerances.MAX_RESCALING
    return Verdict(
        case,
        record,
        reference,
        tolerance=tolerance,
        tolerance_alone=alone,
        tokens=len(own),
        logit_error=logits.pooled(errors) if pooled else float(errors.max(initial=0)),
        kl_mean=float(divergences.sum() / max(len(own), 1)),
        kl_max=float(divergences.max(initial=0)),
        modules={site: ours.error(theirs) for site, (ours, theirs) in pairs.items()},
        rescaled={site: ratio for site, ratio in ratios.items() if not 1 / most < ratio < most},
    )
