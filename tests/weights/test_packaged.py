import sys

import pytest

import runner
from runner.weights.packaged import SILERO_WEIGHTS, WORLD_VOCABULARY
from support import ROOT

pytestmark = pytest.mark.parametrize(
    "file", [SILERO_WEIGHTS, WORLD_VOCABULARY], ids=lambda file: file.module
)


@pytest.fixture
def other_release(file, tmp_path, monkeypatch):
    """The folder of a package that hides the installed one."""
    (folder := tmp_path / file.module).mkdir()
    (folder / "__init__.py").write_text("raise ImportError")
    monkeypatch.delitem(sys.modules, file.module, raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    return folder


def test_the_pinned_release_has_the_packaged_file(file):
    assert f'"{file.requirement}"' in (ROOT / "pyproject.toml").read_text()
    assert file.path("").name == file.name


def test_a_packaged_file_that_has_moved_is_named(file, other_release):
    with pytest.raises(runner.ModelError, match=rf"{file.name} is missing\n.*{file.requirement}"):
        file.path("do without")


def test_a_packaged_file_with_other_contents_is_refused(file, other_release):
    (other_release / file.name).write_bytes(b"newer")
    with pytest.raises(runner.ModelError, match=r"not the file that .*\n.*, or do without\.$"):
        file.path("do without")
