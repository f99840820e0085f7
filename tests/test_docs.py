"""Runs every `sh` and `python` block of the manual, page by page, in a folder with `samples/`.

A block is left out if the line before it is `<!-- not run: REASON -->`.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

import runner
from runner.cli.commands import group
from runner.options import declared
from runner.server.limits import Limits
from runner.text.options import TextOptions
from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    found = re.findall(
        r"^(<!-- not run: [^\n]+ -->\n)?```(sh|python)\n(.*?)^```$", page.read_text(), re.M | re.S
    )
    return [(language, code) for excused, language, code in found if not excused]


def with_marks(page):
    slow = page.stem not in ("README", "api", "rwkv", "whisper")
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize("page", list(map(with_marks, filter(examples, PAGES))))
def test_the_examples_run(page, tmp_path, whisper_tiny):
    if whisper_tiny != "tiny":
        pytest.skip("the examples name Whisper tiny, and this run has a stand-in for it")
    if page.name == "ray.md":
        pytest.importorskip("ray")
    shutil.copytree(ROOT / "samples", tmp_path / "samples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    blocks = examples(page)
    # A page's Python blocks are one program, so that a later block can use an earlier one's names.
    program = "\n".join(code for language, code in blocks if language == "python")
    commands = [["bash", "-eo", "pipefail", "-c", code] for kind, code in blocks if kind == "sh"]
    for command in [*commands, [sys.executable, "-c", program]]:
        done = subprocess.run(
            command,
            cwd=tmp_path,
            env=os.environ | {"PATH": path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, f"{command[-1]}\n{done.stderr}"


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_api_page_names_everything_public():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in runner.__all__ if not re.search(rf"`{name}\b", page)] == []


def flags_of(command):
    """By command, the long flags that its help lists."""
    if isinstance(command, click.Group):
        context = click.Context(command)
        names = command.list_commands(context)
        subcommands = {name: flags_of(command.get_command(context, name)) for name in names}
        found = {f"{a} {b}".strip(): own for a, of in subcommands.items() for b, own in of.items()}
    else:
        found = {}
    spellings = ([*each.opts, *each.secondary_opts] for each in command.params)
    return found | {
        "": [long for each in spellings if (long := {f for f in each if f[:2] == "--"})]
    }


# The pages in which each command's options must all be.
MANUALS = {
    "whisper": ["whisper"],
    "format": ["whisper"],
    "rwkv": ["rwkv", "models", "backends"],
    "serve": ["server", "models", "backends", "rwkv"],
    "convert": ["models", "backends"],
    "compare rwkv": ["regression", "rwkv", "models", "backends"],
    "compare whisper": ["regression", "whisper"],
    "bench rwkv": ["performance", "regression", "rwkv", "models", "backends"],
}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text))


@pytest.mark.parametrize("command", MANUALS)
def test_every_option_is_in_its_commands_pages(command):
    named = flags_in("".join((ROOT / f"docs/{page}.md").read_text() for page in MANUALS[command]))
    assert [spellings for spellings in flags_of(group)[command] if not spellings & named] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_option_in_a_table_exists(page):
    known = {flag for command in flags_of(group).values() for each in command for flag in each}
    cells = re.findall(r"^\| (`--.*?) \|", page.read_text(), re.M)
    assert flags_in(" ".join(cells)) - known == set()


def test_the_defaults_in_the_tables_are_the_commands():
    stated = re.findall(
        r"^\| [^|]*`--([a-z-]+)`[^|]* \| ([\d.]+) \|", (ROOT / "docs/rwkv.md").read_text(), re.M
    )
    defaults = {each.name.replace("_", "-"): each.default for each in declared(TextOptions)}
    checked = {name: float(value) for name, value in stated if name in defaults}
    assert len(checked) >= 7 and checked == {name: defaults[name] for name in checked}
    limits = re.findall(
        r"\| ([\d,]+)[^|]* \| `--(max-[a-z-]+)` \|", (ROOT / "docs/server.md").read_text()
    )
    assert len(limits) == 4
    assert all(int(n.replace(",", "")) == getattr(Limits, f.replace("-", "_")) for n, f in limits)
