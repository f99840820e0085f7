"""What several test folders share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
RUNNER = str(Path(sys.executable).with_name("runner"))


def fixture_folder(name):
    """Larger fixtures live beside the checkout, and not every clone has them."""
    folder = ROOT.parent / "shared" / "fixtures" / name
    if not folder.is_dir():
        pytest.skip(f"the {name} fixtures are not in ../shared/fixtures")
    return folder


def python_path(first):
    """A PYTHONPATH for a child, which keeps this process's own."""
    return os.pathsep.join(filter(None, [str(first), os.environ.get("PYTHONPATH")]))


def run_process(*arguments, **options):
    """The installed command in a process of its own: for signals, pipes and environments."""
    return subprocess.run(
        [RUNNER, *map(str, arguments)], capture_output=True, timeout=300, check=False, **options
    )
