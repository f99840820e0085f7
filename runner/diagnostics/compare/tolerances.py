"""How far two sound runs may be apart, given how each of them rounds."""

import math
from typing import Any, NamedTuple

from runner.backends.base import FLOAT32
from runner.diagnostics.compare.fingerprints import Weights
from runner.diagnostics.compare.record import Record


class Tolerance(NamedTuple):
    """Relative errors. Whisper's late encoder blocks magnify rounding that the logits never see."""

    logits: float  # over all steps
    modules: float  # in any one's output, with all the rounding before it


# docs/regression.md has the measurements behind these; scripts/measure_tolerances.py takes them.
TOLERANCES = {
    "float32": Tolerance(1e-4, 2e-4),
    "float16": Tolerance(0.03, 0.06),
    "bfloat16": Tolerance(0.2, 0.5),
    "int8": Tolerance(0.3, 0.8),
    "int4": Tolerance(1.5, 1.8),
}
FLOAT32_TOLERANCE = TOLERANCES["float32"]
# In one module's output, on the reference's input. Its gain may be off by a share of this.
ALONE = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.2, "int8": 0.25, "int4": 0.7}
GAIN_SHARE = 0.25
# Nothing comes before an embedding or the spectrogram, and only bfloat16 rounds them this much.
FIRST_MODULES = 0.01
# Whatever the tolerance: nats, which logits that know nothing exceed; and the factor by which what
# a module gives may shrink or grow, which zeros exceed.
MAX_MEAN_KL, MAX_RESCALING = 1.0, 3.0
LEAST_KL_TOKENS = 16  # the mean of fewer says little
# Seconds by which the middle one of the words' times may move.
SHARP_WORD_SHIFT_S, WORD_SHIFT_S = 0.01, 0.1


def same_arithmetic(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Of two setups. It is unknown for some baselines of version 1."""
    ours, theirs = ((each["precision"], each.get("arithmetic")) for each in (one, other))
    return ours == theirs and ours[1] is not None


def rounding_between(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    """The precisions whose rounding sets two setups apart."""
    if one["precision"] == other["precision"] == "int4":
        return ["int8"]  # the levels are the same; only inputs are rounded, to 8 bits
    return [one["precision"], other["precision"]]


def default_tolerance(runs: tuple[Record, Record], weights: tuple[Weights, Weights]) -> Tolerance:
    """That of the coarsest rounding that sets two runs apart, a conversion's included."""
    one, other = runs
    roundings = rounding_between(one.setup, other.setup)
    # Coarse rounding magnifies a change in any last bit of what it is given.
    exact = one.setup.get("arithmetic") == FLOAT32 or one.given == other.given
    if exact and same_arithmetic(one.setup, other.setup):
        roundings = []
    if weights[0].digest != weights[1].digest and weights[0].stored != weights[1].stored:
        stored = [each.stored for each in weights]
        # A conversion to the precision that both runs have holds the very levels that they use.
        if not (
            one.setup["precision"] == other.setup["precision"] in set(stored) & {"int8", "int4"}
        ):
            roundings += [*stored, one.setup["precision"]]
    return max(
        (TOLERANCES.get(name, FLOAT32_TOLERANCE) for name in roundings), default=FLOAT32_TOLERANCE
    )


def tolerance_alone(
    one: dict[str, Any], other: dict[str, Any], operation: str, quantized: bool
) -> float:
    """A module that is never quantised is rounded only to the type of the backend's products."""
    roundings = [one["products"], other["products"], *rounding_between(one, other) * quantized]
    most = ALONE["int8"] if operation == "attention" else math.inf  # which is never in 4 bits
    return min(max(ALONE[name] for name in roundings), most)
