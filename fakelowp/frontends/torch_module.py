"""A torch module or function as a graph: recorded from one run, or else exported by torch."""

import copy
import inspect
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import astuple, replace
from enum import Enum
from functools import partial
from numbers import Number
from types import FrameType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from fakelowp.errors import Error, Unsupported, unknown
from fakelowp.frontends.feeds import as_array
from fakelowp.frontends.onnx_model import from_onnx
from fakelowp.frontends.tensor_files import UNNAMED
from fakelowp.graph import Graph
from fakelowp.live.recording import Recorder


class _Function(torch.nn.Module):
    """The exporter takes only modules."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.__dict__["function"] = function

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)


def from_torch(model: Callable[..., Any], feeds: Mapping[str, Any]) -> tuple[Graph, dict[str, Any]]:
    """Its inference for inputs of these shapes, and the feeds under the graph's names."""
    owner = getattr(model, "__self__", model)  # a method, such as `encode`, belongs to its module
    if isinstance(owner, torch.nn.Module) and not all(x.is_cpu for x in owner.parameters()):
        copied = _on_cpu(copy.deepcopy(owner), "the module")
        return from_torch(copied if model is owner else getattr(copied, model.__name__), feeds)
    module: Any = owner if isinstance(owner, torch.nn.Module) else _Function(model)
    name = getattr(model, "__name__", type(model).__name__)
    _refuse_compiled_parts(module)
    _warn_of_training(module)
    arguments, keywords = _arguments(getattr(model, "forward", model), feeds, name)
    parameters = (each for each in module.parameters() if each.is_floating_point())
    real = getattr(next(parameters, None), "dtype", None)
    # Tensors become the graph's inputs in this order; other arguments are built into it.
    tensors, inputs = {}, {}

    def example(key: str, leaf: Any) -> torch.Tensor:
        tensors[key], inputs[key] = leaf, _example(leaf, real)
        return inputs[key]

    def examples() -> tuple[tuple[Any, ...], dict[str, Any]]:
        return tuple(_mapped(example, arguments, "").values()), _mapped(example, keywords, "")

    with _inference(module), _CompiledCalls() as compiled:
        try:
            positional, named = examples()
            weights = {**dict(module.named_parameters()), **dict(module.named_buffers())}
            recorder, outputs = Recorder(inputs, weights), dict[str, torch.Tensor]()
            results = recorder.run(partial(model, *positional, **named))
            _mapped(lambda key, x: outputs.setdefault(key, torch.as_tensor(x)), results, "output", Number)
            graph = recorder.graph(outputs, name)
        except Exception as error:  # the user's own code runs here
            exported = module if model is module else _Function(model)
            graph = _graph(_export(exported, *examples(), name, error), list(tensors), name)
    if compiled.names:
        raise _compiled(f"the function {compiled.names[0]!r}")
    return graph, tensors


def _mapped(function: Any, value: Any, root: str, *kinds: type, copies: dict[int, Any] | None = None) -> Any:
    """A copy with `function(name, tensor)` for each tensor, also for those in objects such as a cache."""
    known = {} if copies is None else copies

    def visit(path: tuple[Any, ...], leaf: Any) -> Any:
        name = _leaf_name(path, root, is_field=copies is not None)
        if isinstance(leaf, (np.ndarray, torch.Tensor, *kinds)):
            return function(name, leaf)
        if callable(leaf) or isinstance(leaf, ModuleType | Enum) or not hasattr(leaf, "__dict__"):
            return leaf
        if id(leaf) not in known:
            known[id(leaf)] = own = copy.copy(leaf)
            vars(own).update(_mapped(function, vars(leaf), name, copies=known))
        return known[id(leaf)]

    return pytree.tree_map_with_path(visit, value)


def _compiled(what: str) -> Unsupported:
    return Unsupported(
        f"{what} is compiled with torch.compile, and only the uncompiled code could be followed; "
        "if that is what you want, pass it uncompiled (a compiled module keeps it in `_orig_mod`)"
    )


def _refuse_compiled_parts(module: torch.nn.Module) -> None:
    for path, each in module.named_modules():
        # torch.compile(module) and a compiled `forward` have the first mark, and module.compile() the second.
        is_wrapped = hasattr(each.forward, "_torchdynamo_inline") or hasattr(each, "dynamo_ctx")
        if (is_wrapped and not hasattr(each.forward, "_torchdynamo_disable")) or each._compiled_call_impl:
            raise _compiled(f"the submodule {path!r}" if path else "the module")


