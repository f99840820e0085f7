import io
import os
import signal
import subprocess
import sys
from typing import NamedTuple

import pytest

import runner
from runner.cli.commands import run
from support import fixture_folder
from support.hub import serving

PRESENT = [status.name for status in runner.list_backends() if status.available]

# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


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


@pytest.fixture(scope="session")
def whisper_tiny():
    """What to pass as the model to get Whisper tiny's real weights."""
    from runner.weights.whisper import open_whisper

    model = os.environ.get("RUNNER_TEST_WHISPER", "tiny")
    try:
        open_whisper(model)
    except runner.ModelError as error:
        if "cannot fetch" not in str(error) and "offline" not in str(error).lower():
            raise
        pytest.skip(f"Whisper tiny cannot be had: {error}")
    return model


@pytest.fixture(scope="session")
def speaker_model(request):
    """A test copy of the speaker embedder, built once for the checkout."""
    pytest.importorskip("onnxruntime")
    if given := os.environ.get("RUNNER_TEST_SPEAKER_MODEL"):
        return given
    maker = fixture_folder("field").parents[1] / "make-speaker-model"
    path = request.config.cache.mkdir("speakers") / "campplus.onnx"
    if not path.exists():
        pytest.importorskip("onnx")
        draft = path.with_suffix(f".{os.getpid()}")
        subprocess.run([sys.executable, maker, draft], check=True)
        draft.replace(path)
    return path


@pytest.fixture(scope="session")
def random_folder(tmp_path_factory):
    """A very small Whisper with random weights."""
    from support.checkpoints import write_whisper

    return write_whisper(tmp_path_factory.mktemp("whisper"), width=64, layers=1)


@pytest.fixture(scope="session")
def tokenizer(random_folder):
    from runner.models.whisper.tokenizer import Tokenizer

    return Tokenizer(random_folder / "tokenizer.json", 1864)


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """A stand-in for the Hub with no repos yet, and an empty cache."""
    with serving(tmp_path_factory.mktemp("home"), monkeypatch) as server:
        yield server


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


@pytest.fixture
def scripted(monkeypatch, tmp_path):
    """Puts a stand-in in Whisper's place, and the test in an empty folder."""
    from support.scripted_whisper import ScriptedWhisper

    stand_in = ScriptedWhisper()
    stand_in.install(monkeypatch.setattr)
    monkeypatch.chdir(tmp_path)
    return stand_in
