"""Registering operators and backends. A shared library's definitions come through here too."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from fakelowp.backends import Program, registry
from fakelowp.errors import Error, unknown
from fakelowp.graph import Graph, Node
from fakelowp.graph.custom import CUSTOM_OPERATORS
from fakelowp.library.baseline import Baseline
from fakelowp.library.operator import Call, Kernel, LibraryOperator
from fakelowp.library.subgraphs import Options, SubgraphDefinition
from fakelowp.profiles import parse_format
from fakelowp.records import Trait, names_with, record_of

Function = Callable[[Call], Any]

_KERNEL_PARTS = ("forward", "backward", "create", "destroy")


def register_operator(
    name: str,
    forward: Function | None = None,
    *,
    backward: Function | None = None,
    create: Function | None = None,
    destroy: Callable[[Any], None] | None = None,
    infer: Function | None = None,
    inputs: int | None = 1,
    outputs: int = 1,
    dtypes: str | Iterable[str] = "float32",
    attributes: str | Iterable[str] = (),
    baseline: str = "",
    cuda: Mapping[str, Any] | None = None,
) -> LibraryOperator:
    """Defines a custom operator; docs/libraries.md describes each argument.

    `forward`, `backward`, `create` and `destroy` are the CPU's. `cuda` holds the GPU's, by the same names.
    """
    where = f"the operator {name}"
    _claim(name)
    if (inputs or 0) < 0 or outputs < 0:
        raise Error(f"{where} has a negative number of inputs or outputs")
    if outputs and inputs == 0 and not infer:
        raise Error(f"{where} has no input to take its outputs' types from, so it needs infer")
    names = _names(attributes, ("seed", "device"), where)
    kernels = {}
    on_cpu = dict(zip(_KERNEL_PARTS, (forward, backward, create, destroy), strict=True))
    for device, parts in (("cpu", on_cpu), ("cuda", cuda or {})):
        for part in parts.keys() - _KERNEL_PARTS:
            raise unknown("function", part, _KERNEL_PARTS, where)
        if any(parts.values()):
            if not callable(parts.get("forward")):
                raise Error(f"{where} has no forward function for {device}")
            kernels[device] = Kernel(**parts)
    if not kernels:
        raise Error(f"{where} has no forward function")
    twin = Baseline.parse(baseline, where) if baseline else None
    floats = tuple(_float_dtype(text, where) for text in _names(dtypes, (), where) or ("float32",))
    CUSTOM_OPERATORS[name] = operator = LibraryOperator(
        name, inputs, outputs, floats, names, twin, infer, kernels
    )
    return operator


def register_backend(
    name: str,
    takes: Callable[[Node, Graph, Options], bool],
    compile: Callable[[Graph, Options], Program],
    *,
    review: Callable[[Graph, Options], bool] | None = None,
    options: str | Iterable[str] = (),
) -> None:
    """Defines a subgraph backend, which is then written `name[,option=value...]` like any other."""
    where = f"the backend {name}"
    _claim(name)
    if not (callable(takes) and callable(compile)):
        raise Error(f"{where} needs one function that takes nodes and one that runs them")
    names = _names(options, ("fallback", "format", "isolate", "timeout"), where)
    definition = SubgraphDefinition(name, names, takes, review, compile)
    registry.register_backend(name, definition.partitioned, "a library's subgraph backend")
    CUSTOM_OPERATORS[name] = definition


def unregister(name: str) -> None:
    if isinstance(CUSTOM_OPERATORS.pop(name), SubgraphDefinition):
        registry.unregister_backend(name)


def _claim(name: str) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)):
        raise Error(f"{name!r} cannot name an operator or a backend: use letters, digits and '_'")
    if name in CUSTOM_OPERATORS:
        raise Error(f"the name {name!r} is registered twice")
    if name in names_with(Trait.COMPUTES | Trait.MOVES | Trait.COMPARES) and not record_of(name).body:
        raise Error(f"{name!r} is a built-in operator; choose another name, and make {name} its baseline")


def _names(given: str | Iterable[str], reserved: tuple[str, ...], where: str) -> tuple[str, ...]:
    names = tuple(given.replace(",", " ").split() if isinstance(given, str) else map(str, given))
    for name in set(names) & set(reserved):
        raise Error(f"{where} cannot take {name!r}, which fakelowp itself handles")
    return names


def _float_dtype(text: str, where: str) -> np.dtype:
    try:
        dtype = parse_format(text).dtype
    except Error:
        dtype = None
    if dtype is None:
        raise unknown(
            "float type", text, ["float16", "bfloat16", "float32", "float64", "e4m3", "e5m2"], where
        )
    return dtype
