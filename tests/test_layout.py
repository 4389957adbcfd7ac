"""The rules of docs/contributing.md that no import contract can state."""

import ast
from collections import Counter
from graphlib import TopologicalSorter

from fakelowp.records import OPERATORS
from tests.shared_material import ROOT

SOURCES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text("utf-8"))
    for folder in ("fakelowp", "reference")
    for path in (ROOT / folder).rglob("*.py")
}
ADAPTERS = ("compilers", "legacy", "onnxifi", "pytorch")
MAY_NAME_OPERATORS = (
    "reference/",
    *(f"fakelowp/{each}/" for each in ("operators", "frontends", "caffe2", "live")),
    *(f"fakelowp/backends/{each}/" for each in ADAPTERS),
)


def test_an_operator_is_named_only_in_its_family_the_reference_and_the_adapters():
    named = {
        (path, node.value)
        for path, tree in SOURCES.items()
        if not path.startswith(MAY_NAME_OPERATORS)
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value in OPERATORS.all
    }
    assert {each for each in named if each[1] != "Scan"} == set()  # which is also the result of `scan`


def test_no_two_classes_have_one_name():
    names = Counter(
        node.name for tree in SOURCES.values() for node in tree.body if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_a_family_has_only_the_usual_files():
    stems = {
        path.rpartition("/")[2][:-3] for path in SOURCES if path.count("/") == 3 and "/operators/" in path
    }
    assert stems == {"__init__", "records", "lowering", "geometry", "bound", "gradient", "cases", "rewrites"}


def imports(node):
    if isinstance(node, ast.ImportFrom):
        yield from ((node.module, f"{node.module}.{each.name}") for each in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def test_no_module_imports_itself_by_way_of_others():
    modules = {
        f"fakelowp/{path.removeprefix('fakelowp/')[:-3]}".removesuffix("/__init__").replace("/", "."): tree
        for path, tree in SOURCES.items()
    }
    graph = {
        name: {member if member in modules else home for home, member in imports(tree)}
        for name, tree in modules.items()
    }
    assert set(TopologicalSorter(graph).static_order()) >= set(modules)
