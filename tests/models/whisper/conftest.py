import pytest

from runner.models.whisper.vocabulary import Vocabulary
from support.checkpoints import write_whisper
from support.speech import Scripted


@pytest.fixture(scope="session")
def random_folder(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"), width=64, layers=1)


@pytest.fixture(scope="session")
def vocabulary(random_folder):
    return Vocabulary(random_folder / "tokenizer.json", 1864)


@pytest.fixture
def model(random_folder, monkeypatch):
    return Scripted(random_folder, monkeypatch)
