import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest

from runner.backends import BACKENDS
from runner.cli.commands import COMMANDS, group
from support import ROOT

# A folder may import from itself and from those after it.
ORDER = ["cli", "runner", "models", "backends", "weights", "files", "finite_json", "errors"]
SOURCES = sorted(path for folder in ORDER[:-3] for path in (ROOT / folder).rglob("*.py"))
DOCUMENTED = {"_asdict", "_exit", "_field_defaults", "_fields", "_make", "_replace"}  # by Python


def module_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts if parts[0] == "runner" else ("runner", *parts)).removesuffix(".__init__")


def folder_of(module):
    part = [*module.split("."), ""][1]
    return part if part in ORDER else "runner"


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", ORDER[:-3])
def test_imports_point_one_way(folder):
    allowed = ORDER[ORDER.index(folder) :]
    for path in (ROOT / folder).rglob("*.py"):
        for module in imported(path):
            package = module.split(".")[0]
            assert package not in ("torch", "transformers", "rwkv"), path
            assert package != "runner" or folder_of(module) in allowed, f"{path} imports {module}"


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions and for type checkers count too."""
    modules = {module_of(path): path for path in SOURCES}
    graph = {}
    for name, path in modules.items():
        targets = (each if each in modules else each.rpartition(".")[0] for each in imported(path))
        # The package's own `__init__` lists the API lazily, so importing it imports nothing.
        graph[name] = {each for each in targets if each in modules} - {name, "runner"}
    assert len(list(TopologicalSorter(graph).static_order())) == len(modules)


def foreign_private_uses(source):
    tree, own = ast.parse(source), set()
    for kind in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        owners = ("self", "cls", "super()", kind.name)
        used = [node for node in ast.walk(kind) if isinstance(node, ast.Attribute)]
        own |= {node for node in used if ast.unparse(node.value) in owners}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node not in own:
            names = [node.attr]
        elif isinstance(node, ast.ImportFrom):
            names = [alias.name for alias in node.names if alias.name != "_native"]
        else:
            continue
        private = (name for name in names if re.match("_[^_]", name))
        yield from (name for name in private if name not in DOCUMENTED)


def test_no_code_uses_another_objects_private_attribute():
    planted = "from a import _b\nclass C:\n def f(self, d): return self._e, d._f, self.g._h"
    assert sorted(foreign_private_uses(planted)) == ["_b", "_f", "_h"]
    found = {str(path): list(foreign_private_uses(path.read_text())) for path in SOURCES}
    assert {path: names for path, names in found.items() if names} == {}


def test_model_code_never_asks_about_the_device():
    names = "|".join([*BACKENDS, "gpu"])
    asking = re.compile(
        rf"""["']({names})["']|\b(backends|mx)\.({names})\b|default_device|isinstance\(\S*backend"""
        r"|backend\.(device|name|xp|runs_ahead|precision|bits)\b"
    )
    assert asking.search("if self.backend.runs_ahead:")
    assert [path for path in ROOT.glob("models/**/*.py") if asking.search(path.read_text())] == []


def strings_in(source):
    """Each string that is not a docstring."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.Constant) and node not in docstrings:
            yield str(node.value)


def test_the_library_names_no_flag_of_the_command():
    """Except in the options' help, and in the folders that only a command can reach."""
    commands = (group.get_command(None, name) for name in COMMANDS)
    flags = {flag for command in commands for option in command.params for flag in option.opts}
    exempt = re.compile(r"runner\.(cli|jobs|server|diagnostics)\b|.*\.options$")
    named = {
        (module_of(path), flag)
        for path in SOURCES
        for text in strings_in(path.read_text())
        for flag in flags.intersection(re.findall(r"--[a-z-]+", text))
    }
    assert ("runner.jobs.plan", "--output-dir") in named
    assert {each for each in named if not exempt.match(each[0])} == set()


def test_help_loads_nothing_heavy(tmp_path):
    program = "import sys, runner.cli.commands as c; c.run(['--help']); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert "runner.cli.whisper" in loaded.split()
    assert not {"mlx", "numpy", "rich", "huggingface_hub", "av"} & set(loaded.split())
