"""Measure the errors of sound backends, which the default tolerances must stay well above.

    python scripts/measure_tolerances.py rwkv --model demo --inputs "The sea" "Once upon"
    python scripts/measure_tolerances.py whisper --model tiny --inputs clips/*.flac

`rounded:float16` and `rounded:bfloat16` stand in for a GPU where there is none: they round every
matrix and every operation's output to 16 bits.
"""

import argparse
import sys
from collections import Counter

import ml_dtypes
import mlx.core as mx
import numpy as np

from runner.backends import BACKENDS
from runner.backends.accelerate import Accelerate
from runner.diagnostics.compare import comparison
from runner.diagnostics.compare.findings import explain
from runner.diagnostics.compare.rwkv import Prompt, RwkvWorkload
from runner.diagnostics.compare.tolerances import GAIN_SHARE
from runner.diagnostics.compare.trace import OPERATIONS
from runner.diagnostics.compare.whisper import WhisperWorkload
from runner.diagnostics.targets import Target

TARGETS = "accelerate,rounded:float16,rounded:bfloat16,accelerate:int8,accelerate:int4"
SHORT_TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


class Rounded(Accelerate):
    name = "rounded"
    precisions = tuple(SHORT_TYPES)

    def __init__(self, precision, threads):
        super().__init__(precision, threads)
        for operation in set(OPERATIONS) - {"conv1d"}:  # which ends in `linear`
            setattr(self, operation, self._rounding(getattr(self, operation)))
        self.linear, self.sparse_linear = map(
            self._add_unrounded, (self.linear, self.sparse_linear)
        )
        self.dtype = getattr(mx, precision)

    def arithmetic(self, family):
        return self.name

    def compile(self, graph):
        return graph

    def pack_dense(self, weight):
        return super().pack_dense(weight.astype(np.float32).astype(SHORT_TYPES[self.precision]))

    def _rounding(self, operation):
        return lambda *arguments, **keywords: self._round(operation(*arguments, **keywords))

    def _add_unrounded(self, linear):
        """A GPU keeps the residual stream in float32."""

        def adding(x, projection, gate=None, residual=None):
            y = linear(x, projection, gate)
            return y if residual is None else y + residual

        return adding

    def _round(self, result):
        if isinstance(result, tuple):  # an output, and a state, which stays float32
            return self._round(result[0]), result[1]
        if isinstance(result, list):
            return [self._round(part) for part in result]
        return mx.array(np.asarray(result).astype(SHORT_TYPES[self.precision]).astype(np.float32))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("family", choices=["rwkv", "whisper"])
    parser.add_argument("--model", nargs="+", required=True)
    parser.add_argument("--inputs", nargs="+", required=True, help="prompts, or recordings")
    parser.add_argument("--backends", default=TARGETS, help="the first is the reference")
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    BACKENDS["rounded"] = (__name__, "Rounded")
    comparison.isolated = lambda function: function()  # another process would not know `rounded`
    targets = [Target(*entry.split(":")) for entry in given.backends.split(",")]
    alarms = 0
    for model in given.model:
        verdicts = []
        # One at a time, since only a run's first is judged module by module.
        for item in given.inputs:
            workload = (
                RwkvWorkload(model, [Prompt(item, item, {})])
                if given.family == "rwkv"
                else WhisperWorkload(model, {item: item})
            )
            verdicts.append(comparison.compare(workload, targets, threads=given.threads).verdicts)
            for alarm in (each for each in verdicts[-1] if not each.passed):
                print(item, alarm.record.name, *explain(alarm, charted=False), file=sys.stderr)
                alarms += 1
        for own in zip(*verdicts, strict=True):
            print(model, summary(own), flush=True)
    return int(alarms > 0)


def summary(verdicts):
    ratios = [
        sketch.rescaling(each.reference.modules[site])
        for each in verdicts
        for site, sketch in each.record.modules.items()
    ]
    alone = [(own, site) for each in verdicts for site, own in each.record.alone.items()]
    worst = {
        "alone": [each.error for each, _ in alone],
        "of its tolerance": [
            max(each.error, abs(each.gain - 1) / GAIN_SHARE) / each.allowed for each, _ in alone
        ],
        "gain off": [abs(each.gain - 1) for each, _ in alone],
        "module": [error for each in verdicts for error in each.modules.values()],
        "rescaling": [max(ratio, 1 / ratio) for ratio in ratios],
        "logits": [each.logit_error or 0 for each in verdicts],
        "mean KL": [each.kl_mean or 0 for each in verdicts],
    }
    figures = ", ".join(f"{name} {max(values, default=0):.2g}" for name, values in worst.items())
    figures += "".join(f"; worst alone in {site.module}" for _, site in sorted(alone)[-1:])
    counts = Counter(each.status for each in verdicts)
    return f"{verdicts[0].record.name}: {figures}; {dict(counts)}"


if __name__ == "__main__":
    sys.exit(main())
