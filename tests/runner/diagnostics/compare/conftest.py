import pytest

from runner.diagnostics.compare.whisper import WhisperWorkload
from support.faults import in_this_process
from support.media import HELLO
from support.text import tiny_weights, write_model


@pytest.fixture(autouse=True)
def _here(monkeypatch):
    in_this_process(monkeypatch)


@pytest.fixture(scope="session")
def weights():
    return tiny_weights(layers=3)


@pytest.fixture(scope="session")
def model(weights, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("compare") / "model.safetensors", weights)


@pytest.fixture(scope="session")
def listening(random_folder):
    """A very small Whisper, which writes one window."""
    options = {"vad": False, "fallback": False, "timestamps": False, "language": "en"}
    return WhisperWorkload(str(random_folder), {"clip": str(HELLO)}, options)
