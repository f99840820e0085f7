import pytest

from runner.speech import pipeline
from support.speech import Scripted, align_evenly


@pytest.fixture
def model(random_folder, monkeypatch):
    monkeypatch.setattr(pipeline, "add_word_timestamps", align_evenly)
    return Scripted(random_folder)
