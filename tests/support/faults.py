"""Backends with a fault planted in them, and comparisons that run in this process."""

import os
import signal

import mlx.core as mx
import numpy as np

from runner.backends import BACKENDS
from runner.backends.cpu import Cpu
from runner.diagnostics.compare import comparison
from runner.diagnostics.compare.rwkv import Prompt, RwkvWorkload
from runner.diagnostics.targets import Target
from support import python_path


class Faulty(Cpu):
    name = "faulty"


def plant(monkeypatch, base=Cpu, **methods):
    """Offer a backend named `faulty`: `base`, with these methods in place of its own."""
    monkeypatch.setitem(globals(), "Faulty", type("Faulty", (base,), {"name": "faulty", **methods}))
    monkeypatch.setitem(BACKENDS, "faulty", (__name__, "Faulty"))


def in_this_process(monkeypatch):
    """Quicker, and a fresh process would not know of a planted backend."""
    monkeypatch.setattr(comparison, "isolated", lambda function: function())


def compared(workload, backends="cpu,faulty", **settings):
    targets = [Target(*entry.split(":")) for entry in backends.split(",")]
    return comparison.compare(workload, targets, **settings)


def only(baseline):
    """The record of its one case."""
    [case] = baseline.cases.values()
    return case.record


def writing(model, text="An empty prompt", **options):
    return RwkvWorkload(str(model), [Prompt("the text", text, {"max_tokens": 6} | options)])


def altering(target, change, base=Cpu):
    """A `pack` that changes one weight on its way in."""

    def pack(self, weight, exact=False):
        chosen = np.array_equal(weight, target)
        return base.pack(self, change(np.array(weight)) if chosen else weight, exact)

    return pack


def with_nan(weight):
    weight[3, 5] = np.nan
    return weight


def nudged(values, index, amount):
    return values + (mx.arange(values.shape[-1]) == index) * amount


class Killed(Cpu):
    name = "killed"

    def layer_norm(self, *_):
        os.kill(os.getpid(), signal.SIGKILL)


def offer_killed(folder, monkeypatch):
    """A backend whose process dies, known both here and in the processes started from here."""
    entry = (__name__, "Killed")
    monkeypatch.setitem(BACKENDS, "killed", entry)
    start = f"from runner.backends import BACKENDS\nBACKENDS['killed'] = {entry}\n"
    (folder / "sitecustomize.py").write_text(start)
    monkeypatch.setenv("PYTHONPATH", python_path(folder))
