"""A torch.nn.Module as a graph, by way of torch's ONNX exporter."""

import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, replace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from fakelowp.errors import Error, Unsupported, unknown
from fakelowp.frontends.feeds import as_array
from fakelowp.frontends.onnx_model import from_onnx
from fakelowp.frontends.tensor_files import UNNAMED
from fakelowp.graph import Graph


def from_module(module: torch.nn.Module, feeds: Mapping[str, Any]) -> tuple[Graph, dict[str, Any]]:
    """The module's inference for inputs of these shapes, and the feeds under the graph's names."""
    arguments, keywords = _arguments(module, feeds)
    parameters = (each for each in module.parameters() if each.is_floating_point())
    real = getattr(next(parameters, None), "dtype", None)
    examples = pytree.tree_map(lambda leaf: _example(leaf, real), ([*arguments.values()], keywords))
    program = _export(module, tuple(examples[0]), examples[1])
    # Tensors become the graph's inputs in this order; other arguments are built into it.
    tensors = {
        _leaf_name(path, ""): leaf
        for path, leaf in pytree.tree_leaves_with_path({**arguments, **keywords})
        if isinstance(leaf, np.ndarray | torch.Tensor)
    }
    return _graph(program, list(tensors), type(module).__name__), tensors


def _arguments(module: torch.nn.Module, feeds: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Feeds go to `forward` by keyword, or in order if it knows none of their names."""
    parameters = inspect.signature(module.forward).parameters
    kinds = {name: each.kind for name, each in parameters.items()}
    named = [name for name, kind in kinds.items() if kind.name in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")]
    takes_any = inspect.Parameter.VAR_KEYWORD in kinds.values()
    if UNNAMED.format(0) in feeds:
        names = [*named, *(f"input_{position}" for position in range(len(named), len(feeds)))]
        return dict(zip(names, feeds.values(), strict=False)), {}
    if feeds.keys().isdisjoint(named) and (len(feeds) == 1 or not named) and (named or not takes_any):
        return dict(feeds), {}
    for name in feeds:
        if name not in named and not takes_any:
            raise unknown("input", name, named, f"{type(module).__name__}.forward")
    return {}, {name: feeds[name] for name in dict.fromkeys([*named, *feeds]) if name in feeds}


def _example(leaf: Any, real: torch.dtype | None) -> Any:
    """A tensor to trace with. NumPy's floats take the type of the module's parameters."""
    if not isinstance(leaf, np.ndarray):
        return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf  # so that no two alias
    array = as_array(leaf, "an input")
    if array.dtype.kind in "biu":
        return torch.tensor(array)
    own = torch.float32 if array.dtype == np.float64 else getattr(torch, array.dtype.name)
    return torch.tensor(array.astype(np.float32)).to(real or own)


@contextmanager
def _quiet_inference(module: torch.nn.Module) -> Iterator[None]:
    modes = {each: each.training for each in module.modules()}
    disabled = logging.root.manager.disable
    module.eval()
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    finally:
        logging.disable(disabled)
        for each, training in modes.items():
            each.training = training


def _export(module: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    try:
        with _quiet_inference(module):
            # The optimiser would fold BatchNorm into Conv, which is for a profile's rewrites to decide.
            return torch.onnx.export(
                module, arguments, kwargs=keywords, dynamo=True, optimize=False, verbose=False
            )
    except ImportError as error:
        raise Error(f"exporting a module needs {error.name}: run `pip install onnxscript`") from None
    except Exception as error:  # the module's own code runs here
        cause = str(error.__cause__ or error).strip().splitlines() or [type(error).__name__]
        raise Unsupported(f"torch cannot export {type(module).__name__} to ONNX: {cause[0]}") from error


def _leaf_name(path: tuple[Any, ...], default: str) -> str:
    keys = [astuple(entry)[0] for entry in path]
    return ".".join(map(str, keys if keys and isinstance(keys[0], str) else [default, *keys]))


def _graph(program: Any, input_names: list[str], name: str) -> Graph:
    exported = program.model.graph
    structure = program.exported_program.call_spec.out_spec
    leaves = pytree.tree_leaves_with_path(pytree.tree_unflatten([0] * structure.num_leaves, structure))
    output_names = [_leaf_name(path, "output") for path, _ in leaves]
    _rename(exported, [*exported.inputs], input_names)
    if len(output_names) == len(exported.outputs):
        _rename(exported, [*exported.outputs], output_names)
    # The weights stay where torch has them, rather than being copied into a protobuf and out again.
    weights = {
        key: np.asarray(value.const_value.numpy(), order="C") for key, value in exported.initializers.items()
    }
    for key in weights:
        exported.inputs.append(exported.initializers.pop(key))
    graph = from_onnx(program.model_proto)
    inputs = {key: type for key, type in graph.inputs.items() if key not in weights}
    graph = replace(graph, inputs=inputs, constants={**graph.constants, **weights}, name=name)
    return replace(graph.pruned(), inputs=inputs)


def _rename(exported: Any, values: list[Any], names: list[str]) -> None:
    produced = [value for node in exported for value in node.outputs]
    others = {value.name: value for value in (*exported.inputs, *exported.initializers.values(), *produced)}
    for value, name in zip(values, names, strict=True):
        if name in others and others[name] is not value:
            others[name].name = f"{name}/inner"
        value.name = name
