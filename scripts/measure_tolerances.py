"""Measure the errors of sound backends, which the default tolerances must stay well above.

    python scripts/measure_tolerances.py rwkv --model demo --inputs "The sea" "Once upon"
    python scripts/measure_tolerances.py whisper --model tiny --inputs clips/*.flac

`rounded:float16` and `rounded:bfloat16` stand in for a GPU where there is none: they round every
matrix and every operation's output to 16 bits.
"""

import argparse
import sys
from collections import defaultdict

import ml_dtypes
import mlx.core as mx
import numpy as np

from runner.backends import BACKENDS
from runner.backends.accelerate import Accelerate
from runner.diagnostics.compare.fingerprints import weights_of
from runner.diagnostics.compare.recorder import record
from runner.diagnostics.compare.rwkv import Prompt, RwkvWorkload
from runner.diagnostics.compare.trace import OPERATIONS
from runner.diagnostics.compare.verdict import default_tolerance, judge
from runner.diagnostics.compare.whisper import WhisperWorkload
from runner.diagnostics.targets import Target

TARGETS = "cpu,accelerate,rounded:float16,rounded:bfloat16,accelerate:int8,accelerate:int4"
SHORT_TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


class Rounded(Accelerate):
    name = "rounded"
    precisions = tuple(SHORT_TYPES)

    def __init__(self, precision, threads):
        super().__init__(precision, threads)
        for operation in set(OPERATIONS) - {"conv1d"}:  # which ends in `linear`
            setattr(self, operation, self._rounding(getattr(self, operation)))

    def compile(self, graph):
        return graph

    def pack_dense(self, weight):
        return super().pack_dense(weight.astype(np.float32).astype(SHORT_TYPES[self.precision]))

    def _rounding(self, operation):
        return lambda *arguments, **keywords: self._round(operation(*arguments, **keywords))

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
    first, *others = (Target(*entry.split(":")) for entry in given.backends.split(","))
    alarms = 0
    for model in given.model:
        rows, weights = defaultdict(list), None
        for item in given.inputs:
            workload = (
                RwkvWorkload(model, [Prompt("the text", item, {})])
                if given.family == "rwkv"
                else WhisperWorkload(model, [item])
            )
            weights = weights or weights_of(workload.open())
            reference = record(workload, first, given.threads, None)
            assert not reference.failure, reference.failure
            for target in others:
                run = record(workload, target, given.threads, reference)
                precisions = (reference.setup["precision"], run.setup["precision"])
                verdict = judge(run, reference, default_tolerance(precisions, (weights, weights)))
                rows[run.name].append(verdict)
                print(item[-40:].encode(), summary(run.name, [verdict]), file=sys.stderr)
                alarms += not verdict.passed
        for name, verdicts in rows.items():
            print(model, summary(name, verdicts), flush=True)
    return int(alarms > 0)


def summary(name, verdicts):
    module = max(max(each.modules.values(), default=0) for each in verdicts)
    logits = max(each.logit_error or 0 for each in verdicts)
    divergence = max(each.kl_mean or 0 for each in verdicts)
    statuses = [each.status for each in verdicts]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    return f"{name}: module {module:.2g}, logits {logits:.2g}, mean KL {divergence:.2g}; {counts}"


if __name__ == "__main__":
    sys.exit(main())
