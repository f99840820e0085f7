import io
import sys
from typing import NamedTuple

import pytest

import runner
from runner.cli import run
from support import fixture_folder

PRESENT = [status.name for status in runner.list_backends() if status.available]


@pytest.fixture(scope="session", params=PRESENT)
def backend_name(request):
    """Each backend that this machine has."""
    return request.param


@pytest.fixture(scope="session")
def speech_fixtures():
    return fixture_folder("speech")


@pytest.fixture(scope="session")
def rwkv_fixtures():
    return fixture_folder("rwkv")


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capfd, monkeypatch):
    """Run a command line in this process."""

    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capfd.readouterr()
        code = run([str(argument) for argument in arguments])
        return Result(code, *capfd.readouterr())

    return call
