"""Picks the front end for a model, and loads one model for many feeds."""

import numbers
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fakelowp.errors import Error
from fakelowp.float_flags import default_flags
from fakelowp.frontends.feeds import by_name, check_sizes, checked_feeds
from fakelowp.graph import Graph, Tensors

_CAFFE2_SUFFIXES = (".pb", ".pbtxt", ".prototxt", ".textproto", ".txt")
_PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".ckpt")
_REMEMBERED = 64  # kinds of feeds


@default_flags
def load_model(model: Any, feeds: Any = None, init_net: Any = None) -> tuple[Graph, Tensors]:
    """`model` is a Graph, a path, a ModelProto, a NetDef, or a torch module or function.

    `feeds` is anything that feeds.by_name takes. If it is None, nothing is checked and no feeds come
    back. The graph keeps its dynamic dimensions.
    """
    given = {} if feeds is None else by_name(feeds)
    if isinstance(model, str | os.PathLike):
        model = Path(model)
    if is_caffe2(model, init_net):
        from fakelowp.frontends.caffe2 import graph_from_nets

        graph, given = graph_from_nets(model, init_net, given)
    elif init_net is not None:
        raise Error("only a Caffe2 net takes an init net")
    elif _is_torch_code(model):
        from fakelowp.frontends.torch_module import from_torch

        graph, given = from_torch(model, given)
    else:
        graph = model if isinstance(model, Graph) else _from_onnx(model, given)
    if feeds is None:
        return graph, given
    tensors = checked_feeds(graph, given)
    check_sizes(graph, tensors)
    return graph, tensors


class ModelLoader:
    """As `load_model`, but it gives the same graph for as long as that is right.

    The graph of a module or a net is specialised to its feeds' shapes, and to those that are not tensors.
    """

    def __init__(self, model: Any, init_net: Any = None) -> None:
        self._model, self._init_net, self._is_net = model, init_net, is_caffe2(model, init_net)
        self._specialises = self._is_net or _is_torch_code(model)
        self._graphs: dict[object, Graph] = {}  # by the kinds of feeds, which have been checked
        self._general: Graph | None = None

    def preload(self) -> Graph | None:
        """The graph, if it does not depend on the feeds."""
        if not self._specialises:
            self._general, _ = load_model(self._model, None, self._init_net)
        return self._general

    def __call__(self, feeds: Any) -> tuple[Graph, Tensors]:
        given = by_name({} if feeds is None else feeds)
        tensors = {name: value for name, value in given.items() if hasattr(value, "shape")}
        kinds = tuple(
            [(name, (x.shape, x.dtype) if name in tensors else repr(x)) for name, x in given.items()]
        )
        if (graph := self._graphs.get(kinds)) and not self._is_net:  # a net's front end converts its feeds
            return graph, checked_feeds(graph, tensors if self._specialises else given)
        # An ONNX input that has an initializer is a constant unless it is fed.
        fits = self._general and len(given) == len(self._general.inputs)
        graph, arrays = load_model(self._general if fits else self._model, given, self._init_net)
        if not self._specialises:
            self._general = graph
        elif (
            len(arrays) != len(tensors) or not graph.fits_other_values
        ):  # it has feeds built in, or splits them
            return graph, arrays
        if len(self._graphs) >= _REMEMBERED:
            self._graphs.clear()
        return self._graphs.setdefault(kinds, graph), arrays


@dataclass(frozen=True)
class Sample:
    graph: Graph  # the same object for all samples, except a torch module's or a net's at other shapes
    feeds: Tensors


def load_samples(model: Any, feeds: Any, init_net: Any = None) -> list[Sample]:
    """A list holds several samples. Anything else is one."""
    is_several = isinstance(feeds, list) and not any(
        isinstance(each, numbers.Number | list) for each in feeds
    )
    if feeds is None or (is_several and not feeds):
        raise Error("give at least one sample of inputs")
    load = ModelLoader(model, init_net)
    return [Sample(*load(each)) for each in (feeds if is_several else [feeds])]


def _is_torch_code(model: Any) -> bool:
    return callable(model) and "torch" in sys.modules


def is_caffe2(model: Any, init_net: Any) -> bool:
    if not isinstance(model, str | os.PathLike):
        return type(model).__name__ == "NetDef" or hasattr(model, "Proto")
    model = Path(model)
    if init_net is not None and model.suffix.lower() not in (".pb", ".onnx"):
        return True  # whatever its file is called
    if model.suffix.lower() != ".pb" or not model.is_file():
        return model.suffix.lower() in _CAFFE2_SUFFIXES
    try:
        with model.open("rb") as file:
            return file.read(1) != b"\x08"  # the tag of ir_version, with which an ONNX model starts
    except OSError as error:
        raise Error(f"cannot read {model}: {error.strerror}") from None


def _from_onnx(model: Any, given: dict[str, Any]) -> Graph:
    import onnx

    from fakelowp.frontends.onnx_model import from_onnx, read_onnx

    if isinstance(model, onnx.ModelProto):
        return from_onnx(model, fed=given)
    if not isinstance(model, Path):
        kinds = "a path, a ModelProto, a NetDef, or a torch module or function"
        raise Error(f"a model is {kinds}, not {type(model).__name__}")
    if model.suffix.lower() in _PICKLE_SUFFIXES:
        raise Error(
            f"{model} is a pickle, and loading it could run code; pass the nn.Module, or export it to ONNX"
        )
    return read_onnx(model, fed=given)
