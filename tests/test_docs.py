"""Runs every command and example in the docs.

A page's blocks run in order in one folder, and its Python blocks share a namespace. A comment above
a block changes that: `file: NAME` writes the block to a file, and `run by PATH` leaves it to that test.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

from fakelowp.cli import COMMANDS, main
from tests.shared_material import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?ms)(?:^<!-- (file: |run by )([^\n]+?) -->\n+)?^```(\w*)\n(.*?)^```$")

RUNNER = """
import json, subprocess, sys
from pathlib import Path

namespace = {"__name__": "__main__"}
for directive, argument, language, text in json.loads(sys.argv[1]):
    if directive:
        Path(argument).parent.mkdir(parents=True, exist_ok=True)
        Path(argument).write_text(text, "utf-8")
    elif language == "python":
        exec(text, namespace)
    elif language == "sh":
        subprocess.run(["bash", "-e", "-o", "pipefail", "-c", text], check=True)
"""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    blocks = []
    for directive, argument, language, text in BLOCK.findall(page.read_text("utf-8")):
        assert language, f"a block does not say what it is: {text}"
        if directive == "run by ":
            assert (ROOT / argument).is_file()
        else:
            blocks.append((directive, argument, language, text))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "run_page.py").write_text(RUNNER)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment.pop("FAKELOWP_DUMP_DIR", None)
    command = [sys.executable, "run_page.py", json.dumps(blocks)]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text("utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`.*?`", "", prose)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w\- ]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_code_names_only_pages_that_exist():
    files = [path for folder in ("fakelowp", "reference", "scripts") for path in (ROOT / folder).rglob("*")]
    texts = [path.read_bytes() for path in files if path.suffix in ("", ".py", ".toml") and path.is_file()]
    named = {name.decode() for text in texts for name in re.findall(rb"docs/([\w-]+\.md)", text)}
    assert named and named <= {page.name for page in PAGES}


@pytest.mark.parametrize("name", COMMANDS)
def test_the_manual_and_the_help_have_the_same_options(name):
    manual = "\n".join(page.read_text("utf-8") for page in PAGES)
    parameters = main.get_command(click.Context(main), name).params
    options = {option for each in parameters for option in each.opts if option.startswith("--")}
    assert options <= set(re.findall(r"--[\w-]+", manual))
    uses = re.findall(rf"fakelowp {name} [^`\n]*", manual)
    assert uses
    assert set(re.findall(r"--[\w-]+", " ".join(uses))) <= {*options, "--help"}
