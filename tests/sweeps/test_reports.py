import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from os import environ, pathsep
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest

from fakelowp.errors import Crash
from tests.browser import HOSTILE_NAMES, open_page
from tests.shared_material import ROOT
from tests.sweeps.damage import damaged_copies
from tests.sweeps.running import CLEAN, FLUSHING, invoke, sweep

SAMPLE = ROOT / "tests/samples/sweep-v1"
HOSTILE = " ".join(HOSTILE_NAMES) + "\x1b[2J\ufffe"


def crash_on_sub(graph, outputs):
    if graph.nodes[0].op == "Sub":
        raise Crash(HOSTILE)
    return {name: y[None] for name, y in outputs.items()} if graph.nodes[0].op in ("Mul", "Div") else outputs


def test_junit_tells_failures_errors_and_skips_apart(device):
    device.fault, device.refuses = crash_on_sub, ("Relu",)
    Path("known.toml").write_text('[[failure]]\noperator = "Div"\nreason = "ticket 12"')
    arguments = "--examples", 2, "--known", "known.toml", "--junit", "junit.xml"
    result = invoke("sweep", "Add", "Sub", "Mul", "Div", "Relu", *device.arguments, *arguments)
    assert result.exit_code == 1
    assert "[/bold]" in result.stdout
    assert "\x1b" not in result.stdout

    root = ElementTree.parse("junit.xml").getroot()
    results = {case.get("name"): case[0] for case in root.iter("testcase")}
    assert {name: element.tag for name, element in results.items()} == {
        "Add": "system-out",
        "Sub": "error",
        "Mul": "failure",
        "Div": "skipped",
        "Relu": "skipped",
    }
    assert [root.get(count) for count in ("tests", "failures", "errors", "skipped")] == ["5", "1", "1", "2"]
    assert HOSTILE_NAMES[0] in results["Sub"].text
    assert "fakelowp replay" in results["Mul"].text
    assert "ticket 12" in results["Div"].text


def test_the_page_in_a_browser(device):
    out = Path("résultats #1")
    device.fault = crash_on_sub
    sweep("Add", "Sub", "Mul", *device.arguments, "--examples", 12, "--out", out, status=1)
    device.fault = lambda graph, outputs: (
        outputs if graph.nodes[0].op == "Mul" else crash_on_sub(graph, outputs)
    )
    sweep("Add", "Sub", "Mul", *device.arguments, "--examples", 12, "--out", out, status=1)
    sweep("Relu", *FLUSHING, "--examples", 12, "--out", out, status=1)
    assert invoke("report", out, "--output", "site/page.html").exit_code == 0

    page = open_page("site/page.html")
    page.assert_inert()
    text = " ".join(page.text.split())
    assert all(name in text for name in HOSTILE_NAMES)
    for phrase in (
        "2 failures to look at",
        "1 new, 1 still failing, 1 fixed",
        "12 crashed",
        "Relu: subnormals=flush",
    ):
        assert phrase in text
    assert all(f"Night {number}, 2" in text for number in (1, 2, 3))
    assert all(label in text for label in ("near overflow", "exhaustive", "66-300", "17-256"))
    ids = {attributes.get("id") for _, attributes in page.elements}
    assert {"failures", "trend", "errors", "coverage", "matrix"} <= ids
    links = [attributes["href"] for tag, attributes in page.elements if tag == "a"]
    assert {link[1:] for link in links if link.startswith("#")} <= ids
    assert [Path("site", unquote(link)).is_file() for link in links if not link.startswith("#")] == [True] * 3


@pytest.mark.parametrize("version", [1, 2])
def test_a_sample_store_is_reported_and_continued(version):
    shutil.copytree(SAMPLE, "sample")
    shutil.copy(SAMPLE.with_name(f"sweep-v{version}") / "results.sqlite", "sample")
    report = json.loads(invoke("report", "sample", "--json").stdout)
    assert (report["examples"], report["night"]) == (70, 1 + version)
    assert {each["op"]: (each["status"], each["known"]) for each in report["failures"]} == {
        "Mul": ("still failing", True),
        "Relu": ("still failing", False),
    }
    Path("sample/chip.toml").write_text('base = "fp16"')
    report = sweep("--plan", "sample/plan.toml", "--out", "sample", status=0)
    assert (report["night"], len(report["fixed"])) == (2 + version, 2)


def edited_sample(*statements):
    shutil.copytree(SAMPLE, "sample")
    with closing(sqlite3.connect("sample/results.sqlite", isolation_level=None)) as store:
        for statement in statements:
            store.execute(statement)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 3", "newer fakelowp"),
        ("PRAGMA application_id = 1", "does not hold a sweep's results"),
        ("CREATE TRIGGER t AFTER INSERT ON done BEGIN DELETE FROM nights; END", "is damaged"),
        ("UPDATE causes SET record = json_set(record, '$.signs', 3)", "is damaged"),
    ],
)
def test_a_store_that_is_not_ours_to_read_is_refused_and_left_alone(statement, message):
    edited_sample(statement)
    before = Path("sample/results.sqlite").read_bytes()
    for command in (("report", "sample"), ("sweep", "Add", *CLEAN, "--out", "sample")):
        result = invoke(*command)
        assert (result.exit_code, message in result.stderr) == (2, True)
    assert Path("sample/results.sqlite").read_bytes() == before


def test_a_statement_that_sqlite_lacks_is_no_damage(monkeypatch):
    monkeypatch.setattr("fakelowp.sweeps.store.Store.nights", lambda store: store._rows("SELECT novelty()"))
    result = invoke("sweep", "Add", *CLEAN, "--out", "out")
    assert (result.exit_code, "damaged" in result.stderr) == (2, False)
    assert f"with SQLite {sqlite3.sqlite_version}" in result.stderr


def test_a_store_cannot_point_outside_its_folder():
    Path("sample").with_name("private").mkdir()
    edited_sample("UPDATE causes SET record = json_set(record, '$.dump', '../../private')")
    Path("sample/dumps").mkdir()
    assert [each["dump"] for each in json.loads(invoke("report", "sample", "--json").stdout)["failures"]] == [
        None
    ] * 2


def test_a_damaged_store_gives_a_report_or_an_error():
    statuses = set()
    for data in damaged_copies((SAMPLE / "results.sqlite").read_bytes(), 150):
        Path("results.sqlite").write_bytes(data)
        statuses.add(invoke("report", ".").exit_code)
    assert statuses == {0, 2}


def test_a_folder_without_results_is_named():
    result = invoke("report", "nowhere")
    assert (result.exit_code, Path("nowhere").exists()) == (2, False)
    assert "nowhere holds no results.sqlite" in result.stderr


def test_the_nightly_script_writes_its_reports_and_passes_on_the_status():
    Path("my plan.toml").write_text(
        f'operators = ["Relu"]\nbackends = ["{FLUSHING[1]}"]\nagainst = "reference"'
    )
    path = pathsep.join([str(Path(sys.executable).parent), environ["PATH"]])
    command = [ROOT / "scripts/nightly", "my plan.toml", "the results", "--examples", "12", "--jobs", "1"]
    assert subprocess.run(command, env={**environ, "PATH": path}, capture_output=True).returncode == 1
    assert "Relu: subnormals=flush" in Path("the results/report.html").read_text()
    assert ElementTree.parse("the results/junit.xml").getroot().get("failures") == "1"
