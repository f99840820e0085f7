"""Runs every `sh` and `python` block of the manual, page by page, in a folder with `samples/`.

A block is left out if the line before it is `<!-- not run: REASON -->`.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import runner
from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    found = re.findall(
        r"^(<!-- not run: [^\n]+ -->\n)?```(sh|python)\n(.*?)^```$", page.read_text(), re.M | re.S
    )
    return [(language, code) for excused, language, code in found if not excused]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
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
