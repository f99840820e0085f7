import ast
import re
import subprocess
import sys

import pytest

from runner.backends import BACKENDS
from support import ROOT

# A folder may import from itself and from those after it.
ORDER = ["cli", "runner", "models", "backends", "weights", "files", "errors"]


def folder_of(module):
    part = [*module.split("."), ""][1]
    return part if part in ORDER else "runner"


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", ORDER[:-2])
def test_imports_point_one_way(folder):
    allowed = ORDER[ORDER.index(folder) :]
    for path in (ROOT / folder).rglob("*.py"):
        for module in imported(path):
            package = module.split(".")[0]
            assert package not in ("torch", "transformers", "rwkv"), path
            assert package != "runner" or folder_of(module) in allowed, f"{path} imports {module}"


def test_model_code_names_no_backend():
    names = "|".join([*BACKENDS, "gpu"])
    naming = re.compile(rf"""["']({names})["']|\b(backends|mx)\.({names})\b""")
    assert [path for path in ROOT.glob("models/**/*.py") if naming.search(path.read_text())] == []


def test_help_loads_nothing_heavy(tmp_path):
    program = "import sys, runner.cli; runner.cli.run(['--help']); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert "runner.cli.whisper" in loaded.split()
    assert not {"mlx", "numpy", "rich", "huggingface_hub", "av"} & set(loaded.split())
