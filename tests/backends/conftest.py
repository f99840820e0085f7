import pytest

import runner
from runner.backends import open_backend


def _variants():
    """Each backend present, and each build of the native kernels that this processor runs."""
    for status in runner.list_backends():
        if status.name == "accelerate" and status.available:
            from runner.backends import _native

            yield from (f"accelerate/{build}" for build in _native.builds())
        elif status.available:
            yield status.name


def _opener(variant, monkeypatch):
    name, _, build = variant.partition("/")
    monkeypatch.setenv("RUNNER_KERNELS", build)
    return lambda precision="float32", threads=None: open_backend(name, precision, threads)


@pytest.fixture(params=list(_variants()))
def open_any(request, monkeypatch):
    return _opener(request.param, monkeypatch)


@pytest.fixture(params=[variant for variant in _variants() if "/" in variant])
def open_native(request, monkeypatch):
    return _opener(request.param, monkeypatch)
