"""Any libonnxifi.so as a backend: Glow, or a vendor's library."""

import math
import os
import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fakelowp.backends.onnxifi import abi
from fakelowp.backends.onnxifi.library import OnnxifiLibrary
from fakelowp.backends.onnxifi.payloads import (
    Types,
    netdef_payload,
    onnx_payload,
    types_of,
    with_packed_weights,
)
from fakelowp.backends.onnxifi.programs import NetProgram, run_session, unwritten
from fakelowp.backends.onnxifi.session import Session
from fakelowp.backends.protocol import Abilities, Program
from fakelowp.backends.runtime import declared_feeds
from fakelowp.errors import CompileFailure, Error, Unsupported, unknown
from fakelowp.frontends.caffe2 import net_from_graph
from fakelowp.frontends.caffe2.schema import NetDef, OperatorDef
from fakelowp.graph import Graph, Node, Tensors
from fakelowp.graph.model import single_node
from fakelowp.graph.partition import cutter

_PAYLOADS = ("netdef", "onnx")
# Glow does not produce the later outputs of these, and Caffe2 does not ask for them.
_FIRST_OUTPUT_ONLY = ("Concat", "Reshape", "LayerNorm")


class Onnxifi:
    def __init__(self, library: str = "", payload: str = "", timeout: str = "0", **flags: str) -> None:
        for option in flags:
            if not option.startswith("glow_"):
                raise unknown(
                    "option", option, ["library", "payload", "timeout", "glow_FLAG"], "the backend onnxifi"
                )
        if payload and payload.lower() not in _PAYLOADS:
            raise unknown("payload", payload, _PAYLOADS)
        if not (path := library or os.environ.get("OSS_ONNXIFI_LIB")):
            raise Error("name the ONNXIFI library: set OSS_ONNXIFI_LIB, or write onnxifi,library=PATH")
        self.name = ",".join(["onnxifi", *map("=".join, flags.items())])
        self._timeout_ms = math.ceil(float(timeout) * 1000)
        self._library = OnnxifiLibrary(path)
        self._library.set_flags(flags)
        self._answers: weakref.WeakKeyDictionary[Graph, dict[Node, bool]] = weakref.WeakKeyDictionary()
        self._sends_netdef = payload.lower() != "onnx"
        self._id = self._library.take_id(self._sends_netdef)
        weakref.finalize(self, self._library.functions["onnxReleaseBackendID"], self._id)
        self._compiles_to_ask = False
        if not self._sends_netdef or not (payload or self._library.is_for_netdef(self._id)):
            relu = single_node("Relu", {"x": np.zeros((1, 1), np.float32)})
            # Glow's query rejects every ONNX model that has inputs, though its compiler takes them.
            self._compiles_to_ask = not self._is_compatible(onnx_payload(relu)[0])
            self._sends_netdef = False
            self._sends_netdef = not payload and bool(self._refusal(relu))
        about = (
            self._library.info(self._id, each) for each in (abi.NAME, abi.VERSION, abi.VENDOR, abi.DEVICE)
        )
        self.abilities = Abilities(
            {"onnxifi": ", ".join(filter(None, about))},
            preferred_format="fp32",  # a library narrows by itself, and Glow aborts on most fp16 graphs
            why_unsupported=lambda graph, position: self._refusal(cutter(graph)([graph.nodes[position]])),
            supports_operator=self._supports_operator if self._sends_netdef else None,
            compile_net=self._compile_net if self._sends_netdef else None,
        )

    def supports(self, node: Node, graph: Graph) -> bool:
        if graph not in self._answers:
            cut = cutter(graph)
            # Alone, a node lacks the shapes and constants that others compute for it.
            takes_all = len(graph.nodes) > 1 and not self._refusal(graph)
            self._answers[graph] = {each: takes_all or not self._refusal(cut([each])) for each in graph.nodes}
        return self._answers[graph][node]

    def compile(self, graph: Graph) -> Program:
        computing = _computing(graph)
        program = self._compile_graph(computing) if computing.outputs else lambda feeds: {}

        def run(feeds: Mapping[str, np.ndarray]) -> Tensors:
            given = declared_feeds(graph, feeds)
            tensors = {**graph.constants, **given}
            results = program(given)
            return {
                name: results[name] if name in graph.producers else tensors[name].copy()
                for name in graph.outputs
            }

        return run

    def _compile_graph(self, graph: Graph) -> Program:
        if self._sends_netdef:
            net, weights = net_from_graph(graph)
            return self._compile_net(net, graph.inputs, weights, graph.types)
        payload, weights = onnx_payload(graph)
        session = Session(
            self._library, False, payload, [(name, array.copy()) for name, array in weights.items()], 1
        )
        return lambda feeds: run_session(
            session,
            [(name, feeds[name].copy()) for name in graph.inputs],
            [(name, unwritten(name, graph.types)) for name in graph.outputs],
            self._timeout_ms,
        )

    def _refusal(self, graph: Graph) -> str:
        """Why the library does not take the graph; "" if it does."""
        graph = _computing(graph)
        try:
            if self._sends_netdef:
                net, weights = net_from_graph(graph)
                types = {**graph.types, **types_of(weights)}
                payload = netdef_payload(net, types, weights, weights, is_query=True)
            elif self._compiles_to_ask:
                self._compile_graph(graph)
                return ""
            else:
                payload = onnx_payload(graph)[0]
        except (Unsupported, CompileFailure) as error:
            return str(error)
        return "" if self._is_compatible(payload) else "the library's compatibility query rejects it"

    def _is_compatible(self, payload: bytes) -> bool:
        return bool(
            self._library.functions["onnxGetBackendCompatibility"](self._id, len(payload), payload)
            == abi.SUCCESS
        )

    def _supports_operator(self, operator: Any, types: Types, weights: Tensors) -> bool:
        operator = OperatorDef.FromString(operator) if isinstance(operator, bytes) else operator
        outputs = operator.output[: 1 if operator.type in _FIRST_OUTPUT_ONLY else None]
        net = NetDef(op=[operator], external_input=dict.fromkeys(operator.input), external_output=outputs)
        net, values = with_packed_weights(net, weights)
        try:
            return self._is_compatible(
                netdef_payload(net, {**types_of(values), **types}, values, values, is_query=True)
            )
        except Unsupported:
            return False

    def _compile_net(
        self,
        net: Any,
        inputs: Types,
        weights: Tensors,
        outputs: Types,
        max_seq_size: int = 1,
        timeout_ms: int = 0,
    ) -> Program:
        net, weights = with_packed_weights(NetDef.FromString(net) if isinstance(net, bytes) else net, weights)
        open = partial(Session, self._library, True, max_seq_size=max_seq_size)
        return NetProgram(open, net, inputs, weights, outputs, timeout_ms or self._timeout_ms)


def _computing(graph: Graph) -> Graph:
    """Without the outputs that are merely inputs or constants, since Glow refuses a name that is both."""
    outputs = tuple(dict.fromkeys(name for name in graph.outputs if name in graph.producers))
    return graph if outputs == graph.outputs else replace(graph, outputs=outputs)
