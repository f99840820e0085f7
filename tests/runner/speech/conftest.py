import pytest

from support.speech import Scripted


@pytest.fixture
def model(random_folder):
    return Scripted(random_folder)