class _CompiledCalls(TorchFunctionMode):
    """Notes the compiled functions that a module calls, which torch steps into without a word."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        frame = None if torch.compiler.is_dynamo_compiling() else inspect.currentframe()
        while frame and (caller := frame.f_back) and caller.f_code is not from_torch.__code__:
            is_wrapper = caller.f_code.co_name == "compile_wrapper" and _is_torchs(caller)
            # torch compiles some of its own operators.
            if is_wrapper and not (_is_torchs(frame) and _is_torchs(caller.f_back or caller)):
                self.names.append(frame.f_code.co_name)
            frame = caller
        return function(*arguments, **keywords or {})


def _is_torchs(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("torch.")


def _warn_of_training(module: torch.nn.Module) -> None:
    for path, each in module.named_modules():
        names = getattr(getattr(inspect.unwrap(each.forward), "__code__", None), "co_names", ())
        drops_nothing = getattr(each, "p", getattr(each, "dropout", None)) == 0
        if each.training and "training" in names and not drops_nothing:
            name = f"{type(each).__name__} {path!r}" if path else type(each).__name__
            warnings.warn(
                f"{name} is in training mode, but a module is run in evaluation mode; "
                "call .eval() on it to say that you mean that",
                stacklevel=1,
            )
            return


def _arguments(function: Any, feeds: Mapping[str, Any], title: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Feeds go by keyword, or in order if the function knows none of their names."""
    kinds = {}
    with suppress(ValueError):  # torch's built-in functions have no signature
        kinds = {name: each.kind for name, each in inspect.signature(function).parameters.items()}
    named = [name for name, kind in kinds.items() if kind.name in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")]
    takes_any = inspect.Parameter.VAR_KEYWORD in kinds.values()
    if UNNAMED.format(0) in feeds:
        names = [*named, *(f"input_{position}" for position in range(len(named), len(feeds)))]
        return dict(zip(names, feeds.values(), strict=False)), {}
    if feeds.keys().isdisjoint(named) and (len(feeds) == 1 or not named) and (named or not takes_any):
        return dict(feeds), {}
    for name in feeds:
        if name not in named and not takes_any:
            raise unknown("input", name, named, title)
    return {}, {name: feeds[name] for name in dict.fromkeys([*named, *feeds]) if name in feeds}


def _on_cpu(value: Any, what: str) -> Any:
    try:
        return value.cpu()
    except NotImplementedError as error:  # as on the meta device
        raise Error(f"{what} cannot be copied to the CPU: {_first_line(error)}") from None


def _example(leaf: Any, real: torch.dtype | None) -> Any:
    """A tensor to trace with. NumPy's floats take the type of the module's parameters."""
    if isinstance(leaf, torch.Tensor):
        return _on_cpu(leaf.detach().clone(), "an input")  # so that no two alias
    array = as_array(leaf, "an input")
    if array.dtype.kind in "biu":
        return torch.tensor(array)
    own = torch.float32 if array.dtype == np.float64 else getattr(torch, array.dtype.name)
    return torch.tensor(array.astype(np.float32)).to(real or own)


@contextmanager
def _inference(module: torch.nn.Module) -> Iterator[None]:
    modes = {each: each.training for each in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for each, training in modes.items():
            each.training = training


def _export(module: torch.nn.Module, arguments: Any, keywords: Any, name: str, unrecorded: Exception) -> Any:
    """For what cannot be recorded: shapes that depend on data, random draws, changes to its own state."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        from fakelowp.frontends.torch_interpolation import TRANSLATIONS

        with warnings.catch_warnings(action="ignore"):
            return torch.onnx.export(
                module,
                arguments,
                kwargs=keywords,
                dynamo=True,
                optimize=False,  # it would fold BatchNorm into Conv, which is for a profile to decide
                verbose=False,
                custom_translation_table=TRANSLATIONS,
            )
    except Exception as error:
        causes = [error]
        while causes[-1].__cause__:
            causes.append(causes[-1].__cause__)  # type: ignore[arg-type]
        if not isinstance(unrecorded, Unsupported):
            raise Unsupported(f"{name} fails on these inputs: {_first_line(unrecorded)}") from unrecorded
        cause = next((each for each in causes if isinstance(each, Error)), error.__cause__ or error)
        raise Unsupported(
            f"{name} cannot be recorded as a graph ({str(unrecorded).partition(';')[0]}), and torch cannot "
            f"export it ({_first_line(cause)}); fakelowp.emulate needs no graph"
        ) from error
    finally:
        logging.disable(disabled)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _leaf_name(path: tuple[Any, ...], default: str, is_field: bool = False) -> str:
    keys = [astuple(entry)[0] for entry in path]
    return ".".join(
        map(str, keys if keys and isinstance(keys[0], str) and not is_field else [default, *keys])
    )


def _graph(program: Any, input_names: list[str], name: str) -> Graph:
    exported = program.model.graph
    structure = program.exported_program.call_spec.out_spec
    leaves = pytree.tree_leaves_with_path(pytree.tree_unflatten([0] * structure.num_leaves, structure))
    output_names = [_leaf_name(path, "output") for path, _ in leaves]
    _rename(exported, [*exported.inputs], input_names)
    if len(output_names) == len(exported.outputs):
        _name_outputs(exported, output_names)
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


def _name_outputs(exported: Any, names: list[str]) -> None:
    """A tensor has one name, so an output that is also an input, or another output, is a copy."""
    from onnxscript import ir

    inputs = {value.name: value for value in exported.inputs}
    named = set(exported.inputs)
    for position, (value, name) in enumerate(zip(list(exported.outputs), names, strict=True)):
        if inputs.get(name) is value:
            continue
        if name in inputs:
            names[position] = f"output.{name}"
        if value in named:
            exported.append(copy := ir.node("Identity", [value], name=names[position]))
            exported.outputs[position] = copy.outputs[0]
        named.add(value)
    _rename(exported, [*exported.outputs], names)


def _rename(exported: Any, values: list[Any], names: list[str]) -> None:
    produced = [value for node in exported for value in node.outputs]
    others = {value.name: value for value in (*exported.inputs, *exported.initializers.values(), *produced)}
    for value, name in zip(values, names, strict=True):
        if name in others and others[name] is not value and others[name].name == name:
            others[name].name = f"{name}/inner"
        value.name = name
