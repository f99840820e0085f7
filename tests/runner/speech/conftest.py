import pytest

from runner.speech import pipeline
from runner.speech.model import WhisperModel
from support.speech import Scripted, align_evenly


@pytest.fixture
def model(random_folder, monkeypatch):
    monkeypatch.setattr(pipeline, "add_word_timestamps", align_evenly)
    monkeypatch.setattr(WhisperModel, "reads_ahead", False)  # so that batches are always the same
    return Scripted(random_folder)
