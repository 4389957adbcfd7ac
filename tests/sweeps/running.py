"""Runs the command line, in this process or in another."""

import json
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager

from click.testing import CliRunner

from fakelowp.cli import main

# The reference against itself needs no kernels, and the knob gives it something to find.
FLUSHING = ("--backend", "reference:nnpi,subnormals=flush", "--against", "reference:nnpi")
CLEAN = ("--backend", "reference:nnpi", "--against", "reference:nnpi")


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def sweep(*arguments, status):
    result = invoke("sweep", *arguments, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def findings(report):
    """All that must not depend on how a sweep was spread or interrupted."""
    failures = [
        {
            **failure,
            "dump": failure["dump"].rpartition("/")[2],
            "explanation": None,
            "cause": failure["cause"][0],
        }
        for failure in report["failures"]
    ]
    return {**report, "failures": failures, "resumed": None}


@contextmanager
def started(*arguments, **options):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", *map(str, arguments)], **streams | options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, process):
    deadline = time.monotonic() + 240
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def tasks_done(folder):
    try:
        with closing(sqlite3.connect(f"file:{folder}/results.sqlite?mode=ro", uri=True)) as store:
            return store.execute("SELECT count(*) FROM done").fetchone()[0]
    except sqlite3.OperationalError:
        return 0
