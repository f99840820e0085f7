"""requirements.lock against pyproject.toml. `make lock` mends a failure here."""

import itertools
import re

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from support import ROOT

try:
    import tomllib
except ImportError:  # Python 3.10, where pytest brings this one
    import tomli as tomllib

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT, BUILD = PYPROJECT["project"], PYPROJECT["dependency-groups"]["build"]
RUNNING = [Requirement(text) for text in PROJECT["dependencies"]]
DECLARED = [
    *RUNNING,
    *map(Requirement, itertools.chain(BUILD, *PROJECT["optional-dependencies"].values())),
]
PYTHONS = list(SpecifierSet(PROJECT["requires-python"]).filter(f"3.{n}" for n in range(100)))
LINES = [
    line.partition("#")
    for line in (ROOT / "requirements.lock").read_text().splitlines()
    if not line.lstrip().startswith("#")
]
PINS = [Requirement(pin) for pin, _, _ in LINES]


def applying(requirements, **environment):
    return [each for each in requirements if not each.marker or each.marker.evaluate(environment)]


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize(
    ("system", "machine"), [("linux", "x86_64"), ("linux", "aarch64"), ("darwin", "arm64")]
)
def test_the_lock_has_a_version_that_fits_each_requirement(python, system, machine):
    where = {"python_version": python, "python_full_version": f"{python}.0"}
    where |= {"sys_platform": system, "platform_machine": machine}
    locked = {pin.name: str(pin.specifier).removeprefix("==") for pin in applying(PINS, **where)}
    for requirement in applying(DECLARED, **where):
        version = locked.get(canonicalize_name(requirement.name))
        assert version and version in requirement.specifier, f"run `make lock` for {requirement}"


def test_the_lock_keeps_nothing_that_is_no_longer_required():
    direct = {Requirement(pin).name for pin, _, via in LINES if "pyproject.toml" in via}
    assert direct == {canonicalize_name(each.name) for each in DECLARED}, "run `make lock`"


def test_the_lock_holds_exact_versions_and_no_addresses():
    assert [pin for pin in PINS if not re.fullmatch(r"==[\w.]+", str(pin.specifier))] == []
    assert "/" not in (ROOT / "requirements.lock").read_text()


def test_make_builds_with_what_pip_builds_with():
    assert set(PYPROJECT["build-system"]["requires"]) <= set(BUILD)


def test_every_dependency_has_a_floor():
    assert [each for each in RUNNING if not re.search(">=|==", str(each.specifier))] == []
