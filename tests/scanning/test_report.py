import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import fakelowp
from fakelowp.cli import main
from fakelowp.graph import Graph, Node, TensorType
from tests.browser import HOSTILE_NAMES, open_page
from tests.frontends.onnx_builders import parse
from tests.scanning.cases import stack_of_norms


def test_the_page_shows_every_cause_and_keeps_hostile_names_as_text(tmp_path):
    x = HOSTILE_NAMES[0]
    nodes = tuple(Node("Mul", (x, x), (f"{name} out",), name=name, module=name) for name in HOSTILE_NAMES)
    graph = Graph(nodes, {x: TensorType()}, tuple(node.outputs[0] for node in nodes), name=HOSTILE_NAMES[2])
    (tmp_path / "report.html").write_text(fakelowp.scan(graph, np.float32([300, 1e-2])).to_html(), "utf-8")
    page = open_page(tmp_path / "report.html")
    page.assert_inert()
    for name in HOSTILE_NAMES:
        assert f"{name} Mul{name}" in page.text
    assert "reaches 90,000, past fp16's 65,504" in page.text
    classes = [attributes.get("class") for _, attributes in page.elements]
    assert [classes.count(kind) for kind in ("cause", "bar", "bar lost", "total")] == [5, 5, 5, 1]
    ids = {f"#{attributes.get('id')}" for _, attributes in page.elements}
    assert {attributes["href"] for tag, attributes in page.elements if tag == "a"} <= ids


@pytest.mark.parametrize("profile", ["fp16", "bf16", "fp32", "fp16,format=e4m3"])
@pytest.mark.parametrize(("dtype", "x"), [("float", [0]), ("float", [1e-40, 1e38]), ("int64", [1])])
def test_any_scan_has_a_page(profile, dtype, x):
    result = fakelowp.scan(parse(f"({dtype}[N] x) => (y) {{ y = Neg(x) }}"), {"x": x}, profile)
    assert f"{'breaks' if result.harmful else 'holds'} under {profile}" in result.to_html()


@pytest.fixture
def scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(stack_of_norms(3), "m.onnx")
    np.savez("in.npz", x=[3.0, 4, 5, 6], gains=[100.0] * 3)
    return lambda options: CliRunner().invoke(main, f"scan m.onnx --inputs in.npz {options}".split())


def test_a_cause_that_repeats_is_one_row_that_opens(scan, tmp_path):
    printed = scan("--report r.html").stdout
    assert " 1. overflow at Mul in 3 places: n*_square" in printed and " 2. " not in printed
    assert all(f"'n{layer}_square'" in scan("--all").stdout for layer in range(3))
    assert json.loads(scan("--json").stdout)["groups"][0]["findings"] == [0, 1, 2]
    row = (tmp_path / "r.html").read_text().partition('<summary class="row"')[2].partition("</details>")[0]
    assert "in 3 places" in row and all(f"n{layer}_square" in row for layer in range(3))


def test_several_profiles_give_one_table_and_one_page(scan, tmp_path):
    result = scan("--profile fp32 --profile fp16 --profile h100,format=bf16 --report r.html")
    rows = [line.split()[:2] for line in result.stdout.splitlines()]
    assert result.exit_code == 1 and ["fp32", "holds"] in rows and ["fp16", "breaks"] in rows
    page = open_page(tmp_path / "r.html")
    page.assert_inert()
    assert "holds under 2 of 3 profiles" in page.text and "overflow at Mul in 3 places" in page.text
    ids = [attributes["id"] for _, attributes in page.elements if "id" in attributes]
    assert len(ids) == len(set(ids))
    result = scan("--profile fp32 --profile bf16 --json --metric cosine")
    assert result.exit_code == 0
    assert [(each["profile"], each["metric"]) for each in json.loads(result.stdout)["scans"]] == [
        ("fp32", "cosine"),
        ("bf16", "cosine"),
    ]


def test_a_long_scan_shows_progress_when_redirected(scan, monkeypatch):
    monkeypatch.setattr("fakelowp.cli.scan._FIRST_LINE", 1000)
    assert not scan("").stderr
    monkeypatch.setattr("fakelowp.cli.scan._FIRST_LINE", 0)
    result = scan("--json")
    assert result.stderr.startswith("fp16, sample 1 of 1: running in fp32, node 1 of ")
    assert json.loads(result.stdout)["harmful"] == 3
