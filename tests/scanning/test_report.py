import numpy as np
import pytest

import fakelowp
from fakelowp.graph import Graph, Node, TensorType
from tests.browser import HOSTILE_NAMES, open_page
from tests.frontends.onnx_builders import parse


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
