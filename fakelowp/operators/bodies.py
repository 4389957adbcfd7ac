"""What the families' bodies share: a way to record one, ONNX's own functions, and a few phrases."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from inspect import getfullargspec
from typing import Any

import numpy as np

from fakelowp.errors import Unsupported, unknown
from fakelowp.graph.builder import Builder
from fakelowp.graph.nodes import Node, TensorType
from fakelowp.profiles.formats import format_of
from fakelowp.records import Trait, record

Body = Callable[..., Any]


def composite(
    name: str, traits: Trait = Trait.COMPUTES, neutral: Mapping[str, Any] | None = None, **facts: Any
) -> Callable[[Body], Body]:
    """A decorator that records an operator with this body, whose keywords are its attributes.

    The engines refuse a node with any other attribute, unless that has its `neutral` value; and one with
    an input that the body lacks, or has under a name that starts with "_".
    """
    harmless, ignored = neutral or {}, facts.pop("ignores", ())

    def add(body: Body) -> Body:
        spec = getfullargspec(body)

        def takes(*inputs: str, **attributes: Any) -> bool:
            known = [not each.startswith("_") for each in spec.args[1:]] + [bool(spec.varargs)] * len(inputs)
            others = attributes.keys() - {*spec.kwonlyargs, *ignored}
            return all(known[at] for at, name in enumerate(inputs) if name) and all(
                harmless[key] == attributes[key] if key in harmless else spec.varkw for key in others
            )

        defaults, ignores = spec.kwonlydefaults or {}, (*ignored, *harmless)
        record(name, traits, attributes=defaults, ignores=ignores, body=body, takes=takes, **facts)
        return body

    return add


def chosen(what: str, word: str, options: Mapping[str, Any]) -> Any:
    if word not in options:
        raise unknown(what, word, options)
    return options[word]


def part(b: Builder, x: str, axis: int, start: int, end: int = 2**62) -> str:
    return b("Slice", x, [start], [end], [axis])


def reshaped(b: Builder, x: str, shape: Sequence[int]) -> str:
    """A size of 0 means none, and -1 may not be used."""
    return b("Reshape", x, shape, allowzero=1)


def made(b: Builder, values: np.ndarray, like: str = "") -> str:
    """A result that is known already, in the type that the node or its input `like` gives it."""
    dtype = b.dtype(like) if b.node.made_dtype is None else b.node.made_dtype
    return b.constant(values.astype(np.float64 if format_of(dtype) else dtype))


def code_of(dtype: Any) -> int:
    from onnx.helper import np_dtype_to_tensor_dtype

    return np_dtype_to_tensor_dtype(np.dtype(dtype))


def onnx_body(b: Builder, *inputs: str, **attributes: Any) -> Sequence[str]:
    """A `body` that is ONNX's own function for the operator. Its steps have ONNX's names."""
    import onnx

    from fakelowp.frontends.onnx_model import from_onnx
    from fakelowp.graph.schemas import attribute_value, node_proto, schema_of, type_proto

    if not (schema := schema_of(b.node.op)):
        raise Unsupported("the onnx package here does not know it, so upgrade that")
    found: Any = schema  # ONNX's stubs leave out most of what follows
    defaults = {
        k: attribute_value(x.default_value) for k, x in found.attributes.items() if x.default_value.type
    }
    outputs = tuple(name and f"result_{at}" for at, name in enumerate(b.node.outputs))
    call = node_proto(Node(b.node.op, inputs, outputs, defaults | attributes))
    types = {name: type_proto(TensorType(b.dtype(name), b.shape(name))) for name in inputs if name}
    opset = max([*found.function_opset_versions, *found.context_dependent_function_opset_versions])
    if found.has_context_dependent_function:
        given = [types.get(name, onnx.TypeProto()).SerializeToString() for name in inputs]
        text = found.get_context_dependent_function_with_opset_version(opset, call.SerializeToString(), given)
    else:
        text = found.get_function_with_opset_version(opset)
    if not text:
        raise Unsupported("ONNX has no function for these inputs and attributes")
    model = onnx.ModelProto(
        opset_import=[{"version": opset}], functions=[onnx.FunctionProto.FromString(text)]
    )
    model.graph.node.append(call)
    model.graph.input.extend(onnx.ValueInfoProto(name=name, type=type) for name, type in types.items())
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs if name)
    graph = from_onnx(model)
    names = {name: b.fresh(name.partition("/")[2] or name) for name in (*graph.constants, *graph.producers)}
    graph = graph.renamed(names)
    b.nodes += [replace(node, name="", module=b.node.module) for node in graph.nodes]
    b.constants |= graph.constants
    return [names.get(name, "") for name in outputs]
