"""Turns what users bring (ONNX, Caffe2 nets, torch modules, files of tensors) into a graph and its feeds."""

import os
from pathlib import Path
from typing import Any

from fakelowp.errors import Error
from fakelowp.float_flags import default_flags
from fakelowp.frontends.feeds import by_name, check_sizes, checked_feeds, is_torch
from fakelowp.graph import Graph, Tensors

_CAFFE2_SUFFIXES = (".pb", ".pbtxt", ".prototxt", ".textproto", ".txt")
_PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".ckpt")


@default_flags
def load_model(model: Any, feeds: Any = None, init_net: Any = None) -> tuple[Graph, Tensors]:
    """`model` is a Graph, a path, a ModelProto, a NetDef or an nn.Module.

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
    elif is_torch(model, "Module"):
        from fakelowp.frontends.torch_module import from_module

        graph, given = from_module(model, given)
    else:
        graph = model if isinstance(model, Graph) else _from_onnx(model, given)
    if feeds is None:
        return graph, given
    tensors = checked_feeds(graph, given)
    check_sizes(graph, tensors)
    return graph, tensors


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
        raise Error(f"a model is a path, a ModelProto, a NetDef or an nn.Module, not {type(model).__name__}")
    if model.suffix.lower() in _PICKLE_SUFFIXES:
        raise Error(
            f"{model} is a pickle, and loading it could run code; pass the nn.Module, or export it to ONNX"
        )
    return read_onnx(model, fed=given)
