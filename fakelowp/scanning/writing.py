"""Makes the ONNX model that `fix` chose, holds it to ONNX's checker, and says what was changed."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from fakelowp.errors import Error
from fakelowp.graph import Graph, Node
from fakelowp.graph.export import bytes_or_path, to_onnx
from fakelowp.printing import one_line
from fakelowp.profiles.formats import Format, format_of
from fakelowp.records import Trait
from fakelowp.scanning.measures import Span

_INVALID = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)
_NAMED = 5  # names in one sentence; the JSON has them all
_SENTENCES = {
    "added_casts": "Casts added",
    "changed_casts": "The model's own Casts, given another type or made an Identity",
    "narrowed_nodes": "Nodes that now give a narrow type",
    "widened_nodes": "Nodes that now give fp32",
    "converted_constants": "Constants stored in another type",
    "clipped_constants": "Constants with values past the new type's range, now its largest or infinite",
    "removed_nodes": "Nodes removed, since no output needs them",
    "rewritten_nodes": "Nodes rewritten for the new opset, inlined or made constants",
    "fixed_inputs": "Inputs with a default value, now constants",
    "opsets": "Opsets",
}

Changes = dict[str, list[str]]  # names, under each key of _SENTENCES


def checked_model(
    before: Graph, after: Graph, ranks: Mapping[str, int], source: Path | onnx.ModelProto | None
) -> tuple[onnx.ModelProto, Changes]:
    """`source` is the user's ONNX model, if there is one."""
    model, changes = to_onnx(after, ranks), Changes({key: [] for key in _SENTENCES})
    for pair in _paired(before, after):
        changes |= {key: changes[key] + names for key, names in _changes(*pair).items()}
    if source is not None:
        is_file = isinstance(source, Path)
        original: Any = onnx.load(str(source), "protobuf", load_external_data=False) if is_file else source
        _keep_declarations(original, model)
        changes |= _changes_on_reading(original, before, model)
    if problem := _problem(model):
        culprit = "the mixed model would not be valid ONNX"
        if source is not None and _problem(source):
            name = one_line(str(source)) if isinstance(source, Path) else "the model"
            culprit = f"{name} is not valid ONNX, and the mixed model would not be either"
        raise Error(f"nothing was written, because {culprit}: {problem}")
    return model, changes


def _problem(model: Path | onnx.ModelProto) -> str | None:
    try:
        with nullcontext(model) if isinstance(model, Path) else bytes_or_path(model) as checked:
            onnx.checker.check_model(checked, full_check=True)
    except _INVALID as error:
        return one_line(" ".join(str(error).split()))
    return None


def _keep_declarations(original: onnx.ModelProto, model: onnx.ModelProto) -> None:
    """The outputs' types and the names of their dimensions; and metadata, such as a detector's labels."""
    for declared, output in zip(original.graph.output, model.graph.output, strict=True):
        if declared.type.tensor_type.elem_type:
            output.type.tensor_type.elem_type = declared.type.tensor_type.elem_type
        if declared.type.tensor_type.HasField("shape"):
            output.type.tensor_type.shape.CopyFrom(declared.type.tensor_type.shape)
    ours = {entry.key for entry in model.metadata_props}
    model.metadata_props.extend(entry for entry in original.metadata_props if entry.key not in ours)
    model.doc_string, model.model_version = original.doc_string, original.model_version
    # The export picks the lowest opset that it can, but the user's own is as good if it is higher.
    versions = _opsets(original)
    for each in model.opset_import:
        each.version = max(versions.get(each.domain or "ai.onnx", 0), each.version)
    model.ir_version = max(model.ir_version, onnx.helper.find_min_ir_version_for([*model.opset_import], True))


def _opsets(model: onnx.ModelProto) -> dict[str, int]:
    return {each.domain or "ai.onnx": each.version for each in model.opset_import}


def _paired(before: Graph, after: Graph) -> Iterator[tuple[Graph, Graph]]:
    """The graphs, and each subgraph beside what it became."""
    yield before, after
    old = {node.name: node for node in before.nodes}
    for node in after.nodes:
        for name, subgraph in node.subgraphs.items():
            yield from _paired(old[node.name].subgraphs[name], subgraph)


def _changes(before: Graph, after: Graph) -> Changes:
    changes: Changes = {key: [] for key in _SENTENCES}
    old, new = ({node.name: node for node in graph.nodes} for graph in (before, after))
    for name, node in new.items():
        if name not in old:
            changes["added_casts"].append(name)
            continue
        was, now = _result_format(old[name], before), _result_format(node, after)
        if old[name].has(Trait.CASTS) and (was != now or not node.has(Trait.CASTS)):
            changes["changed_casts"].append(name)
        elif was and now and was != now:
            changes["narrowed_nodes" if now.is_narrow else "widened_nodes"].append(name)
    changes["removed_nodes"] = [name for name in old if name not in new]
    converted = dict(_converted_constants(old, new, before, after))
    changes["converted_constants"] = [*converted]
    changes["clipped_constants"] = [
        name for name, array in converted.items() if _is_clipped(before.constants[name], array)
    ]
    return changes


def _result_format(node: Node, graph: Graph) -> Format | None:
    return format_of(graph.types[next(filter(None, node.outputs))].dtype)


def _converted_constants(
    old: Mapping[str, Node], new: Mapping[str, Node], before: Graph, after: Graph
) -> Iterator[tuple[str, np.ndarray]]:
    for name in filter(new.__contains__, old):
        for was, now in zip(old[name].inputs, new[name].inputs, strict=False):
            if was != now and was in before.constants:
                yield was, after.constants[now if now in after.constants else after.producers[now].inputs[0]]


def _is_clipped(array: np.ndarray, converted: np.ndarray) -> bool:
    format, span = format_of(converted.dtype), Span.of(array)
    return bool(format and span and span.largest > format.largest)


def _changes_on_reading(original: onnx.ModelProto, before: Graph, model: onnx.ModelProto) -> Changes:
    """What the front end and the export do to any model."""
    same = {(node.op, node.without_captures().inputs, node.outputs) for node in before.nodes}
    old, new = _opsets(original), _opsets(model)
    return {
        "rewritten_nodes": [
            node.name or next(filter(None, node.output), node.op_type)
            for node in original.graph.node
            if (node.op_type, tuple(node.input), tuple(node.output)) not in same
        ],
        "fixed_inputs": [each.name for each in original.graph.input if each.name not in before.inputs],
        "opsets": [
            f"{name} {old[name]} to {new[name]}" for name in old if new.get(name, old[name]) != old[name]
        ],
    }


def describe_changes(changes: Changes) -> Iterator[str]:
    for key, names in changes.items():
        if key == "opsets" and names:
            yield f"{_SENTENCES[key]}: {', '.join(names)}"
        elif names:
            more = f" and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)
            yield f"{_SENTENCES[key]} ({len(names):,}): {', '.join(map(repr, names[:_NAMED]))}{more}"
