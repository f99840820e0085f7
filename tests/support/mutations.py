"""Seeded faults in weights and in a backend's operations, and what `compare` makes of them."""

import re
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import pytest

from runner.backends import open_backend
from runner.diagnostics.compare import logits
from runner.diagnostics.compare import workload as running
from runner.diagnostics.compare.trace import OPERATIONS
from support.faults import compared, in_this_process, plant

# Each takes an array of NumPy's or MLX's. Transposing keeps the shape, as a wrong stride does.
CHANGES = {
    "scaled": lambda x: x * 0.9,
    "zeroed": lambda x: x * 0,
    "transposed": lambda x: x.reshape(-1, x.shape[-1] // 2 or 1).T.reshape(x.shape),
    "swapped": lambda x: x.reshape(*x.shape[:-1], 2, -1)[..., ::-1, :].reshape(x.shape),
}
# Where a tensor is used, if that is not the module that it is named after.
USED_BY = {
    r"blocks\.0\.ln0\..*": "ln0",
    r"(.*\.att)\.([wav])0": r"\1.\g<2>2",
    r"(.*\.att\.[wavg][12])": r"\1",
    r"(.*\.att)\.ln_x\..*": r"\1",
    r"decoder\.token_embedding\.weight": "decoder.token_embedding",
    r"encoder\.positional_embedding": "encoder.conv2",
    r"decoder\.positional_embedding": "decoder.blocks.0.attn_ln",  # added outside any module
    r"(.*)\.\w+": r"\1",
}


class Outcome(NamedTuple):
    fault: str
    harmful: bool  # whether it changes the logits
    caught: bool
    placed: bool


class Tally(NamedTuple):
    planted: int
    harmful: int
    caught: int  # these two are of the harmful
    placed: int

    @classmethod
    def of(cls, outcomes):
        harmful = [each for each in outcomes if each.harmful]
        caught, placed = (sum(getattr(each, name) for each in harmful) for name in cls._fields[2:])
        return cls(len(outcomes), len(harmful), caught, placed)


def try_faults(workload, target, count, seed=0, reference=None):
    """Against a baseline of the same target; or after a live `reference`, a target too."""
    random, outcomes = np.random.default_rng([seed, *target.encode()]), []
    backend, precision = target.split(":")
    base = type(open_backend(backend))
    reference = reference and reference.replace("auto:", f"{open_backend().name}:")  # not `faulty`
    with pytest.MonkeyPatch.context() as patch:
        in_this_process(patch)
        sound = compared(workload, target).reference
    [case] = sound.cases.values()
    for index in range(count):
        with pytest.MonkeyPatch.context() as patch:
            in_this_process(patch)
            name = list(CHANGES)[random.integers(len(CHANGES))]
            if index % 3 == 2:
                where, module, methods = _in_an_operation(base, case.record, CHANGES[name], random)
            else:
                where, module, methods = _in_a_weight(patch, workload, CHANGES[name], random)
            plant(patch, base, **methods)
            [verdict] = compared(workload, f"faulty:{precision}", against=sound).verdicts
            harmful = _moves_logits(verdict)
            if reference:
                [verdict] = compared(workload, f"{reference},faulty:{precision}").verdicts
            placed = bool(verdict.culprit) and verdict.culprit.module == module
            outcomes.append(Outcome(f"{where} {name}", harmful, not verdict.passed, placed))
    return outcomes


def _moves_logits(verdict):
    """By more than float32's rounding does."""
    pairs = zip(verdict.record.sequences, verdict.reference.sequences, strict=False)
    return bool(verdict.record.failure) or any(
        logits.errors(own.steps, sound.steps).max() > 2e-5 for own, sound in pairs
    )


def _in_a_weight(patch, workload, change, random):
    """The backend loads one tensor wrongly. Returns its name, and the module to blame."""
    names = sorted(workload.open().tensors)
    name, prepare = names[random.integers(len(names))], running.prepare

    def preparing(find, backend, *rest):
        checkpoint, opened = prepare(find, backend, *rest)
        if backend == "faulty":
            tensor = checkpoint.tensors[name]
            changed = change(np.array(tensor, np.float32).reshape(-1, tensor.shape[-1]))
            tensors = {
                **checkpoint.tensors,
                name: changed.reshape(tensor.shape).astype(tensor.dtype),
            }
            checkpoint = replace(checkpoint, tensors=tensors)
        return checkpoint, opened

    patch.setattr(running, "prepare", preparing)
    return name, next(re.sub(a, b, name) for a, b in USED_BY.items() if re.fullmatch(a, name)), {}


def _in_an_operation(base, record, change, random):
    """One of the backend's kernels is wrong, for one token or for several."""
    firsts = {}
    for site in record.modules:
        firsts.setdefault((site.stage, site.operation), site.module)
    kinds = [kind for kind in firsts if kind[1] in OPERATIONS and kind[1] != "embed"]
    stage, name = kind = kinds[random.integers(len(kinds))]
    name = "linears" if name == "linear" else name

    def changed(result):
        if isinstance(result, mx.array):
            return change(result)
        return type(result)([changed(result[0]), *result[1:]])

    def operation(self, first, *rest, **keywords):
        result = getattr(base, name)(self, first, *rest, **keywords)
        time = (first if isinstance(first, mx.array) else first[0]).shape[1]
        return changed(result) if (time == 1) == (stage == "decode") else result

    return f"{name} in {stage}", firsts[kind], {name: operation}
